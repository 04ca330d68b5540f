"""The outcomes that an agent has seen, listed by pair so that planning skips all the others."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.numerics import larger, ordered_reduce
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import entry, with_entry
from wqljax.tabular.agents.base import count_visit, with_next_offer
from wqljax.tabular.protocol import Transition

# There is room for every outcome of every pair, at 8 bytes each.
MOST_OUTCOMES = 2**25
_MOST_SWEEPS = 100_000


class CountedModel(NamedTuple):
    """Pairs lie along one axis, which a CPU can vectorise. Outcome S stands for termination."""

    # [S, A]
    offered: Array
    # [pairs]
    visits: Array
    mean_reward: Array
    # [S + 1, pairs]: each pair's outcomes in the order first seen, and how often each was.
    outcomes: Array
    counts: Array
    # The most outcomes that any pair has.
    width: Array

    @classmethod
    def empty(cls, spec: TaskSpec) -> "CountedModel":
        offered = jnp.ones((spec.num_states, spec.num_actions), bool)
        lists = jnp.zeros((spec.num_states + 1, offered.size), jnp.uint32)
        return cls(offered, lists[0], jnp.zeros(offered.size), lists, lists, jnp.int32(0))

    @jax.jit
    def observe(self, transition: Transition) -> "CountedModel":
        num_states, num_actions = self.offered.shape
        pair = jnp.int32(transition.observation) * num_actions + jnp.int32(transition.action)
        reached = jnp.where(
            transition.terminated, num_states, jnp.int32(transition.next_observation)
        )
        reached = reached.astype(jnp.uint32)

        def holds_another(slot: Array) -> Array:
            is_used = entry(self.counts, slot, pair) > 0
            return is_used & (entry(self.outcomes, slot, pair) != reached)

        slot = lax.while_loop(holds_another, lambda slot: slot + 1, jnp.int32(0))
        visits, count = count_visit(self.visits, pair)
        mean = entry(self.mean_reward, pair)
        return CountedModel(
            with_next_offer(self.offered, transition),
            visits,
            with_entry(self.mean_reward, mean + (transition.reward - mean) / count, pair),
            with_entry(self.outcomes, reached, slot, pair),
            count_visit(self.counts, slot, pair)[0],
            jnp.maximum(self.width, slot + 1),
        )


def check_size(agent: str, spec: TaskSpec) -> None:
    size = (spec.num_states + 1) * spec.num_states * spec.num_actions
    if size > MOST_OUTCOMES:
        raise ValueError(
            f"{agent} keeps room for (states + 1) x states x actions outcomes; this task needs "
            f"{size:,}, and the limit is {MOST_OUTCOMES:,}"
        )


@jax.jit
def weighted_values(v: Array, outcomes: Array, weights: Array, width: Any) -> Array:
    """[pairs] sums of weights·v[outcomes] over the first `width` rows, in their order.

    The first row always counts, so its weights must be 0 if `width` is.
    """

    def terms(row: Any) -> Array:
        reached = v.at[entry(outcomes, row)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return entry(weights, row).astype(v.dtype) * reached

    return lax.fori_loop(1, width, lambda row, total: total + terms(row), terms(0))


def iterate_values(
    backup: Callable[[Array], Array], q: Array, offered: Array, tolerance: Array, wanted: Any
) -> Array:
    """If `wanted`, repeat q = backup(v) until no state's value moves by more than `tolerance`.

    `q` is [S, A]; `backup` maps [S + 1] values to [pairs]. A loop of no turns stands in for
    `lax.cond`, which under vmap would always plan.
    """

    def sweep(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        _, old, _, sweeps = carry
        q = backup(old)
        v = _state_values(q, offered)
        # Rounding can keep values moving for ever, by a few units in their last place.
        moves = abs(v - old) > jnp.maximum(tolerance, 4 * jnp.finfo(v.dtype).eps * abs(v))
        return q, v, moves.any() & (sweeps < _MOST_SWEEPS), sweeps + 1

    first: tuple[Array, ...] = (
        q.ravel(),
        _state_values(q, offered),
        jnp.asarray(wanted),
        jnp.int32(0),
    )
    return lax.while_loop(lambda carry: carry[2], sweep, first)[0].reshape(q.shape)


@jax.jit
def _state_values(q: Array, offered: Array) -> Array:
    legal = jnp.where(offered, q.reshape(offered.shape), -jnp.inf)
    return jnp.append(ordered_reduce(larger, legal, axis=1), 0)
