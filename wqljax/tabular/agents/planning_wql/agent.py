"""Planning WQL, which is ours and not the paper's."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax import checks
from wqljax.core.gaussian import Gaussian, ndtri
from wqljax.core.numerics import larger, ordered_reduce, ordered_sum
from wqljax.core.policies import random_argmax
from wqljax.core.posterior import Posterior
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import entry, frozen, static, with_entry
from wqljax.tabular.agents.base import BuiltInAgent, derived_prior, with_next_offer, with_offer
from wqljax.tabular.agents.planning_wql.backup import Bounds, Survey, back_up, doubts
from wqljax.tabular.agents.planning_wql.counts import Memory
from wqljax.tabular.protocol import Transition

# A pair's n-th visit changes its model by 1 / n, and earns backups·(_STEADY + _NEWS / n) backups.
_STEADY, _NEWS = 0.025, 10
# The steps' worth that a run starts with: the prior drains slowly, however few the pairs.
_HEAD_START = 3_000
# Values settle in some 1 / (1 - discount) passes, so a longer horizon than this gets more backups.
_USUAL_HORIZON, _MOST_EFFORT = 100, 100


class Values(NamedTuple):
    """What planning changes. A mean and a std share a last axis, so that they are one write."""

    # [S, A, 2] and [S, 2]
    q: Array
    v: Array
    # Of the last pass over the states, and of this one so far.
    survey: Survey
    next_survey: Survey
    # How many states this pass has yet to back up.
    left: Array


class PlanningState(NamedTuple):
    """Read it through the agent's `posteriors` and `q_values`: its layout serves speed."""

    values: Values
    memory: Memory
    # [S, A]
    offered: Array
    most_backups: Array
    backups_earned: Array
    bounds: Bounds
    # What all rewards and values above are measured in, so that no square of one overflows.
    unit: Array


