"""The outcomes that an agent has seen, listed by pair so that planning skips all the others."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.policies import highest, on_offer
from wqljax.indexing import entry, with_entry
from wqljax.mdps.spec import TaskSpec
from wqljax.tabular.protocol import Transition
from wqljax.tabular.step_sizes import count_visit

# There is room for every outcome of every pair, at 8 bytes each.
MOST_OUTCOMES = 2**25
_MOST_SWEEPS = 100_000


class CountedModel(NamedTuple):
    """Outcome S, one past the last state, stands for termination."""

    # [S, A]
    visits: Array
    mean_reward: Array
    offered: Array
    # [S + 1, S, A]: each pair's outcomes in the order first seen, and how often each was.
    outcomes: Array
    counts: Array
    # The most outcomes that any pair has.
    width: Array

    @classmethod
    def empty(cls, spec: TaskSpec) -> "CountedModel":
        pairs = (spec.num_states, spec.num_actions)
        lists = jnp.zeros((spec.num_states + 1, *pairs), jnp.uint32)
        visits, offered = jnp.zeros(pairs, jnp.uint32), jnp.ones(pairs, bool)
        return cls(visits, jnp.zeros(pairs), offered, lists, lists, jnp.int32(0))

    def observe(self, transition: Transition) -> "CountedModel":
        pair = (transition.observation, transition.action)
        reached = jnp.where(transition.terminated, len(self.visits), transition.next_observation)
        reached = reached.astype(jnp.uint32)

        def holds_another(slot: Array) -> Array:
            is_used = entry(self.counts, slot, *pair) > 0
            return is_used & (entry(self.outcomes, slot, *pair) != reached)

        slot = lax.while_loop(holds_another, lambda slot: slot + 1, jnp.int32(0))
        visits, count = count_visit(self.visits, *pair)
        mean = entry(self.mean_reward, *pair)
        offered = self.offered
        if transition.next_mask is not None:
            row = on_offer(transition.next_mask, offered.shape[1:])
            row = jnp.where(transition.terminated, entry(offered, transition.next_observation), row)
            offered = with_entry(offered, row, transition.next_observation)
        return CountedModel(
            visits,
            with_entry(self.mean_reward, mean + (transition.reward - mean) / count, *pair),
            offered,
            with_entry(self.outcomes, reached, slot, *pair),
            count_visit(self.counts, slot, *pair)[0],
            jnp.maximum(self.width, slot + 1),
        )


def check_size(agent: str, spec: TaskSpec) -> None:
    size = (spec.num_states + 1) * spec.num_states * spec.num_actions
    if size > MOST_OUTCOMES:
        raise ValueError(
            f"{agent} keeps room for (states + 1) x states x actions outcomes; this task needs "
            f"{size:,}, and the limit is {MOST_OUTCOMES:,}"
        )


def weighted_values(v: Array, outcomes: Array, weights: Array, width: Any) -> Array:
    """[S, A] sums of weights·v[outcomes] over the first `width` rows, in their order."""

    def add_row(row: Array, total: Array) -> Array:
        reached = v.at[entry(outcomes, row)].get(mode="promise_in_bounds")
        return total + entry(weights, row).astype(v.dtype) * reached

    return lax.fori_loop(0, width, add_row, jnp.zeros(outcomes.shape[1:], v.dtype))


def iterate_values(backup: Any, q: Array, offered: Array, tolerance: Array, wanted: Any) -> Array:
    """If `wanted`, repeat q = backup(v) until no state's value moves by more than `tolerance`.

    A loop of no turns stands in for `lax.cond`, which under vmap would always plan.
    """

    def values(q: Array) -> Array:
        return jnp.append(jax.vmap(highest)(q, offered), 0)

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        q, _, sweeps = carry
        v = values(q)
        q = backup(v)
        # Rounding can keep values moving for ever, by a few units in their last place.
        moves = abs(values(q) - v) > jnp.maximum(tolerance, 4 * jnp.finfo(v.dtype).eps * abs(v))
        return q, moves.any() & (sweeps < _MOST_SWEEPS), sweeps + 1

    return lax.while_loop(lambda carry: carry[1], sweep, (q, jnp.asarray(wanted), jnp.int32(0)))[0]
