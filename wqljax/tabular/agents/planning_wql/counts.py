"""What each pair has led to, in a few slots a pair, and which states have been met."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wqljax.pytrees import entry, with_entry
from wqljax.tabular.protocol import Transition


class Totals(NamedTuple):
    steps: Array
    pairs: Array
    outcomes: Array
    states_met: Array
    states_acted_in: Array
    scatter: Array
    highest_reward: Array


class Memory(NamedTuple):
    # [S, slots, A]. Slot 0 is for termination, and the others fill in order with next states.
    reached: Array
    counts: Array
    mean_rewards: Array
    # [S, A]
    visits: Array
    # [S, A] sums of the rewards' squared deviations from their slots' means.
    scatter: Array
    # [S]: the most slots that any action uses. 0 if there has been none, and -1 if never met.
    widths: Array
    # [S + 1]: the states acted in, as they came. What lies beyond those means nothing.
    order: Array
    totals: Totals

    @classmethod
    def empty(cls, shape: tuple[int, int], successors: int, lowest_reward: Array) -> "Memory":
        (states, actions), none = shape, jnp.uint32(0)
        slots = jnp.zeros((states, 1 + min(successors, states), actions), jnp.uint32)
        return cls(
            slots,
            slots,
            slots.astype(float),
            slots[:, 0],
            slots[:, 0].astype(float),
            jnp.full(states, -1, jnp.int32),
            jnp.zeros(states + 1, jnp.uint32),
            Totals(none, none, none, none, none, jnp.zeros(()), lowest_reward),
        )

    def observe(self, step: Transition, worth: Callable[[Array], Array]) -> "Memory":
        """`worth` gives the discounted values of states."""
        state, action = jnp.uint32(step.observation), jnp.uint32(step.action)
        slot, holder, correction = self._slot_for(step, worth)
        place = state, slot, action

        count, visits = entry(self.counts, *place) + 1, entry(self.visits, state, action) + 1
        reward, mean = step.reward + correction, entry(self.mean_rewards, *place)
        new_mean = mean + (reward - mean) / count
        scatter = (reward - mean) * (reward - new_mean)

        here = entry(self.widths, state)
        widths = with_entry(self.widths, jnp.maximum(here, slot + 1), state)
        there = entry(widths, step.next_observation)
        old = self.totals
        return Memory(
            with_entry(self.reached, holder, *place),
            with_entry(self.counts, count, *place),
            with_entry(self.mean_rewards, new_mean, *place),
            with_entry(self.visits, visits, state, action),
            with_entry(self.scatter, entry(self.scatter, state, action) + scatter, state, action),
            with_entry(widths, jnp.maximum(there, 0), step.next_observation),
            with_entry(self.order, state, old.states_acted_in),
            Totals(
                old.steps + 1,
                old.pairs + (visits == 1),
                old.outcomes + (count == 1),
                old.states_met + (here < 0) + (there < 0),
                old.states_acted_in + (here < 1),
                old.scatter + scatter,
                jnp.maximum(old.highest_reward, step.reward),
            ),
        )

    def _slot_for(self, step: Transition, worth: Callable[[Array], Array]) -> tuple[Array, ...]:
        """The outcome's slot, the state that the slot holds, and what to add to the reward.

        With no slot left, it joins the state that is nearest in value, and its reward makes up the
        difference. So its target is right today, and still moves when all values do.
        """
        state, action, reached = step.observation, step.action, jnp.uint32(step.next_observation)
        slots = self.counts.shape[1]

        def holds_another(slot: Array) -> Array:
            is_used = (slot > 0) & (slot < slots) & (entry(self.counts, state, slot, action) > 0)
            return is_used & (entry(self.reached, state, slot, action) != reached)

        def nearest() -> tuple[Array, ...]:
            holders = lax.dynamic_index_in_dim(entry(self.reached, state), action, 1, False)[1:]
            excess = worth(reached) - worth(holders)
            index = abs(excess).argmin().astype(jnp.int32)
            return 1 + index, entry(holders, index), entry(excess, index)

        slot = lax.while_loop(holds_another, lambda slot: slot + 1, 1 - jnp.int32(step.terminated))
        nothing = jnp.zeros((), self.scatter.dtype)
        return lax.cond(slot == slots, nearest, lambda: (slot, reached, nothing))
