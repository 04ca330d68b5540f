"""A job whose runs are one pure JAX program, which an engine compiles and batches."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wqljax.engines import processors
from wqljax.engines.select import Selector
from wqljax.engines.tracing import Compiled, Traced, raw_shape, trace
from wqljax.engines.vmap import Vmapped
from wqljax.experiments.archives import Arrays, flatten, layout_of, part, prefixed, unflatten
from wqljax.experiments.batching import Skeleton
from wqljax.experiments.experiment import BatchPlan, Job, RunBatch, Snapshot
from wqljax.experiments.resources import bytes_of, even_width

# Control returns to Python about this often, for the progress bar and for Ctrl-C.
_SECONDS_PER_CALL = 0.5
# Or less often, if each call copies large states to a GPU and back.
_WORK_PER_COPY = 10
_METRIC_BYTES_PER_CALL = 2**16
# A large state gets more epochs a call: metrics of up to this share of its size.
_STATE_BYTES_PER_METRIC_BYTE = 64
# The most runs, and bytes of their states, for one thread or device. A CPU gains nothing from
# more. An accelerator must stay busy, but copying the states must stay a small part of a call.
_BATCH_LIMITS_ON_CPU, _BATCH_LIMITS_ON_ACCELERATOR = (256, 2**25), (65_536, 2**29)

T = TypeVar("T")


class Program(Protocol):
    """One run, as pure functions."""

    def start(self, context: Any, agent: Any, seed: Array, /) -> Any:
        """The state before the first epoch."""

    def advance(
        self, context: Any, agent: Any, state: Any, epoch: Array, steps: Any, /
    ) -> tuple[Any, Any]:
        """The state after one more epoch of `steps`, and a dict of the epoch's metrics."""

    def finish(self, agent: Any, state: Any, /) -> dict[str, Array]:
        """What the results keep of the last state."""


