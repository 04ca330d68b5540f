"""The 32-bit view of a task that runs sample from."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wqljax.core.numerics import computed_once
from wqljax.mdps.model import FiniteMDP
from wqljax.pytrees import entry, frozen, static

# Rows of up to this many outcomes are padded to one width and scanned; longer ones are searched.
_PADDING_LIMIT = 8
_NEVER = 2**32 - 1


@frozen
class Lottery:
    """Rows of outcomes, each drawn with 32 random bits: probabilities are kept to 2⁻³²."""

    # A draw passes an outcome when its bits exceed the threshold. A row's last is never passed.
    thresholds: Any
    # Where each row begins, and the last ends. None when the rows are padded to `width`.
    offsets: Any
    width: int = static()

    @classmethod
    def build(cls, rows: np.ndarray, probabilities: np.ndarray) -> tuple["Lottery", np.ndarray]:
        """From outcomes sorted by row. Also returns the outcome that each slot stands for."""
        counts = np.bincount(rows)
        offsets = np.concatenate([[0], np.cumsum(counts)])
        # Integer running sums lose nothing to rounding, however many rows come before.
        running = np.cumsum(np.round(probabilities * 2.0**52).astype(np.uint64))
        before = np.concatenate([np.zeros(1, np.uint64), running])[offsets[:-1]]
        reached = np.round((running - before[rows]) / 2.0**20)
        thresholds = np.clip(reached - 1, 0, _NEVER).astype(np.uint32)
        thresholds[offsets[1:] - 1] = _NEVER

        width = int(counts.max())
        if width > _PADDING_LIMIT:
            lottery = cls(thresholds=thresholds, offsets=offsets.astype(np.int32), width=width)
            return lottery, np.arange(len(rows))
        slots = np.minimum(offsets[:-1, None] + np.arange(width), offsets[1:, None] - 1)
        return cls(thresholds=thresholds[slots], offsets=None, width=width), slots.ravel()

    def draw(self, row: Array, bits: Array) -> Array:
        """The slot that `bits` pick in `row`."""
        if self.offsets is None:
            thresholds = entry(self.thresholds, row)
            passed = [(bits > thresholds[k]).astype(jnp.int32) for k in range(self.width - 1)]
            return sum(passed, start=row * self.width)

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = low + (high - low) // 2
            passed = bits > entry(self.thresholds, middle)
            return jnp.where(passed, middle + 1, low), jnp.where(passed, high, middle)

        ends = entry(self.offsets, row), entry(self.offsets, row + 1) - 1
        return lax.fori_loop(0, (self.width - 1).bit_length(), halve, ends)[0]


@frozen
class Simulator:
    """A task as arrays. Tasks whose arrays have equal shapes share compiled code."""

    outcomes: Lottery
    next_state: Any
    reward: Any
    terminates: Any
    starts: Lottery
    start_state: Any
    horizon: Any
    num_actions: int = static()
    # Each is None unless the task needs it, so that other tasks pay nothing for it.
    available: Any = None
    reward_std: Any = None

    @classmethod
    def of(cls, mdp: FiniteMDP) -> "Simulator":
        # A pair that is not on offer has no row. It borrows an outcome, which no run may draw.
        missing = np.flatnonzero(~mdp.available)
        places = np.searchsorted(mdp._pairs, missing)
        outcomes, slots = Lottery.build(
            np.insert(mdp._pairs, places, missing), np.insert(mdp._outcomes.probability, places, 1)
        )
        slots = np.insert(np.arange(len(mdp._pairs)), places, 0)[slots]
        possible = np.flatnonzero(mdp.initial)
        starts, start_slots = Lottery.build(np.zeros_like(possible), mdp.initial[possible])
        return cls(
            outcomes=outcomes,
            next_state=mdp._outcomes.next_state[slots].astype(np.int32),
            reward=mdp._outcomes.reward[slots].astype(np.float32),
            terminates=mdp._outcomes.terminates[slots],
            starts=starts,
            start_state=possible[start_slots].astype(np.int32),
            # No episode is -1 steps long.
            horizon=np.int32(-1 if mdp.horizon is None else mdp.horizon),
            num_actions=mdp.num_actions,
            available=mdp.available if missing.size else None,
            reward_std=None if mdp._reward_std is None else np.float32(mdp._reward_std[slots]),
        )

    def reset(self, bits: Array) -> Array:
        """A start state."""
        return entry(self.start_state, self.starts.draw(jnp.int32(0), bits))

    def mask(self, state: Array) -> Array | None:
        """The actions on offer, or None if every state offers them all."""
        return None if self.available is None else entry(self.available, state)

    def is_illegal(self, state: Array, action: Array) -> Array:
        is_beyond = action.astype(jnp.uint32) >= self.num_actions
        if self.available is None:
            return is_beyond
        return is_beyond | ~entry(self.available, state, action)

    def step(
        self, bits: Array, state: Array, action: Array, noise: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """The next state, the reward and whether the episode terminated.

        `noise` is a standard normal draw, for a task with `reward_std`.
        """
        slot = self.outcomes.draw(state * self.num_actions + action, bits)
        reached, reward = entry(self.next_state, slot), entry(self.reward, slot)
        if noise is not None:
            # Apart from the sum, or the two would be rounded as one at some batch widths.
            reward += computed_once(entry(self.reward_std, slot) * noise)
        return reached, reward, entry(self.terminates, slot)
