"""The three compiled parts of a batch of runs: its start, a span of epochs, and its finish."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.experiments import kernels
from wqljax.experiments.batching import Skeleton
from wqljax.experiments.memory import bytes_of

MOST_EPOCHS_PER_CALL, REPORT_BYTES_PER_CALL = 128, 2**16
# Every call copies the state, so a large one gets more epochs: reports of up to this share of it.
_STATE_BYTES_PER_REPORT_BYTE = 64


class Program(Hashable, Protocol):
    """One pure run. Equal programs share compiled code."""

    def start(self, context: Any, settings: Any, seed: Array, /) -> Any:
        """The state before the first epoch."""

    def advance(self, context: Any, settings: Any, state: Any, epoch: Array, /) -> tuple[Any, Any]:
        """The state after one more epoch, and a dict of what the epoch reports."""

    def finish(self, settings: Any, state: Any, /) -> dict[str, Array]:
        """What is kept of the last state."""


def call(
    program: Program,
    skeleton: Skeleton,
    devices: tuple[Any, ...],
    phase: Callable[..., Any],
    shared: Any,
    per_run: Any,
) -> Any:
    """One phase of every run in a batch, which `devices` divide among them."""
    arguments = kernels.place(devices, shared, per_run)
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in leaves)
    return _compile(phase, program, skeleton, devices, structure, shapes)(*arguments)


@functools.lru_cache(maxsize=256)
def _compile(
    phase: Callable[..., Any],
    program: Program,
    skeleton: Skeleton,
    devices: tuple[Any, ...],
    structure: Any,
    shapes: tuple[jax.ShapeDtypeStruct, ...],
) -> kernels.RunFunction:
    function = functools.partial(phase, program, skeleton)
    shared, batch = jax.tree.unflatten(structure, shapes)
    return kernels.compile_batch(function, devices, shared, batch, loops=phase is advance)


def start(program: Program, skeleton: Skeleton, context: Any, run: Any) -> Any:
    numbers, seed = run
    return program.start(context, skeleton.fill(numbers), seed)


def advance(program: Program, skeleton: Skeleton, shared: Any, run: Any) -> tuple[Any, Any]:
    """Up to `count` epochs from `first`. Both are data, so no run length needs new code."""
    (context, (first, count)), (numbers, state) = shared, run

    # Under jit, so that asking for its shapes does not trace it a second time.
    @functools.partial(jax.jit, inline=True)
    def one_epoch(context: Any, numbers: Any, state: Any, epoch: Array) -> tuple[Any, Any]:
        return program.advance(context, skeleton.fill(numbers), state, epoch)

    _, report = one_epoch.eval_shape(context, numbers, state, first)
    room = max(1, min(MOST_EPOCHS_PER_CALL, REPORT_BYTES_PER_CALL // bytes_of(report)))
    room = max(room, bytes_of(state) // (_STATE_BYTES_PER_REPORT_BYTE * bytes_of(report)))
    blank = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), report)

    def add_epoch(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, reports = carry
        state, report = one_epoch(context, numbers, state, first + index)
        write = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return state, jax.tree.map(write, reports, report)

    return lax.fori_loop(0, jnp.minimum(count, room), add_epoch, (state, blank))


def finish(program: Program, skeleton: Skeleton, _: Any, run: Any) -> dict[str, Array]:
    numbers, state = run
    return program.finish(skeleton.fill(numbers), state)
