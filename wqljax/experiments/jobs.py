"""A job, a batch of its runs on an engine, and the sheet on the host that their reports fill."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np

from wqljax.engines.select import Selector
from wqljax.engines.tracing import Compiled, Traced, raw_shape, trace
from wqljax.engines.vmap import Vmapped
from wqljax.experiments import checkpoints, phases
from wqljax.experiments.archives import Arrays, prefixed
from wqljax.experiments.batching import Group
from wqljax.experiments.phases import Program

# Control comes back to Python about this often, for the progress bar and for Ctrl-C.
_SECONDS_PER_CALL = 0.5
# Or less often, if each call copies large states to a GPU and back.
_WORK_PER_COPY = 10


T = TypeVar("T")


class Phases(NamedTuple, Generic[T]):
    start: T
    advance: T
    finish: T


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Every seed of every setting in a group."""

    program: Program
    # Apart, so that what only `start` needs, static or not, cannot force `advance` to recompile.
    start_context: Any
    context: Any
    group: Group
    seeds: np.ndarray
    epochs: int
    epoch_steps: int = 1
    # Turns [runs, epochs, ...] reports into what is stored, on the host, as they arrive.
    digest: Callable[[Arrays], Arrays]
    # Whether the numbers are the same at any width under vmap too, as they are in a kernel.
    any_width: bool = False
    selector: Selector = dataclasses.field(default_factory=Selector)
    # The engines that have made its runs, those in a checkpoint included.
    engines_so_far: set[str] = dataclasses.field(default_factory=set)

    @property
    def runs(self) -> int:
        return len(self.group.positions) * len(self.seeds)

    @property
    def state_shapes(self) -> Any:
        """Of one run."""
        return self.traced.start.results

    @functools.cached_property
    def traced(self) -> Phases[Traced]:
        run = numbers, _ = self.inputs(np.intp(0))

        def traced(phase: Callable[..., Any], *arguments: Any) -> Traced:
            return trace(functools.partial(phase, self.program, self.group.skeleton), *arguments)

        start = traced(phases.start, self.start_context, run, ())
        advance = traced(phases.advance, self.span(0, 1), numbers, start.results)
        return Phases(start, advance, traced(phases.finish, (), (numbers, start.results), ()))

    @functools.cached_property
    def compiled(self) -> Phases[Compiled]:
        name = type(self.group.skeleton.fill(self.inputs(np.intp(0))[0])).__name__
        compile = functools.partial(self.selector.compile, subject=name)
        start, advance, finish = self.traced
        steps = compile(advance)
        if steps.engine == "vmap":
            return Phases(Vmapped(start), steps, Vmapped(finish))
        return Phases(compile(start, is_hot=False), steps, compile(finish, is_hot=False))

    @property
    def engines_in_use(self) -> set[str]:
        """There are two if only a start or a finish needs vmap."""
        return {self.compiled.advance.engine} | ({x.engine for x in self.compiled} & {"vmap"})

    def span(self, first: int, count: int) -> Any:
        """What all runs share in a call of `advance`."""
        return self.context, self.epoch_steps, np.array([first, count], np.int32)

    def inputs(self, runs: Any) -> tuple[list[np.ndarray], np.ndarray]:
        """The settings' numbers and the seeds, of runs that are numbered through both."""
        setting, seed = np.divmod(runs, len(self.seeds))
        numbers = [column[setting] for column in self.group.numbers]
        return numbers, self.seeds[seed].astype(np.uint32)


class Sheet:
    """The one copy of a job's results. An array takes memory only as its rows are written."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._curves: Arrays = {}
        self._finals: Arrays = {}

    def write(self, runs: np.ndarray, first_epoch: int, curves: Arrays, finals: Arrays) -> None:
        for name, x in curves.items():
            if name not in self._curves:
                shape = (self.job.runs, self.job.epochs, *x.shape[2:])
                self._curves[name] = np.empty(shape, x.dtype)
            self._curves[name][runs, first_epoch : first_epoch + x.shape[1]] = x
        for name, x in finals.items():
            if name not in self._finals:
                self._finals[name] = np.empty((self.job.runs, *x.shape[1:]), x.dtype)
            self._finals[name][runs] = x

    def read(self, runs: np.ndarray, epochs: int) -> Arrays:
        curves = {name: x[runs, :epochs] for name, x in self._curves.items()}
        finals = {name: x[runs] for name, x in self._finals.items() if epochs == self.job.epochs}
        return prefixed("curve", curves) | prefixed("final", finals)

    def arrays(self) -> Arrays:
        shape = (len(self.job.group.positions), len(self.job.seeds))
        stored = self._curves | self._finals
        return {name: x.reshape(*shape, *x.shape[1:]) for name, x in stored.items()}


class Batch:
    """Runs that move through their epochs together."""

    def __init__(
        self, sheet: Sheet, runs: np.ndarray, rows: int, on_epochs: Callable[[int], None]
    ) -> None:
        """The last run is repeated until there are `rows`."""
        self.runs, self._sheet, self._job, self._on_epochs = runs, sheet, sheet.job, on_epochs
        self._rows = np.minimum(np.arange(rows), len(runs) - 1)
        self._numbers, self._seeds = self._job.inputs(runs[self._rows])
        self._wanted = 1

    def begin(self, done: int, saved: Arrays | None) -> Self:
        """From the start, or from the states that `snapshot` gave after `done` epochs."""
        job, self._done = self._job, done
        if saved is None:
            self._states = job.compiled.start(job.start_context, (self._numbers, self._seeds), ())
        else:
            like = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((len(self._rows), *x.shape), x.dtype),
                jax.tree.map(raw_shape, job.state_shapes),
            )
            self._states = checkpoints.unflatten({k: x[self._rows] for k, x in saved.items()}, like)
        return self

    @property
    def is_finished(self) -> bool:
        return self._done == self._job.epochs

    def advance(self, seconds_between_saves: float) -> None:
        """By at least one epoch."""
        job, began = self._job, time.perf_counter()
        count = min(self._wanted, job.epochs - self._done)
        span = job.span(self._done, count)
        self._states, reports = job.compiled.advance(span, self._numbers, self._states)
        job.engines_so_far.update(job.engines_in_use)
        count = min(count, jax.tree.leaves(reports)[0].shape[1])
        curves, finals = job.digest(self._to_host(reports, slice(count))), {}
        if self._done + count == job.epochs:
            finals = self._to_host(job.compiled.finish((), (self._numbers, self._states), ()))
        self._sheet.write(self.runs, self._done, curves, finals)
        self._done += count
        self._on_epochs(count * len(self.runs))
        copying = job.compiled.advance.copy_seconds
        seconds = min(max(_SECONDS_PER_CALL, _WORK_PER_COPY * copying), seconds_between_saves)
        pace = seconds / (time.perf_counter() - began - copying)
        # A short call says little about the speed, so growth is limited.
        self._wanted = int(np.clip(count * pace, 1, 32 * count))

    def snapshot(self) -> tuple[int, Arrays]:
        """The epochs done, and all that is needed to go on from there."""
        states = {} if self.is_finished else self._to_host(checkpoints.flatten(self._states))
        return self._done, self._sheet.read(self.runs, self._done) | prefixed("state", states)

    def _to_host(self, arrays: dict[str, Any], *index: slice) -> Arrays:
        real = slice(len(self.runs))
        return {name: np.asarray(x)[(real, *index)] for name, x in arrays.items()}
