"""Replay buffers with uniform sampling.

`Replay` is a pytree on the device, for the device loop. `FrameReplay` is in host memory, for the
host loop. It holds each frame of a stack once, and is saved in chunks.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.core.rng import random_indices
from wqljax.deep.envs.base import FrameStack
from wqljax.deep.spec import Batch


class Replay(NamedTuple):
    transitions: Batch
    # How many were ever added.
    added: Array

    @classmethod
    def empty(cls, like: Batch, capacity: int) -> "Replay":
        """A buffer for transitions of the shapes and dtypes of the batch `like`."""
        slots = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), like)
        return cls(slots, jnp.zeros((), jnp.int32))

    @property
    def capacity(self) -> int:
        return len(self.transitions.action)

    def add(self, batch: Batch) -> "Replay":
        count = len(batch.action)
        places = (self.added + jnp.arange(count)) % self.capacity

        def write(slots: Array, new: Array) -> Array:
            return slots.at[places].set(new, mode="promise_in_bounds", unique_indices=True)

        return Replay(jax.tree.map(write, self.transitions, batch), self.added + count)

    def sample(self, key: Array, count: int) -> Batch:
        places = random_indices(key, (count,), jnp.minimum(self.added, self.capacity))
        return jax.tree.map(lambda x: x.at[places].get(mode="promise_in_bounds"), self.transitions)


class Transitions(NamedTuple):
    # [..., depth + 1, *shape]: the observation is all but the last, and the next all but the first.
    frames: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    next_action_mask: np.ndarray | None = None


def slot_dtype(frames: FrameStack, num_actions: int, masked: bool = False) -> np.dtype:
    """A frame, and the step that led to it. Checkpoints store this layout."""
    return np.dtype(
        [
            ("frame", frames.dtype, frames.shape),
            ("reward", "<f4"),
            ("action", np.min_scalar_type(num_actions - 1)),
            ("terminated", "?"),
            # Steps since the episode's first frame, up to the depth. At 0, no step led here.
            ("age", "u1"),
            *([("action_mask", "?", (num_actions,))] if masked else []),
        ]
    )


def ring_length(capacity: int, num_envs: int, depth: int) -> int:
    """With room for the oldest transition's stack, and for a reset after the newest."""
    return math.ceil(capacity / num_envs) + depth + 1


class FrameReplay:
    """A ring of slots for each environment. An episode's first frame takes a slot of its own.

    Attributes:
        written: how many slots each ring has ever been given.
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        frames: FrameStack,
        num_actions: int,
        masked: bool = False,
    ) -> None:
        self.length = ring_length(capacity, num_envs, frames.depth)
        self.slots = np.zeros((num_envs, self.length), slot_dtype(frames, num_actions, masked))
        self.written = np.zeros(num_envs, np.int64)
        self._depth, self._pads_with_zeros = frames.depth, frames.pads_with_zeros
        self._masked = masked

    def begin_episodes(
        self, envs: np.ndarray, frames: np.ndarray, masks: np.ndarray | None = None
    ) -> None:
        self._append(envs, masks, frame=frames, reward=0, action=0, terminated=False, age=0)

    def add(
        self,
        frames: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray,
        masks: np.ndarray | None = None,
    ) -> None:
        """A step of every environment, and the frames and action masks at which it arrived."""
        envs = np.arange(len(self.slots))
        age = np.minimum(self.slots["age"][envs, (self.written - 1) % self.length] + 1, self._depth)
        self._append(
            envs, masks, frame=frames, reward=reward, action=action, terminated=terminated, age=age
        )

    def sample(self, random: np.random.Generator, shape: tuple[int, ...]) -> Transitions:
        """Uniformly, with replacement. There must have been a step."""
        envs, numbers = self._draw(random, math.prod(shape))
        return self.read(envs.reshape(shape), numbers.reshape(shape))

    def read(self, envs: np.ndarray, numbers: np.ndarray) -> Transitions:
        """The transitions that led to these slots, counted from each ring's first."""
        where = (envs, numbers % self.length)
        back, age = np.arange(self._depth, -1, -1), self.slots["age"][where][..., None]
        places = (numbers[..., None] - np.minimum(back, age)) % self.length
        frames = self.slots["frame"][envs[..., None], places]
        if self._pads_with_zeros:
            frames[back > age] = 0
        step = (self.slots[name][where] for name in ("action", "reward", "terminated"))
        masks = self.slots["action_mask"][where] if self._masked else None
        return Transitions(frames, *step, next_action_mask=masks)

    @property
    def oldest(self) -> np.ndarray:
        """For each ring, the number of the oldest slot that it still holds."""
        return np.maximum(self.written - self.length, 0)

    def slots_since(self, written: np.ndarray | int) -> dict[str, np.ndarray]:
        """Views of the slots added since the rings had `written`, named RING_FIRSTSLOT."""
        chunk = {}
        for env, first in enumerate(np.maximum(self.oldest, written)):
            # Where a ring wraps around, two views avoid a copy.
            while first < (end := self.written[env]):
                place = first % self.length
                view = chunk[f"{env}_{first}"] = self.slots[env, place : place + end - first]
                first += len(view)
        return chunk

    def restore(self, views: Iterable[tuple[str, np.ndarray]], written: np.ndarray) -> None:
        """From what `slots_since` gave, oldest first."""
        for name, view in views:
            env, first = map(int, name.split("_"))
            self.slots[env, first % self.length :][: len(view)] = view
        self.written[:] = written

    def _append(self, envs: np.ndarray, masks: np.ndarray | None, **fields: object) -> None:
        if (masks is not None) != self._masked:
            raise ValueError("give action masks if and only if the replay buffer stores them")
        if masks is not None:
            fields["action_mask"] = masks
        for name, values in fields.items():
            self.slots[name][envs, self.written[envs] % self.length] = values
        self.written[envs] += 1

    def _draw(self, random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        envs, numbers = np.empty((2, count), np.int64)
        oldest, left = self.oldest, np.arange(count)
        while left.size:
            envs[left] = env = random.integers(len(self.slots), size=left.size)
            back = random.integers((self.written - oldest).max(), size=left.size)
            numbers[left] = number = self.written[env] - 1 - back
            age = self.slots["age"][env, number % self.length]
            left = left[(age == 0) | (number - age < oldest[env])]
        return envs, numbers
