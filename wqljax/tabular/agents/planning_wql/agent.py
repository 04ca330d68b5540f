"""Planning WQL, a model-based variant of WQL. It is this library's own, and not in the paper.

WQL learns from each transition once. This agent counts the outcomes of every pair, and keeps
recomputing its Q-posteriors from those counts, in passes over the states as in asynchronous value
iteration. To recompute one state's posteriors is to back up that state.
"""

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
from wqljax.tabular.agents.base import BuiltInAgent, checked_act, checked_update
from wqljax.tabular.agents.empirical_model import record_mask, record_next_mask
from wqljax.tabular.agents.planning_wql.backup import Bounds, PassSummary, back_up, optimism_terms
from wqljax.tabular.agents.planning_wql.counts import OutcomeCounts
from wqljax.tabular.agents.priors import derived_prior
from wqljax.tabular.protocol import Transition

# Backups are paid for from a budget. A pair's n-th visit changes its model by 1 / n, so it adds
# backups·(_BUDGET_PER_STEP + _BUDGET_PER_CHANGE / n).
_BUDGET_PER_STEP, _BUDGET_PER_CHANGE = 0.025, 10
# The budget starts with this many steps' worth, since the prior fades slowly even in a small task.
_INITIAL_BUDGET = 3_000
# Values converge in about 1 / (1 - discount) passes, so a longer horizon scales up the backups.
_USUAL_HORIZON, _MAX_BACKUP_SCALE = 100, 100


class Values(NamedTuple):
    """The part of the state that planning changes."""

    # [S, A, 2] Q-posteriors and [S, 2] V-posteriors. A mean and its std are stored by one write.
    q: Array
    v: Array
    # Summaries of the last complete pass and of the current one. Checkpoints store these names.
    survey: PassSummary
    next_survey: PassSummary
    # The number of states that the current pass has yet to back up.
    left: Array


class PlanningState(NamedTuple):
    values: Values
    # The outcome counts, and the [S, A] action masks known so far. Checkpoints store these names.
    memory: OutcomeCounts
    offered: Array
    # The limit on one step's backups, and the unspent budget.
    most_backups: Array
    backups_earned: Array
    bounds: Bounds
    # All rewards and values above are in this unit, so that their squares cannot overflow.
    unit: Array


