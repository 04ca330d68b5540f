"""A copy of a `FrameReplay`'s frames on an accelerator.

Each frame then crosses to the device once, and not with every minibatch that holds it. The host
still draws the transitions and saves the replay, so the copy changes no result and no checkpoint.
"""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.deep.replay import FrameReplay
from wqljax.engines.processors import on_cpu
from wqljax.experiments.resources import free_device_memory
from wqljax.memory import size_text

# Of the device's free memory. Gradients, activations and minibatches need the rest.
_MEMORY_SHARE = 0.75
_MOST_FRAMES_PER_COPY = 4_096


def frame_reader(replay: FrameReplay) -> Callable[[np.ndarray], Array] | None:
    """The `frames_at` for `replay.read`, or None if minibatches are gathered on the host."""
    if on_cpu():
        return None
    size, room = replay.slots["frame"].nbytes, int(_MEMORY_SHARE * free_device_memory())
    if size <= room:
        return DeviceFrames(replay).frames_at
    warnings.warn(
        f"the replay's frames take {size_text(size)}, and the device has room for "
        f"{size_text(room)}. They stay on the host, which gives the same results more slowly. "
        "A lower replay_capacity would fit",
        stacklevel=2,
    )
    return None


class DeviceFrames:
    def __init__(self, replay: FrameReplay) -> None:
        self._replay, frames = replay, replay.slots["frame"]
        # One more than the slots, so that the place `BLANK`, -1, holds zeros.
        self._frames = jnp.zeros((replay.slots.size + 1, *frames.shape[2:]), frames.dtype)
        # The replay's `written`, as far as the copy has it.
        self._noted = np.zeros_like(replay.written)

    def frames_at(self, places: np.ndarray) -> Array:
        """As the replay's own method, but on the device."""
        self._copy_new_frames()
        return _read(self._frames, places.astype(np.int32))

    def _copy_new_frames(self) -> None:
        replay = self._replay
        new = replay.places(*replay.added_since(self._noted)).astype(np.int32)
        for first in range(0, len(new), _MOST_FRAMES_PER_COPY):
            places = new[first : first + _MOST_FRAMES_PER_COPY]
            # Each length is compiled, so repeat some frames to reach a power of two.
            places = np.resize(places, 1 << (len(places) - 1).bit_length())
            self._frames = _write(self._frames, places, replay.frames_at(places))
        self._noted = replay.written.copy()


@jax.jit
def _read(frames: Array, places: Array) -> Array:
    return frames[places]


@functools.partial(jax.jit, donate_argnums=0)
def _write(frames: Array, places: Array, new: Array) -> Array:
    return frames.at[places].set(new)
