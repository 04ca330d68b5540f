"""A job, a batch of its runs on the devices, and the sheet on the host that their reports fill."""

import dataclasses
import functools
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from wqljax.experiments import checkpoints, kernels, phases
from wqljax.experiments.archives import Arrays, prefixed
from wqljax.experiments.batching import Group
from wqljax.experiments.phases import Program

# Control comes back to Python about this often, for the progress bar and for Ctrl-C.
_SECONDS_PER_CALL = 0.5
# A stop or a save waits for every call that is queued, so a slower one goes alone.
_SLOWEST_QUEUED_CALL = 5.0
_traced_once = jax.jit(phases.start, static_argnums=(0, 1))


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
    # Turns [runs, epochs, ...] reports into what is stored, on the host, as they arrive.
    digest: Callable[[Arrays], Arrays]
    # Whether the numbers are the same at any width, so that a few runs may take a narrower one.
    any_width: bool = False

    @property
    def runs(self) -> int:
        return len(self.group.positions) * len(self.seeds)

    @functools.cached_property
    def state_shapes(self) -> Any:
        """Of one run."""
        run = self.inputs(np.intp(0))
        return _traced_once.eval_shape(self.program, self.group.skeleton, self.start_context, run)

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
    """Runs that move through their epochs together, `width` on each device."""

    def __init__(
        self,
        sheet: Sheet,
        runs: np.ndarray,
        devices: tuple[Any, ...],
        width: int,
        on_epochs: Callable[[int], None],
    ) -> None:
        self.runs, self._sheet, self._job, self._on_epochs = runs, sheet, sheet.job, on_epochs
        self._call = functools.partial(
            phases.call, self._job.program, self._job.group.skeleton, devices
        )
        # A short batch is padded with its last run, so that it needs no compilation of its own.
        self._rows = np.minimum(np.arange(width * len(devices)), len(runs) - 1)
        numbers, self._seeds = self._job.inputs(runs[self._rows])
        self._context, self._numbers = kernels.place(devices, self._job.context, numbers)
        self._queued: deque[tuple[int, Any]] = deque()
        self._wanted, self._last_call_seconds = 1, math.inf

    def begin(self, done: int, saved: Arrays | None) -> Self:
        """From the start, or from the states that `snapshot` gave after `done` epochs."""
        if saved is None:
            per_run = (self._numbers, self._seeds)
            self._states = self._call(phases.start, self._job.start_context, per_run)
        else:
            like = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((len(self._rows), *x.shape), x.dtype),
                self._job.state_shapes,
            )
            self._states = checkpoints.unflatten({k: x[self._rows] for k, x in saved.items()}, like)
        self._done, self._sent, self._heard_at = done, done, time.perf_counter()
        return self

    @property
    def is_finished(self) -> bool:
        return self._done == self._job.epochs

    def advance(self, seconds_between_saves: float) -> None:
        """By at least one epoch."""
        # One call is queued behind the running one, so a device never waits for a slower one.
        is_quick = self._last_call_seconds < min(_SLOWEST_QUEUED_CALL, seconds_between_saves)
        depth = 2 if is_quick or seconds_between_saves == math.inf else 1
        while self._sent < self._job.epochs and len(self._queued) < depth:
            span = np.array(
                [self._sent, min(self._wanted, self._job.epochs - self._sent)], np.int32
            )
            per_run = (self._numbers, self._states)
            self._states, reports = self._call(phases.advance, (self._context, span), per_run)
            count = min(int(span[1]), jax.tree.leaves(reports)[0].shape[1])
            self._queued.append((count, reports))
            self._sent += count
        count = self._receive()
        began, self._heard_at = self._heard_at, time.perf_counter()
        self._last_call_seconds = self._heard_at - began
        # A call that was ready early says little about the speed, so growth is limited.
        pace = min(_SECONDS_PER_CALL, seconds_between_saves) / self._last_call_seconds
        self._wanted = int(np.clip(count * pace, 1, 8 * count))

    def snapshot(self) -> tuple[int, Arrays]:
        """The epochs done, and all that is needed to go on from there."""
        while self._queued:
            self._receive()
        states = {} if self.is_finished else self._to_host(checkpoints.flatten(self._states))
        return self._done, self._sheet.read(self.runs, self._done) | prefixed("state", states)

    def _receive(self) -> int:
        count, reports = self._queued.popleft()
        # Unlike the wait in a copy to the host, this one hears Ctrl-C.
        jax.block_until_ready(reports)
        curves, finals = self._job.digest(self._to_host(reports, slice(count))), {}
        if self._done + count == self._job.epochs:
            finals = self._to_host(self._call(phases.finish, (), (self._numbers, self._states)))
        self._sheet.write(self.runs, self._done, curves, finals)
        self._done += count
        self._on_epochs(count * len(self.runs))
        return count

    def _to_host(self, arrays: dict[str, Array] | Arrays, *index: slice) -> Arrays:
        real = slice(len(self.runs))
        return {name: np.asarray(x)[(real, *index)] for name, x in arrays.items()}
