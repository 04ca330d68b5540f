"""Model-based interval estimation with an exploration bonus (Strehl and Littman, 2008)."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from wqljax import checks
from wqljax.core.policies import random_argmax
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import entry, frozen
from wqljax.tabular.agents.base import BuiltInAgent, check_r_max, reward_top_and_span
from wqljax.tabular.agents.empirical_model import (
    CountedModel,
    check_size,
    iterate_values,
    weighted_values,
)
from wqljax.tabular.protocol import Transition


class MBIEEBState(NamedTuple):
    q: Array
    model: CountedModel
    steps_unplanned: Array
    discount: Array
    q_max: Array
    reward_span: Array


@frozen
class MBIEEB(BuiltInAgent):
    """Act greedily on the counted model, with bonus·r_max / √n(s, a) added to each reward.

    Attributes:
        bonus: the factor above.
        interval: the steps between plans.
        tolerance: value iteration, started from the last plan, stops once no value moves by more
            than tolerance·r_max.
        r_max: the highest reward; by default the task's. An untried pair is worth
            r_max / (1 - discount).
    """

    bonus: float = 0.4
    interval: int = 1
    tolerance: float = 0.01
    r_max: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_number("bonus", self.bonus, 0, math.inf, "[)")
        if not checks.is_traced(self.interval):
            self.__dict__.update(interval=checks.check_count("interval", self.interval))
        checks.check_number("tolerance", self.tolerance, 0, math.inf, "[)")
        check_r_max(self.r_max)

    def validate(self, spec: TaskSpec) -> None:
        """Raise ValueError if the task's model would not fit."""
        check_size("MBIEEB", spec)

    def init(self, key: Array, spec: TaskSpec) -> MBIEEBState:
        """Every pair starts at the highest value."""
        self.validate(spec)
        top, span = reward_top_and_span(spec, self.r_max)
        q_max = top / (1 - spec.discount)
        return MBIEEBState(
            jnp.full((spec.num_states, spec.num_actions), q_max, float),
            CountedModel.empty(spec),
            jnp.int32(0),
            *(jnp.asarray(x, float) for x in (spec.discount, q_max, span)),
        )

    def q_values(self, state: MBIEEBState) -> Array:
        """[S, A] optimistic values, the bonuses included."""
        return state.q

    def _act(self, key: Array, state: MBIEEBState, observation: Any, mask: Any) -> Array:
        return random_argmax(key, entry(state.q, observation), mask)

    def _update(self, key: Array, state: MBIEEBState, transition: Transition) -> MBIEEBState:
        model = state.model.observe(transition)

        def backup(v: Array) -> Array:
            visits = jnp.maximum(model.visits, 1).astype(v.dtype)
            ahead = weighted_values(v, model.outcomes, model.counts, model.width) / visits
            reward = model.mean_reward + self.bonus * state.reward_span / jnp.sqrt(visits)
            return jnp.where(model.visits == 0, state.q_max, reward + state.discount * ahead)

        steps = state.steps_unplanned + 1
        is_due, tolerance = steps >= self.interval, self.tolerance * state.reward_span
        q = iterate_values(backup, state.q, model.offered, tolerance, is_due)
        return state._replace(q=q, model=model, steps_unplanned=jnp.where(is_due, 0, steps))