class Phases(NamedTuple, Generic[T]):
    start: T
    advance: T
    finish: T


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompiledJob(Job):
    program: Program
    # Separate, so that a change in what only `start` needs cannot make `advance` recompile.
    start_context: Any
    context: Any
    # Turns the program's metrics [runs, epochs, ...] into those that are stored, on the host.
    postprocess: Callable[[Arrays], Arrays]
    # Whether a run's numbers are the same at any batch width under vmap, as they are in a kernel.
    is_width_independent: bool = False
    selector: Selector = dataclasses.field(default_factory=Selector)

    @property
    def skeleton(self) -> Skeleton:
        """Of what the program gets as its agent, once it is filled with a run's `inputs`."""
        return self.group.skeleton

    @functools.cached_property
    def traced(self) -> Phases[Traced]:
        run = numbers, _ = self.inputs(np.intp(0))

        def traced(phase: Callable[..., Any], *arguments: Any) -> Traced:
            return trace(functools.partial(phase, self.program, self.skeleton), *arguments)

        start = traced(_start, self.start_context, run, ())
        advance = traced(_advance, self.span(0, 1), numbers, start.results)
        return Phases(start, advance, traced(_finish, (), (numbers, start.results), ()))

    @property
    def subject(self) -> str:
        """What a message says that an engine cannot run."""
        return type(self.group.skeleton.fill(self.inputs(np.intp(0))[0])).__name__

    @property
    def is_hot(self) -> bool:
        """Whether `advance` is worth optimising, and worth a GPU."""
        return True

    @functools.cached_property
    def compiled(self) -> Phases[Compiled]:
        compile = functools.partial(self.selector.compile, subject=self.subject)
        start, advance, finish = self.traced
        steps = compile(advance, is_hot=self.is_hot)
        if steps.engine == "vmap":
            return Phases(Vmapped(start), steps, Vmapped(finish))
        return Phases(compile(start, is_hot=False), steps, compile(finish, is_hot=False))

    def span(self, first_epoch: int, count: int) -> Any:
        """The arguments that all runs share in a call of `advance`."""
        return self.context, self.epoch_steps, np.array([first_epoch, count], np.int32)

    def state_layout(self) -> dict[str, str]:
        return layout_of(self.traced.start.results)

    @property
    def state_bytes(self) -> int:
        return bytes_of(self.traced.start.results)

    def can_shorten(self, finals: Callable[[], Arrays]) -> bool:
        """Only if the final values are flags of failure, and none is set."""
        return all(x.dtype == bool and not x.any() for x in finals().values())

    def engines_in_use(self) -> set[str]:
        """There are two if only `start` or `finish` needs vmap."""
        return {self.compiled.advance.engine} | ({x.engine for x in self.compiled} & {"vmap"})

    def best_width(self, most: int, processes: int = 1, runs: int | None = None) -> int:
        """For its own number of runs, or for `runs`."""
        waiting = math.ceil((runs or self.runs) / processes)
        run_bytes = bytes_of((self.traced.start.results, self.inputs(np.arange(1))))
        runs, size = _BATCH_LIMITS_ON_CPU if processors.on_cpu() else _BATCH_LIMITS_ON_ACCELERATOR
        most = max(1, min(most, runs, size // run_bytes))
        return even_width(waiting, most, self.compiled.advance.workers)

    def batch_size(self, runs: int, width: int) -> int:
        """A batch has `width` runs for each of the engine's threads or devices."""
        workers = self.compiled.advance.workers
        if self.is_width_independent and runs < self.runs:
            width = even_width(runs, width, workers)
        if "vmap" in self.engines_in_use():
            # XLA drops a batch axis of length 1, and the remaining scalar code rounds differently.
            width = max(width, 2)
        return width * min(workers, math.ceil(runs / width))

    def start(self, plan: BatchPlan) -> RunBatch:
        return CompiledBatch(self, plan)


class CompiledBatch(RunBatch):
    def __init__(self, job: CompiledJob, plan: BatchPlan) -> None:
        self._job, self._count, self._epochs = job, len(plan.runs), plan.epochs
        self._epochs_per_call = 1
        # XLA compiles for one batch size, so under vmap a short batch is padded.
        rows = plan.padded_rows if "vmap" in job.engines_in_use() else np.arange(self._count)
        self._numbers, seeds = job.inputs(plan.runs[rows])
        if plan.saved is None:
            self._states = job.compiled.start(job.start_context, (self._numbers, seeds), ())
        else:
            stored = {name: x[rows] for name, x in part("state", plan.saved.arrays).items()}
            like = jax.tree.map(raw_shape, job.traced.start.results)
            self._states = unflatten(stored, like, rows.shape)

    def advance(self, seconds: float, check_stop: Callable[[], None]) -> Arrays:
        job, began = self._job, time.perf_counter()
        count = min(self._epochs_per_call, job.epochs - self._epochs)
        span = job.span(self._epochs, count)
        self._states, metrics = job.compiled.advance(span, self._numbers, self._states)
        job.engines_so_far.update(job.engines_in_use())
        count = min(count, jax.tree.leaves(metrics)[0].shape[1])
        metrics = job.postprocess(self._on_host(metrics, slice(count)))
        self._epochs += count

        copying = job.compiled.advance.copy_seconds
        seconds = min(seconds, max(_SECONDS_PER_CALL, _WORK_PER_COPY * copying))
        speed_up = seconds / (time.perf_counter() - began - copying)
        # A short call says little about the speed, so growth is limited.
        self._epochs_per_call = int(np.clip(count * speed_up, 1, 32 * count))
        return metrics

    def snapshot(self, write_chunk: Any) -> Snapshot:
        return Snapshot(prefixed("state", self.states()), self._epochs * self._job.epoch_steps)

    def states(self) -> Arrays:
        return self._on_host(flatten(self._states))

    def final_values(self) -> Arrays:
        return self._on_host(self._job.compiled.finish((), (self._numbers, self._states), ()))

    def _on_host(self, arrays: dict[str, Any], *index: slice) -> Arrays:
        """Without the rows that only pad the batch."""
        return {name: np.asarray(x)[(slice(self._count), *index)] for name, x in arrays.items()}


def most_epochs_per_call(metric_bytes: int) -> int:
    """A lone run on a CPU loses time between short calls. An accelerator has too many runs to hold
    the metrics of long ones.
    """
    return max(1, min(512 if processors.on_cpu() else 128, _METRIC_BYTES_PER_CALL // metric_bytes))


def _start(program: Program, skeleton: Skeleton, context: Any, run: Any, _: Any) -> Any:
    numbers, seed = run
    return program.start(context, skeleton.fill(numbers), seed)


def _advance(
    program: Program, skeleton: Skeleton, shared: Any, numbers: Any, state: Any
) -> tuple[Any, Any]:
    """Up to `count` epochs from `first`. Both are arguments, so any run length reuses the code."""
    context, steps, (first, count) = shared

    # Under jit, so that asking for its shapes does not trace it a second time.
    @jax.jit
    def one_epoch(context: Any, numbers: Any, state: Any, epoch: Array) -> tuple[Any, Any]:
        return program.advance(context, skeleton.fill(numbers), state, epoch, steps)

    _, metrics = one_epoch.eval_shape(context, numbers, state, first)
    most = most_epochs_per_call(bytes_of(metrics))
    most = max(most, bytes_of(state) // (_STATE_BYTES_PER_METRIC_BYTE * bytes_of(metrics)))
    blank = jax.tree.map(lambda x: jnp.zeros((most, *x.shape), x.dtype), metrics)

    def add_epoch(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state, history = carry
        state, metrics = one_epoch(context, numbers, state, first + index)
        write = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return state, jax.tree.map(write, history, metrics)

    return lax.fori_loop(0, jnp.minimum(count, most), add_epoch, (state, blank))


def _finish(program: Program, skeleton: Skeleton, _: Any, run: Any, __: Any) -> dict[str, Array]:
    numbers, state = run
    return program.finish(skeleton.fill(numbers), state)