@frozen
class PlanningWQL(BuiltInAgent):
    """Optimistic Gaussian WQL that replays all it has seen, and needs no prior and no tuning.

    Each Q-posterior is the barycenter of all the pair's observed targets, taken at today's
    V-posteriors, and of two imagined outcomes of small weight. The standard error of those targets
    is added to its std.

    Attributes:
        delta: it acts on, and bootstraps from, the highest (1 - delta)-quantile.
        optimism: multiplies the weights of the imagined outcomes.
        backups: the most states that a step backs up, beside its own. Past a discount of 0.99 it
            grows with 1 / (1 - discount), up to a hundredfold.
        successors: the next states that a pair tells apart. Any more are merged into those.

    >>> import wqljax as wq
    >>> results = wq.sweep(wq.PlanningWQL(), wq.mdps.river_swim(), steps=20_000, seeds=4)
    >>> bool(wq.score(results).mean() > 0.9)
    True
    """

    delta: float = 0.1
    optimism: float = 1.0
    backups: int = 2
    successors: int = static(default=8)

    def __post_init__(self) -> None:
        super().__post_init__()
        # From 0.5 on, the quantile is no upper bound.
        checks.check_number("delta", self.delta, 0, 0.5, "()")
        checks.check_number("optimism", self.optimism, 0, 1e9)
        if not checks.is_traced(self.backups):
            self.__dict__.update(backups=checks.check_count("backups", self.backups, 1, 10**6))
        self.__dict__.update(successors=checks.check_count("successors", self.successors))

    def init(self, key: Array, spec: TaskSpec) -> PlanningState:
        """Every pair starts at the prior that WQL derives."""
        shape = (spec.num_states, spec.num_actions)
        # A power of two, so that scaling rounds nothing.
        unit = 2.0 ** min(max(math.frexp(max(map(abs, spec.value_range)))[1], -100), 100)
        prior = _packed(derived_prior(Gaussian.prior, spec, self.delta)) / unit
        known = [spec.discount, *(x / unit for x in (*spec.reward_range, *spec.value_range))]
        bounds = Bounds(*(jnp.asarray(x, float) for x in known))
        q, survey = jnp.tile(prior, (*shape, 1)), Survey(bounds.highest_value, jnp.ones(()))
        effort = min(max(1 / (1 - spec.discount) / _USUAL_HORIZON, 1), _MOST_EFFORT)
        most_backups = jnp.round(effort * jnp.asarray(self.backups, float))
        return PlanningState(
            Values(q, q[:, 0], survey, survey, jnp.uint32(0)),
            Memory.empty(shape, self.successors, bounds.lowest_reward),
            jnp.ones(shape, bool),
            most_backups,
            _HEAD_START * most_backups,
            bounds,
            jnp.asarray(unit, float),
        )

    def q_values(self, state: PlanningState) -> Array:
        """[S, A] posterior means."""
        return self.posteriors(state).mean

    def posteriors(self, state: PlanningState) -> Gaussian:
        """[S, A] Q-posteriors."""
        return _unpacked(state.values.q * state.unit)

    def observe_mask(self, state: PlanningState, observation: Any, mask: Any) -> PlanningState:
        """Note what a state offers, or its other actions would keep its value at the prior."""
        return state._replace(offered=with_offer(state.offered, observation, mask))

    def _act(self, key: Array, state: PlanningState, observation: Any, mask: Any) -> Array:
        q = _unpacked(entry(state.values.q, observation))
        return random_argmax(key, q.upper_bound(self.delta), mask)

    def _update(self, key: Array, state: PlanningState, transition: Transition) -> PlanningState:
        def worth(states: Array) -> Array:
            return state.bounds.discount * _v_at(state.values, states).upper_bound(self.delta)

        here, offered = transition.observation, with_next_offer(state.offered, transition)
        scaled = transition._replace(reward=transition.reward / state.unit)
        state = state._replace(memory=state.memory.observe(scaled, worth), offered=offered)

        visits = entry(state.memory.visits, here, transition.action)
        earned = state.backups_earned + state.most_backups * (_STEADY + _NEWS / visits)
        spent = jnp.minimum(earned, state.most_backups).astype(jnp.int32)
        return state._replace(values=self._plan(state, here, spent), backups_earned=earned - spent)

    def _plan(self, state: PlanningState, here: Any, backups: Array) -> Values:
        """If any backups are due, back up this state, and then that many more of the pass.

        A pass goes from the newest state to the oldest, since values flow back toward the start.
        """
        memory, z = state.memory, -ndtri(self.delta)

        def back_up_one(turn: Array, values: Values) -> Values:
            in_pass = turn > 0
            restarts = in_pass & (values.left == 0)
            left = jnp.where(restarts, memory.totals.states_acted_in, values.left) - in_pass
            survey = _either(restarts, values.next_survey, values.survey)
            at = jnp.where(in_pass, entry(memory.order, left), jnp.uint32(here))

            doubt = doubts(memory.totals, survey, state.bounds, len(values.v), self.optimism)
            new, variances = back_up(memory, at, lambda x: _v_at(values, x), doubt, state.bounds, z)
            is_tried = entry(memory.visits, at) > 0
            q = jnp.where(is_tried[:, None], _packed(new), entry(values.q, at))
            uppers = jnp.where(entry(state.offered, at), q[:, 0] + z * q[:, 1], -jnp.inf)
            v = entry(q, uppers.argmax())

            # An untried action would hold the highest upper bound at the prior's.
            highest = ordered_reduce(larger, jnp.where(is_tried, uppers, -jnp.inf))
            variance = ordered_sum(jnp.where(is_tried, variances, 0)) / memory.totals.pairs
            before = _either(restarts, Survey(highest, 0 * variance), values.next_survey)
            so_far = Survey(
                larger(before.highest_upper_bound, highest),
                before.mean_target_variance + jnp.where(in_pass, variance, 0),
            )
            tables = with_entry(values.q, q, at), with_entry(values.v, v, at)
            return Values(*tables, survey, so_far, left)

        return lax.fori_loop(0, backups + (backups > 0), back_up_one, state.values)


def _either(condition: Array, chosen: Survey, otherwise: Survey) -> Survey:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), chosen, otherwise)


def _v_at(values: Values, states: Array) -> Gaussian:
    rows = values.v.at[states]
    return _unpacked(rows.get(mode="promise_in_bounds", wrap_negative_indices=False))


def _packed(q: Posterior) -> Array:
    return jnp.stack([q.mean, q.std], axis=-1)


def _unpacked(rows: Array) -> Gaussian:
    return Gaussian(rows[..., 0], rows[..., 1])