@frozen
class PlanningWQL(BuiltInAgent):
    """Optimistic Gaussian WQL that plans on all its experience, and needs no prior and no tuning.

    Each Q-posterior is the barycenter of all the pair's observed targets, recomputed from the
    current V-posteriors, and of two optimistic pseudo-observations of small weight. The standard
    error of the observed targets is added to its std.

    Attributes:
        delta: the agent acts on, and bootstraps from, the highest (1 - delta)-quantile.
        optimism: multiplies the weights of the pseudo-observations.
        backups: the most states that a step backs up, besides the current one. Above a discount of
            0.99 it is scaled up with 1 / (1 - discount), at most a hundredfold.
        successors: the most next states that a pair counts separately. Any others are merged.

    >>> import wqljax as wq
    >>> results = wq.sweep(wq.PlanningWQL(), wq.mdps.river_swim(), steps=20_000, seeds=4)
    >>> bool(wq.score(results).mean() > 0.9)
    True
    """

    delta: float = 0.1
    optimism: float = 1.0
    backups: int = 2
    successors: int = static(default=8)

    def init(self, key: Array, spec: TaskSpec) -> PlanningState:
        """Start every pair at the prior that WQL derives from the task."""
        shape = (spec.num_states, spec.num_actions)
        # The unit is a power of two, so that dividing by it is exact.
        unit = 2.0 ** min(max(math.frexp(max(map(abs, spec.value_range)))[1], -100), 100)
        prior = _packed(derived_prior(Gaussian.prior, spec, self.delta)) / unit
        known = [spec.discount, *(x / unit for x in (*spec.reward_range, *spec.value_range))]
        bounds = Bounds(*(jnp.asarray(x, float) for x in known))
        q, summary = jnp.tile(prior, (*shape, 1)), PassSummary(bounds.highest_value, jnp.ones(()))
        scale = min(max(1 / (1 - spec.discount) / _USUAL_HORIZON, 1), _MAX_BACKUP_SCALE)
        most_backups = jnp.round(scale * jnp.asarray(self.backups, float))
        return PlanningState(
            Values(q, q[:, 0], summary, summary, jnp.uint32(0)),
            OutcomeCounts.empty(shape, self.successors, bounds.lowest_reward),
            jnp.ones(shape, bool),
            most_backups,
            _INITIAL_BUDGET * most_backups,
            bounds,
            jnp.asarray(unit, float),
        )

    @checked_act
    def act(self, key: Array, state: PlanningState, observation: Any, mask: Any = None) -> Array:
        """Pick the legal action with the highest upper bound."""
        q = _unpacked(entry(state.values.q, observation))
        return random_argmax(key, q.upper_bound(self.delta), mask)

    @checked_update
    def update(self, key: Array, state: PlanningState, transition: Transition) -> PlanningState:
        """Count the transition, and make as many backups as the budget allows."""

        def discounted_value(states: Array) -> Array:
            return state.bounds.discount * _v_at(state.values, states).upper_bound(self.delta)

        here, masks = transition.observation, record_next_mask(state.offered, transition)
        scaled = transition._replace(reward=transition.reward / state.unit)
        state = state._replace(memory=state.memory.observe(scaled, discounted_value), offered=masks)

        visits = entry(state.memory.visits, here, transition.action)
        earned = state.most_backups * (_BUDGET_PER_STEP + _BUDGET_PER_CHANGE / visits)
        budget = state.backups_earned + earned
        spent = jnp.minimum(budget, state.most_backups).astype(jnp.int32)
        return state._replace(values=self._plan(state, here, spent), backups_earned=budget - spent)

    def _plan(self, state: PlanningState, here: Any, backups: Array) -> Values:
        """Unless `backups` is 0, back up the state `here` and then that many states of the pass.

        A pass goes from the most recently discovered state to the first, because values propagate
        backward, toward the start.
        """
        counts, bounds, z = state.memory, state.bounds, -ndtri(self.delta)

        def back_up_one(turn: Array, values: Values) -> Values:
            in_pass = turn > 0
            restarts = in_pass & (values.left == 0)
            left = jnp.where(restarts, counts.totals.states_acted_in, values.left) - in_pass
            last_pass = _select(restarts, values.next_survey, values.survey)
            at = jnp.where(in_pass, entry(counts.order, left), jnp.uint32(here))

            terms = optimism_terms(counts.totals, last_pass, bounds, len(values.v), self.optimism)
            new, variances = back_up(counts, at, lambda x: _v_at(values, x), terms, bounds, z)
            is_tried = entry(counts.visits, at) > 0
            q = jnp.where(is_tried[:, None], _packed(new), entry(values.q, at))
            uppers = jnp.where(entry(state.offered, at), q[:, 0] + z * q[:, 1], -jnp.inf)
            v = entry(q, uppers.argmax())

            # The summary leaves out untried actions, whose upper bounds are still the prior's.
            highest = ordered_reduce(larger, jnp.where(is_tried, uppers, -jnp.inf))
            variance = ordered_sum(jnp.where(is_tried, variances, 0)) / counts.totals.pairs
            before = _select(restarts, PassSummary(highest, 0 * variance), values.next_survey)
            this_pass = PassSummary(
                larger(before.highest_upper_bound, highest),
                before.mean_target_variance + jnp.where(in_pass, variance, 0),
            )
            tables = with_entry(values.q, q, at), with_entry(values.v, v, at)
            return Values(*tables, last_pass, this_pass, left)

        return lax.fori_loop(0, backups + (backups > 0), back_up_one, state.values)

    def q_values(self, state: PlanningState) -> Array:
        """The [S, A] posterior means."""
        return self.posteriors(state).mean

    def posteriors(self, state: PlanningState) -> Gaussian:
        """The [S, A] Q-posteriors."""
        return _unpacked(state.values.q * state.unit)

    def observe_mask(self, state: PlanningState, observation: Any, mask: Any) -> PlanningState:
        """Record a state's action mask, so that illegal actions do not count toward its value."""
        return state._replace(offered=record_mask(state.offered, observation, mask))

    def __post_init__(self) -> None:
        super().__post_init__()
        # With a delta of 0.5 or more, the quantile would not lie above the mean.
        checks.check_number("delta", self.delta, 0, 0.5, "()")
        checks.check_number("optimism", self.optimism, 0, 1e9)
        if not checks.is_traced(self.backups):
            self.__dict__.update(backups=checks.check_count("backups", self.backups, 1, 10**6))
        self.__dict__.update(successors=checks.check_count("successors", self.successors))


def _select(condition: Array, chosen: PassSummary, otherwise: PassSummary) -> PassSummary:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), chosen, otherwise)


def _v_at(values: Values, states: Array) -> Gaussian:
    rows = values.v.at[states]
    return _unpacked(rows.get(mode="promise_in_bounds", wrap_negative_indices=False))


def _packed(q: Posterior) -> Array:
    return jnp.stack([q.mean, q.std], axis=-1)


def _unpacked(rows: Array) -> Gaussian:
    return Gaussian(rows[..., 0], rows[..., 1])
