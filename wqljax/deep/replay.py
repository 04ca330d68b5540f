"""Replay buffers.

`Replay` is a pytree on the device, for the device loop. `FrameReplay` is in host memory, for the
host loop. It holds each frame of a stack once, and is saved in chunks.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from wqljax.core.rng import random_indices
from wqljax.deep.envs.base import FrameStack
from wqljax.deep.n_step import Window, n_step_window
from wqljax.deep.priorities import PrioritizedReplay, SumTree
from wqljax.deep.spec import Batch

# Slots of a `FrameReplay`: the ring of each, and its number among all that the ring was ever given.
Slots = tuple[np.ndarray, np.ndarray]
# Under `recent_share`, a transition is drawn about in proportion to 1 / (its age + this).
AGE_OFFSET = 16
# The place of the frames of zeros that pad a stack.
BLANK = -1


def log_uniform_ages(uniforms: Any, held: Any) -> Any:
    """From numbers in [0, 1), the ages of transitions among `held`. The newest has the age 0."""
    xp = uniforms.__array_namespace__()
    ages = AGE_OFFSET * xp.expm1(uniforms * xp.log1p(held / AGE_OFFSET))
    # Rounding can reach `held`.
    return xp.minimum(ages.astype(held.dtype), held - 1)


class Replay(NamedTuple):
    """One ring for all environments, which take turns. Checkpoints store the field names."""

    transitions: Batch
    # How many were ever added.
    added: Array
    # Only for n-step targets: whether each transition ended its episode.
    ended: Any = None
    # Only for prioritised replay: a `SumTree`.
    priorities: Any = None

    @classmethod
    def empty(
        cls, like: Batch, capacity: int, n_step: int = 1, prioritized: bool = False
    ) -> "Replay":
        """A buffer for transitions of the shapes and dtypes of the batch `like`."""
        return cls(
            jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), like),
            jnp.zeros((), jnp.int32),
            jnp.zeros(capacity, bool) if n_step > 1 else None,
            SumTree.empty(capacity, jnp) if prioritized else None,
        )

    @property
    def capacity(self) -> int:
        return len(self.transitions.action)

    def add(self, batch: Batch, ended: Any = None) -> "Replay":
        """A step of every environment."""
        count = len(batch.action)
        places = (self.added + jnp.arange(count)) % self.capacity

        def write(slots: Array, new: Array) -> Array:
            return slots.at[places].set(new, mode="promise_in_bounds", unique_indices=True)

        tree = self.priorities
        return Replay(
            jax.tree.map(write, self.transitions, batch),
            self.added + count,
            None if self.ended is None else write(self.ended, ended),
            None if tree is None else tree.with_priorities(places, tree.highest),
        )

    def sample(self, key: Array, count: int) -> Batch:
        """Single steps, uniformly and with replacement."""
        return _take(self.transitions, self._draw_uniformly(key, count))

    def draw(self, key: Array, count: int, recent_share: ArrayLike | None = None) -> Array:
        """The places of a minibatch: by `recent_share`, by any priorities, or else uniformly."""
        if recent_share is not None:
            return self._draw_by_age(key, count, recent_share)
        if self.priorities is None:
            return self._draw_uniformly(key, count)
        return self.priorities.draw(jax.random.uniform(key, (len(self.priorities.levels), count)))

    def read(
        self,
        places: Array,
        num_envs: int,
        n_step: int,
        discount: ArrayLike,
        most_steps: Array | None = None,
    ) -> Batch:
        """The transitions that begin at these places, of up to `n_step` and `most_steps` steps."""
        first = _take(self.transitions, places)
        if n_step == 1:
            return first
        # How many later steps of the same environment have been added.
        later = ((self.added - 1 - places) % self.capacity // num_envs)[:, None]
        steps = jnp.arange(n_step)
        # Counting back from the ring's end cannot overflow.
        ahead = places[:, None] - self.capacity + jnp.minimum(steps, later) * num_envs
        ahead %= self.capacity
        must_stop = _take(self.ended, ahead) | (steps >= later)
        if most_steps is not None:
            must_stop |= steps + 1 >= most_steps
        window = n_step_window(_take(self.transitions.reward, ahead), must_stop, discount)
        return _take(self.transitions, ahead[jnp.arange(len(places)), window.last])._replace(
            observation=first.observation,
            action=first.action,
            reward=window.reward,
            discount=window.discount,
        )

    def _draw_uniformly(self, key: Array, count: int) -> Array:
        return random_indices(key, (count,), jnp.minimum(self.added, self.capacity))

    def _draw_by_age(self, key: Array, count: int, recent_share: ArrayLike) -> Array:
        held = jnp.minimum(self.added, self.capacity)
        bits = jax.random.bits(key, (2, count), jnp.uint32)
        # A float32 holds 24 bits, too few for a uniform index, so that takes the integer itself.
        choice, uniforms = (bits >> 8).astype(jnp.float32) / 2**24
        any_age = (bits[1] % held.astype(jnp.uint32)).astype(jnp.int32)
        ages = jnp.where(choice < recent_share, log_uniform_ages(uniforms, held), any_age)
        return (self.added - 1 - ages) % self.capacity


def _take(slots: Any, places: Array) -> Any:
    return jax.tree.map(lambda x: x.at[places].get(mode="promise_in_bounds"), slots)


class Transitions(NamedTuple):
    """What a `FrameReplay` gives. The optional fields are as in `Batch`."""

    # [..., frames, *shape]: the first `depth` are the observation, and the last `depth` the next.
    # After a single step the two overlap, and there are `depth + 1` in all.
    frames: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    next_action_mask: np.ndarray | None = None
    discount: np.ndarray | None = None
    priority: np.ndarray | None = None

    @property
    def stacks(self) -> tuple[Any, Any]:
        """The observations and the next ones, of one minibatch."""
        count = self.frames.shape[1]
        depth = count - 1 if self.discount is None else count // 2
        return self.frames[:, :depth], self.frames[:, -depth:]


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
        self.depth, self._pads_with_zeros = frames.depth, frames.pads_with_zeros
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
        envs: np.ndarray | None = None,
    ) -> None:
        """A step of `envs`, by default all, and the frames and action masks at which it arrived."""
        if envs is None and len(self.slots) == 1:
            # Indexing by arrays would take several times as long as a step of CartPole.
            ring, number = self.slots[0], self.written.item()
            age = min(ring["age"].item((number - 1) % self.length) + 1, self.depth)
            slot = (frames[0], reward[0], action[0], terminated[0], age)
            ring[number % self.length] = slot if masks is None else (*slot, masks[0])
            self.written[0] = number + 1
            return
        envs = np.arange(len(self.slots)) if envs is None else envs
        newest = (self.written[envs] - 1) % self.length
        ages = np.minimum(self.slots["age"][envs, newest] + 1, self.depth)
        self._append(
            envs, masks, frame=frames, reward=reward, action=action, terminated=terminated, age=ages
        )

    def sample(self, random: np.random.Generator, shape: tuple[int, ...]) -> Transitions:
        """Single steps, uniformly and with replacement."""
        return self.read(*self.draw(random, shape))

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> Slots:
        """Uniformly, among the slots that hold a transition. There must have been a step."""
        envs, numbers = np.empty((2, count := math.prod(shape)), np.int64)
        longest, left = (self.written - self.oldest).max(), np.arange(count)
        while left.size:
            envs[left] = env = random.integers(len(self.slots), size=left.size)
            back = random.integers(longest, size=left.size)
            numbers[left] = number = self.written[env] - 1 - back
            left = left[~self.holds_transition(env, number)]
        return envs.reshape(shape), numbers.reshape(shape)

    def holds_transition(self, envs: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Whether a step led to each of these slots, and none of its frames is overwritten."""
        age = self.slots["age"][envs, numbers % self.length]
        return (age > 0) & (numbers - age >= self.oldest[envs])

    def read(
        self,
        envs: np.ndarray,
        numbers: np.ndarray,
        n_step: int = 1,
        discount: float = 1.0,
        most_steps: int | None = None,
        frames_at: Callable[[np.ndarray], Any] | None = None,
    ) -> Transitions:
        """The transitions whose first steps led to these slots, as in `Replay.read`.

        `frames_at` takes the place of the method of that name, to read from a copy of the frames.
        """
        first = (envs, numbers % self.length)
        if n_step == 1:
            last, reward, discounts = first, self.slots["reward"][first], None
            places = self._stack_places(envs, numbers, np.arange(self.depth, -1, -1))
        else:
            steps = n_step if most_steps is None else min(max(most_steps, 1), n_step)
            window = self._window(envs, numbers, steps, discount)
            ends, back = numbers + window.last, np.arange(self.depth - 1, -1, -1)
            last, reward, discounts = (envs, ends % self.length), window.reward, window.discount
            before = self._stack_places(envs, numbers, back + 1)
            places = np.concatenate([before, self._stack_places(envs, ends, back)], axis=-1)
        frames = (frames_at or self.frames_at)(places)
        action, terminated = self.slots["action"][first], self.slots["terminated"][last]
        masks = self.slots["action_mask"][last] if self._masked else None
        return Transitions(frames, action, reward, terminated, masks, discounts)

    def places(self, envs: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Where these slots are, with the rings laid end to end."""
        return envs * self.length + numbers % self.length

    def frames_at(self, places: np.ndarray) -> np.ndarray:
        """The place `BLANK` gives a frame of zeros."""
        frames = self.slots.ravel()["frame"][places]
        if self._pads_with_zeros:
            frames[places == BLANK] = 0
        return frames

    def added_since(self, written: np.ndarray | int, most: int = 2**62) -> Slots:
        """The slots that were added since the rings had `written`, up to `most` of each ring."""
        first = np.maximum(self.oldest, written)
        counts = self.written - first
        envs, offsets = np.nonzero(np.arange(min(counts.max(), most)) < counts[:, None])
        return envs, first[envs] + offsets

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
        places = (envs, self.written[envs] % self.length)
        for name, values in fields.items():
            self.slots[name][places] = values
        self.written[envs] += 1

    def _stack_places(self, envs: np.ndarray, numbers: np.ndarray, back: np.ndarray) -> np.ndarray:
        """Of the frames these many steps before each slot, padded at an episode's start."""
        age = self.slots["age"][envs, numbers % self.length][..., None]
        places = self.places(envs[..., None], numbers[..., None] - np.minimum(back, age))
        return np.where(back > age, BLANK, places) if self._pads_with_zeros else places

    def _window(self, envs: np.ndarray, numbers: np.ndarray, n: int, discount: float) -> Window:
        envs, ahead = envs[..., None], numbers[..., None] + np.arange(n)
        steps, following = (envs, ahead % self.length), (envs, (ahead + 1) % self.length)
        # A lost life is terminal with no reset. After a truncation or a resume the age is 0.
        must_stop = self.slots["terminated"][steps] | (self.slots["age"][following] == 0)
        must_stop |= ahead + 1 >= self.written[envs]
        return n_step_window(self.slots["reward"][steps], must_stop, np.float32(discount))


class FrameAges:
    """Finds a `FrameReplay`'s transitions by age. Not every slot holds one, so it keeps an index.

    The environments take turns: first come the newest transitions of all rings, then their second
    newest, and so on. The index follows from the replay, so checkpoints do not store it.
    """

    # At most the memory for each slot: the index, and building all of it after a resume.
    SLOT_BYTES = 64

    def __init__(self, replay: FrameReplay) -> None:
        self._replay = replay
        # For each environment, a ring of the numbers of the slots that hold its transitions.
        self._numbers = np.zeros(replay.slots.shape, np.int64)
        # Its entries from `_first` to before `_end` are valid, as of the `written` in `_noted`.
        self._first, self._end, self._noted = np.zeros((3, len(replay.slots)), np.int64)

    def draw(
        self, random: np.random.Generator, shape: tuple[int, ...], recent_share: float
    ) -> Slots:
        """Each by a log-uniform age with the probability `recent_share`, or else uniformly."""
        self._note_new_slots()
        held = (self._end - self._first).sum()
        choice, uniforms = random.random((2, *shape))
        any_age = (uniforms * held).astype(np.int64)
        return self._at(np.where(choice < recent_share, log_uniform_ages(uniforms, held), any_age))

    def _at(self, ages: np.ndarray) -> Slots:
        counts, num_envs = self._end - self._first, len(self._end)
        turns, turn = np.divmod(ages, num_envs)
        envs = num_envs - 1 - turn
        if (is_old := turns >= counts.min()).any():
            # Rings hold different numbers of transitions, and one that has run out takes no turn.
            order = np.argsort(counts, kind="stable")
            rising, left = counts[order], np.arange(num_envs, 0, -1)
            # The age at which each ring in `order` runs out.
            ends = rising.cumsum() + rising * (left - 1)
            out = ends.searchsorted(ages[is_old], side="right")
            more, turn = np.divmod(ages[is_old] - ends[out - 1], left[out])
            turns[is_old], envs[is_old] = rising[out - 1] + more, order[out + turn]
        return envs, self._numbers[envs, (self._end[envs] - 1 - turns) % self._replay.length]

    def _note_new_slots(self) -> None:
        replay, envs = self._replay, np.arange(len(self._end))[:, None]
        start = np.maximum(replay.oldest, self._noted)
        most_new = (replay.written - start).max()
        # Overwriting a frame also loses the transitions up to `depth` slots after it.
        entries = self._first[:, None] + np.arange(most_new + replay.depth)
        is_held = replay.holds_transition(envs, self._numbers[envs, entries % replay.length])
        self._first += (~is_held & (entries < self._end[:, None])).sum(1)

        numbers = start[:, None] + np.arange(most_new)
        is_new = (numbers < replay.written[:, None]) & replay.holds_transition(envs, numbers)
        entries = (self._end[:, None] - 1 + is_new.cumsum(1)) % replay.length
        self._numbers[is_new.nonzero()[0], entries[is_new]] = numbers[is_new]
        self._end += is_new.sum(1)
        self._noted[:] = replay.written


class FramePriorities:
    """The priorities of a `FrameReplay`'s transitions. Each method first notes its new slots."""

    def __init__(self, replay: FrameReplay, prioritized: PrioritizedReplay) -> None:
        self._replay, self._prioritized = replay, jax.tree.map(float, prioritized)
        self._tree = SumTree.empty(replay.slots.size, np)
        # The replay's `written`, as far as the tree has it.
        self._noted = np.zeros_like(replay.written)

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> tuple[Slots, np.ndarray]:
        """Slots in proportion to their priorities, and those priorities."""
        self._note_new_slots()
        uniforms = random.random((len(self._tree.levels), math.prod(shape)), np.float32)
        places = self._tree.draw(uniforms).reshape(shape)
        envs, length = places // self._replay.length, self._replay.length
        newest = self._replay.written[envs] - 1
        return (envs, newest - (newest - places) % length), self._tree.at(places)

    def update(self, envs: np.ndarray, numbers: np.ndarray, errors: np.ndarray) -> None:
        """With the TD errors of drawn slots, but for those that have been overwritten since."""
        self._note_new_slots()
        is_held = self._replay.holds_transition(envs, numbers)
        places = self._replay.places(envs, numbers)[is_held]
        self._tree = self._tree.with_errors(self._prioritized, places, errors[is_held])

    def saved(self) -> dict[str, np.ndarray]:
        """Oldest first in each ring, since a run that grows gets longer rings."""
        self._note_new_slots()
        values = self._tree.at(self._held_places())
        return {"values": values, "highest": self._tree.highest}

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        """After the replay is restored."""
        tree = self._tree.with_priorities(self._held_places(), saved["values"])
        self._tree = tree._replace(highest=saved["highest"])
        self._noted = self._replay.written.copy()

    def _note_new_slots(self) -> None:
        replay = self._replay
        if np.array_equal(replay.written, self._noted):
            return
        # A stack reaches `depth` slots back, so each ring's oldest slots may have lost a frame.
        oldest = replay.added_since(0, most=replay.depth)
        lost = replay.places(*oldest)[~replay.holds_transition(*oldest)]
        new = replay.added_since(self._noted)
        places = np.concatenate([replay.places(*new), lost])
        priorities = np.zeros(len(places), np.float32)
        priorities[: len(new[0])] = self._tree.highest * replay.holds_transition(*new)
        self._tree = self._tree.with_priorities(places, priorities)
        self._noted = replay.written.copy()

    def _held_places(self) -> np.ndarray:
        return self._replay.places(*self._replay.added_since(0))
