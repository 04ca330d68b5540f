"""The three functions of a run that an engine compiles: its start, some epochs, and its finish."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.engines.processors import on_cpu
from wqljax.experiments.batching import Skeleton
from wqljax.experiments.resources import bytes_of

_REPORT_BYTES_PER_CALL = 2**16
# A call may copy the state, so a large one gets more epochs: reports of up to this share of it.
_STATE_BYTES_PER_REPORT_BYTE = 64


class Program(Protocol):
    """One pure run."""

    def start(self, context: Any, settings: Any, seed: Array, /) -> Any:
        """The state before the first epoch."""

    def advance(
        self, context: Any, settings: Any, state: Any, epoch: Array, steps: Any, /
    ) -> tuple[Any, Any]:
        """The state after one more epoch of `steps`, and a dict of what the epoch reports."""

    def finish(self, settings: Any, state: Any, /) -> dict[str, Array]:
        """What is kept of the last state."""


def epochs_per_call(report_bytes: int) -> int:
    """A CPU's lone run would lose time between short calls. An accelerator has too many runs to
    copy long reports.
    """
    return max(1, min(512 if on_cpu() else 128, _REPORT_BYTES_PER_CALL // report_bytes))


def start(program: Program, skeleton: Skeleton, context: Any, run: Any, _: Any) -> Any:
    numbers, seed = run
    return program.start(context, skeleton.fill(numbers), seed)


def advance(
    program: Program, skeleton: Skeleton, shared: Any, numbers: Any, state: Any
) -> tuple[Any, Any]:
    """Up to `count` epochs from `first`. Both are data, so no run length needs new code."""
    context, steps, (first, count) = shared

    # Under jit, so that asking for its shapes does not trace it a second time.
    @jax.jit
    def one_epoch(context: Any, numbers: Any, state: Any, epoch: Array) -> tuple[Any, Any]:
        return program.advance(context, skeleton.fill(numbers), state, epoch, steps)

    _, report = one_epoch.eval_shape(context, numbers, state, first)
    room = epochs_per_call(bytes_of(report))
    room = max(room, bytes_of(state) // (_STATE_BYTES_PER_REPORT_BYTE * bytes_of(report)))
    blank = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), report)

    def add_epoch(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, reports = carry
        state, report = one_epoch(context, numbers, state, first + index)
        write = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return state, jax.tree.map(write, reports, report)

    return lax.fori_loop(0, jnp.minimum(count, room), add_epoch, (state, blank))


def finish(program: Program, skeleton: Skeleton, _: Any, run: Any, __: Any) -> dict[str, Array]:
    numbers, state = run
    return program.finish(skeleton.fill(numbers), state)
