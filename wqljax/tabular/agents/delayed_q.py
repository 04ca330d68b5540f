"""Delayed Q-learning (Strehl, Li, Wiewiora, Langford and Littman, 2006)."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from wqljax import checks
from wqljax.core.policies import highest, random_argmax
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import entry, frozen, with_entry
from wqljax.tabular.agents.base import BuiltInAgent, check_r_max, reward_top_and_span
from wqljax.tabular.protocol import Transition

_STOPPED = -1


class DelayedQState(NamedTuple):
    # [S, A, 2]: the value, and the sum of this attempt's targets less it. A sum of the targets
    # themselves would round away more than epsilon1.
    table: Array
    # [S, A, 2]: the attempt's targets so far, or _STOPPED, and `changes` when it began.
    attempts: Array
    # How often any value has changed.
    changes: Array
    discount: Array


@frozen
class DelayedQ(BuiltInAgent):
    """Start at the highest value, and lower a pair only on the evidence of m targets.

    Attributes:
        m: the targets that an attempt averages.
        epsilon1: a pair that stands at least twice this above the average drops to this above
            it. By default, 1 - discount.
        r_max: the highest reward; by default the task's. Values start at r_max / (1 - discount).
    """

    m: int = 17
    epsilon1: float | None = None
    r_max: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not checks.is_traced(self.m):
            self.__dict__.update(m=checks.check_count("m", self.m))
        if self.epsilon1 is not None:
            checks.check_number("epsilon1", self.epsilon1, 0, math.inf, "()")
        check_r_max(self.r_max)

    def init(self, key: Array, spec: TaskSpec) -> DelayedQState:
        """Every pair starts at the highest value."""
        shape = (spec.num_states, spec.num_actions, 2)
        q_max = reward_top_and_span(spec, self.r_max)[0] / (1 - spec.discount)
        return DelayedQState(
            jnp.broadcast_to(jnp.array([q_max, 0], float), shape),
            jnp.zeros(shape, jnp.int32),
            jnp.int32(0),
            jnp.asarray(spec.discount, float),
        )

    def q_values(self, state: DelayedQState) -> Array:
        """[S, A] optimistic values."""
        return state.table[..., 0]

    def _act(self, key: Array, state: DelayedQState, observation: Any, mask: Any) -> Array:
        return random_argmax(key, entry(state.table, observation)[:, 0], mask)

    def _update(self, key: Array, state: DelayedQState, transition: Transition) -> DelayedQState:
        pair = (transition.observation, transition.action)
        (q, gaps), (count, began) = entry(state.table, *pair), entry(state.attempts, *pair)
        v_next = highest(
            entry(state.table, transition.next_observation)[:, 0], transition.next_mask
        )
        target = transition.reward + jnp.where(transition.terminated, 0, state.discount) * v_next

        learns = (count != _STOPPED) | (began != state.changes)
        began = jnp.where(count <= 0, state.changes, began)
        count, gaps = jnp.maximum(count, 0) + 1, gaps + (target - q)
        is_due = learns & (count == self.m)
        epsilon1 = 1 - state.discount if self.epsilon1 is None else self.epsilon1
        drops = is_due & (gaps / self.m <= -2 * epsilon1)
        stops = ~learns | (is_due & ~drops & (began == state.changes))

        q = jnp.where(drops, q + (gaps / self.m + epsilon1), q)
        row = jnp.stack([q, jnp.where(is_due | stops, 0, gaps)])
        attempt = jnp.stack([jnp.where(stops, _STOPPED, jnp.where(is_due, 0, count)), began])
        return DelayedQState(
            with_entry(state.table, row, *pair),
            with_entry(state.attempts, attempt, *pair),
            state.changes + drops,
            state.discount,
        )
