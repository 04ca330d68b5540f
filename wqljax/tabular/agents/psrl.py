"""Posterior sampling for reinforcement learning (Osband, Russo and Van Roy, 2013)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erfinv

from wqljax import checks
from wqljax.core.policies import random_argmax
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import entry, frozen, with_entry
from wqljax.tabular.agents.base import BuiltInAgent, check_r_max, reward_top_and_span, with_offer
from wqljax.tabular.agents.empirical_model import (
    CountedModel,
    check_size,
    iterate_values,
    weighted_values,
)
from wqljax.tabular.protocol import Transition

# A draw from the prior is broken into sticks until, on average, this share of it is left. The last
# stick takes that too. So a draw costs the same however many states there are.
_REMAINDER = 1e-3
_HIGHEST_CONCENTRATION = 10
_MOST_STICKS = 2 + math.ceil(-math.log(_REMAINDER) / math.log1p(1 / _HIGHEST_CONCENTRATION))


class PSRLState(NamedTuple):
    # The optimal values of the model that is being followed.
    q: Array
    model: CountedModel
    steps_followed: Array
    discount: Array
    prior_reward: Array
    reward_span: Array


class SampledModel(NamedTuple):
    rewards: Array
    # [S + 1, pairs] weights of the counted model's outcomes.
    seen_weights: Array
    # [_MOST_STICKS, pairs]: the prior's outcomes, of which the first `sticks` rows are in use.
    imagined: Array
    imagined_weights: Array
    sticks: Array
    # [pairs] sums of both kinds of weight, which turn them into probabilities.
    totals: Array


@frozen
class PSRL(BuiltInAgent):
    """Each episode, draw a model from the posterior, solve it, and follow it.

    A pair's outcome, a state or termination, has a symmetric Dirichlet prior. Its mean reward has
    a Gaussian prior, centred on the reward range and as wide as it.

    Attributes:
        concentration: the weight of the whole Dirichlet prior, in observations.
        reward_noise: the std that a reward is assumed to have, as a share of the reward range.
        interval: the most steps for which one model is followed, if the episode goes on.
        tolerance: value iteration stops once no value moves by more than this share of the
            reward range.
        r_max: the top of the reward range; by default the task's.
    """

    concentration: float = 1.0
    reward_noise: float = 0.1
    interval: int = 10_000
    tolerance: float = 1e-3
    r_max: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_number("concentration", self.concentration, 1e-9, _HIGHEST_CONCENTRATION)
        checks.check_number("reward_noise", self.reward_noise, 1e-9, 1e9)
        if not checks.is_traced(self.interval):
            self.__dict__.update(interval=checks.check_count("interval", self.interval))
        checks.check_number("tolerance", self.tolerance, 0, math.inf, "[)")
        check_r_max(self.r_max)

    def validate(self, spec: TaskSpec) -> None:
        """Raise ValueError if the task's model would not fit."""
        check_size("PSRL", spec)

    def init(self, key: Array, spec: TaskSpec) -> PSRLState:
        """The first episode follows a model drawn from the prior."""
        self.validate(spec)
        top, span = reward_top_and_span(spec, self.r_max)
        state = PSRLState(
            jnp.zeros((spec.num_states, spec.num_actions)),
            CountedModel.empty(spec),
            jnp.int32(0),
            *(jnp.asarray(x, float) for x in (spec.discount, top - span / 2, span)),
        )
        return state._replace(q=self._solve(state, self._draw_model(key, state)))

    def q_values(self, state: PSRLState) -> Array:
        """[S, A] optimal values of the model that is being followed."""
        return state.q

    def observe_mask(self, state: PSRLState, observation: Any, mask: Any) -> PSRLState:
        """Note what a state offers: a drawn model may lead even where episodes only start."""
        offered = with_offer(state.model.offered, observation, mask)
        return state._replace(model=state.model._replace(offered=offered))

    def _without_episodes(self) -> str:
        if self._changed("interval"):
            return ""
        return f"PSRL will follow each model for {self.interval:,} steps, unless you set interval"

    def _act(self, key: Array, state: PSRLState, observation: Any, mask: Any) -> Array:
        return random_argmax(key, entry(state.q, observation), mask)

    def _update(self, key: Array, state: PSRLState, transition: Transition) -> PSRLState:
        steps = state.steps_followed + 1
        is_due = transition.terminated | transition.truncated | (steps >= self.interval)
        state = state._replace(
            model=state.model.observe(transition), steps_followed=jnp.where(is_due, 0, steps)
        )

        def replan(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            q, due = carry
            # A key that waits on the loop keeps XLA from drawing the model ahead, at every step.
            sampled = self._draw_model(jax.random.fold_in(key, due), state)
            return self._solve(state._replace(q=q), sampled), due - 1

        # A loop of one turn or none: under vmap, `lax.cond` would plan at every step.
        q, _ = lax.while_loop(lambda carry: carry[1] > 0, replan, (state.q, jnp.int32(is_due)))
        return state._replace(q=q)

    def _draw_model(self, key: Array, state: PSRLState) -> SampledModel:
        """Dirichlet(prior + counts) is Gamma(counts) on the outcomes seen, plus a Gamma-weighted
        draw from the prior alone, normalised.
        """
        model, pairs = state.model, state.q.size
        uniform_key, gamma_key, stick_key = jax.random.split(key, 3)
        reward_draws, weight_draws = open_uniforms(uniform_key, 2, pairs)

        evidence = model.visits.astype(float) / self.reward_noise**2
        mean = model.mean_reward + (state.prior_reward - model.mean_reward) / (1 + evidence)
        noise = 2**0.5 * erfinv(2 * reward_draws - 1)
        rewards = mean + state.reward_span / jnp.sqrt(1 + evidence) * noise

        # Gamma(c) is Gamma(c + 1)·U^(1/c).
        shapes = jnp.full(pairs, self.concentration + 1, float)
        prior_weight = gamma_draws(jax.random.fold_in(gamma_key, model.width), shapes)
        prior_weight = jnp.where(model.visits == 0, 1, prior_weight * self._root(weight_draws))

        def draw_row(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            weights, totals = carry
            counts = entry(model.counts, row).astype(float)
            drawn = gamma_draws(jax.random.fold_in(gamma_key, row), jnp.maximum(counts, 1))
            drawn = jnp.where(counts > 0, drawn, 0)
            return with_entry(weights, drawn, row), totals + drawn

        blank = jnp.zeros(model.counts.shape), prior_weight
        seen_weights, totals = lax.fori_loop(0, model.width, draw_row, blank)
        imagined = self._break_sticks(stick_key, prior_weight, len(model.counts))
        return SampledModel(rewards, seen_weights, *imagined, totals)

    def _break_sticks(self, key: Array, weight: Array, choices: int) -> tuple[Array, Array, Array]:
        """Each pair's `weight`, spread over outcomes by a draw from the Dirichlet prior."""
        sticks = 1 + jnp.ceil(-math.log(_REMAINDER) / jnp.log1p(1 / self.concentration)).astype(int)

        def break_off(row: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            outcomes, weights, rest = carry
            places, lengths = open_uniforms(jax.random.fold_in(key, row), 2, len(weight))
            outcome = jnp.minimum(places * choices, choices - 1).astype(jnp.uint32)
            kept = jnp.where(row < sticks - 1, self._root(lengths), 0)
            weights = with_entry(weights, rest * (1 - kept), row)
            return with_entry(outcomes, outcome, row), weights, rest * kept

        blank = jnp.zeros((_MOST_STICKS, len(weight)))
        first = (blank.astype(jnp.uint32), blank, weight)
        outcomes, weights, _ = lax.fori_loop(0, sticks, break_off, first)
        return outcomes, weights, sticks

    def _root(self, uniforms: Array) -> Array:
        return jnp.exp(jnp.log(uniforms) / self.concentration)

    def _solve(self, state: PSRLState, sampled: SampledModel) -> Array:
        model = state.model

        def backup(v: Array) -> Array:
            ahead = weighted_values(v, model.outcomes, sampled.seen_weights, model.width)
            ahead += weighted_values(v, sampled.imagined, sampled.imagined_weights, sampled.sticks)
            return sampled.rewards + state.discount * ahead / sampled.totals

        tolerance = self.tolerance * state.reward_span
        return iterate_values(backup, state.q, model.offered, tolerance, True)


# MERGED: Gamma draws for a whole array at once.
#
# On a CPU `jax.random.gamma` draws one entry at a time, at a hundred times the cost.


def gamma_draws(key: Array, shapes: Array) -> Array:
    """Gamma(shapes), for shapes of at least 1, by Marsaglia and Tsang's rejection (2000)."""
    d = shapes - 1 / 3

    def redraw(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        drawn, rounds = carry
        first, second = open_uniforms(jax.random.fold_in(key, rounds), 2, shapes.size)
        x = 2**0.5 * erfinv(2 * first - 1)
        t = x / jnp.sqrt(9 * d)
        # 1 - v + log v at v = (1 + t)³. Its terms cancel for small t, where d magnifies the error.
        exact = 3 * jnp.log1p(t) - t * (3 + t * (3 + t))
        series = -t * t * (4.5 + t * t * (0.75 - 0.6 * t))
        accepted = (t > -1) & (
            jnp.log(second) < x * x / 2 + d * jnp.where(abs(t) < 0.03, series, exact)
        )
        return jnp.where((drawn < 0) & accepted, d * (1 + t) ** 3, drawn), rounds + 1

    undrawn = jnp.full_like(shapes, -1), jnp.uint32(0)
    return lax.while_loop(lambda carry: (carry[0] < 0).any(), redraw, undrawn)[0]


def open_uniforms(key: Array, rows: int, size: int) -> Array:
    """[rows, size] draws strictly between 0 and 1."""
    return jax.random.uniform(key, (rows * size,), minval=2**-24).reshape(rows, size)
