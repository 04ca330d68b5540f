"""A replay in host memory that holds each frame once."""

import math
from typing import NamedTuple

import numpy as np

from wqljax.deep.envs.atari import FRAME_SHAPE, STACK

# A frame, and the step that led to it. Once written, a slot never changes.
SLOT = np.dtype(
    [
        ("frame", "u1", FRAME_SHAPE),
        ("reward", "<f4"),
        ("action", "u1"),
        ("terminated", "?"),
        # Steps since the game's first frame, up to STACK. At 0, no step led here.
        ("age", "u1"),
    ]
)


class Transitions(NamedTuple):
    # [..., 5, 84, 84]: the first four are the observation, and the last four the next one.
    frames: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def ring_length(capacity: int, num_envs: int) -> int:
    """Room for the oldest transition's stack too, and for the reset that may follow the newest."""
    return math.ceil(capacity / num_envs) + STACK + 1


class FrameReplay:
    """A ring of slots for each emulator. A game's first frame takes a slot but is no transition.

    Attributes:
        written: how many slots each ring has ever been given.
    """

    def __init__(self, capacity: int, num_envs: int, pads_with_zeros: bool) -> None:
        self.length = ring_length(capacity, num_envs)
        self.slots = np.zeros((num_envs, self.length), SLOT)
        self.written = np.zeros(num_envs, np.int64)
        self._pads_with_zeros = pads_with_zeros

    def begin_games(self, envs: np.ndarray, frames: np.ndarray) -> None:
        self._append(envs, frame=frames, reward=0, action=0, terminated=False, age=0)

    def add(
        self, frames: np.ndarray, action: np.ndarray, reward: np.ndarray, terminated: np.ndarray
    ) -> None:
        """A step of every emulator, and the frames at which it arrived."""
        envs = np.arange(len(self.slots))
        age = np.minimum(self.slots["age"][envs, (self.written - 1) % self.length] + 1, STACK)
        self._append(
            envs, frame=frames, reward=reward, action=action, terminated=terminated, age=age
        )

    def sample(self, random: np.random.Generator, shape: tuple[int, ...]) -> Transitions:
        """Uniformly, with replacement. There must have been a step."""
        envs, numbers = self._draw(random, math.prod(shape))
        return self.read(envs.reshape(shape), numbers.reshape(shape))

    def read(self, envs: np.ndarray, numbers: np.ndarray) -> Transitions:
        """The transitions that led to these slots, counted from each ring's first."""
        where = (envs, numbers % self.length)
        back, age = np.arange(STACK, -1, -1), self.slots["age"][where][..., None]
        places = (numbers[..., None] - np.minimum(back, age)) % self.length
        frames = self.slots["frame"][envs[..., None], places]
        if self._pads_with_zeros:
            frames[back > age] = 0
        return Transitions(frames, *(self.slots[name][where] for name in Transitions._fields[1:]))

    def _append(self, envs: np.ndarray, **fields: object) -> None:
        for name, values in fields.items():
            self.slots[name][envs, self.written[envs] % self.length] = values
        self.written[envs] += 1

    def _draw(self, random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        envs, numbers = np.empty((2, count), np.int64)
        oldest, left = np.maximum(self.written - self.length, 0), np.arange(count)
        while left.size:
            envs[left] = env = random.integers(len(self.slots), size=left.size)
            back = random.integers((self.written - oldest).max(), size=left.size)
            numbers[left] = number = self.written[env] - 1 - back
            age = self.slots["age"][env, number % self.length]
            left = left[(age == 0) | (number - age < oldest[env])]
        return envs, numbers
