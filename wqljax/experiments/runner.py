"""Carry many runs of one program through their epochs, in batches that fit the devices."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import jax
import numpy as np

from wqljax.engines import processors
from wqljax.experiments.archives import Arrays, part
from wqljax.experiments.jobs import Batch, Job, Sheet
from wqljax.experiments.resources import bytes_of

# For one thread or device at a time. A CPU gains nothing from more; an accelerator must stay busy.
_MOST_RUNS_ON_CPU, _MOST_RUNS_ON_ACCELERATOR = 256, 65_536
# A call may copy the states. That must take a small part of its half second.
_STATE_BYTES_ON_CPU, _STATE_BYTES_ON_ACCELERATOR = 2**25, 2**29


class Records(Protocol):
    """Where a job's runs are kept. Runs are numbered through settings x seeds."""

    # How often a batch that is under way is saved.
    @property
    def seconds(self) -> float: ...

    def load(self, runs: np.ndarray, /) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Some of `runs` at a time, with what was last saved of them."""

    def save(self, runs: np.ndarray, epochs: int, arrays: Arrays, /) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Share:
    """The runs of a job that fall to one process, in order, and the epochs that each has done."""

    runs: np.ndarray
    done: np.ndarray
    records: Records | None = None
    # Raises if the work must end.
    stop_if_asked: Callable[[], None] = lambda: None


@contextlib.contextmanager
def fixed_numerics() -> Iterator[None]:
    """Keep the caller's global JAX settings from changing a run's numbers."""
    with jax.enable_x64(False), jax.threefry_partitionable(True):
        yield


def run_job(
    job: Job, width: int, on_epochs: Callable[[int], None], share: Share | None = None
) -> Arrays:
    """Arrays of shape [settings, seeds, ...], from batches of `width` runs a thread or device.

    `on_epochs` hears how many more epochs, summed over runs, are done. Given a share, only its
    runs are filled in.
    """
    share = share or Share(runs=np.arange(job.runs), done=np.zeros(job.runs, int))
    sheet = Sheet(job)
    for done in np.unique(share.done)[::-1].tolist():
        runs = share.runs[share.done == done]
        on_epochs(done * len(runs))
        if done == job.epochs:
            _restore(sheet, runs, share)
            continue
        workers = job.compiled.advance.workers
        is_narrowed = job.any_width and len(runs) < job.runs
        fit = _even_width(len(runs), width, workers) if is_narrowed else width
        is_vmapped = "vmap" in job.engines_in_use
        # XLA drops a batch axis of length 1, and the scalar code that is left rounds differently.
        fit = max(fit, 2) if is_vmapped else fit
        size = fit * min(workers, math.ceil(len(runs) / fit))
        for members in np.split(runs, range(size, len(runs), size)):
            share.stop_if_asked()
            states = _restore(sheet, members, share) if done else None
            # XLA compiles for one size of batch, so a short one is padded.
            batch = Batch(sheet, members, size if is_vmapped else len(members), on_epochs)
            _carry(batch.begin(done, states), share)
    return sheet.arrays()


def fitting_width(job: Job, room: int = _MOST_RUNS_ON_ACCELERATOR, processes: int = 1) -> int:
    """The runs a thread or device, `room` at most, that make the fewest and most even batches."""
    run_bytes = bytes_of((job.state_shapes, job.inputs(np.arange(1))))
    on_cpu = processors.on_cpu()
    most = _MOST_RUNS_ON_CPU if on_cpu else _MOST_RUNS_ON_ACCELERATOR
    state_bytes = _STATE_BYTES_ON_CPU if on_cpu else _STATE_BYTES_ON_ACCELERATOR
    most = max(1, min(most, room, state_bytes // run_bytes))
    return _even_width(math.ceil(job.runs / processes), most, job.compiled.advance.workers)


def _even_width(runs: int, most: int, workers: int) -> int:
    batches = math.ceil(runs / (most * workers))
    return math.ceil(runs / (batches * workers))


def _restore(sheet: Sheet, runs: np.ndarray, share: Share) -> Arrays:
    """Put what was saved of these runs on the sheet, and return their states."""
    assert share.records is not None
    states: Arrays = {}
    for found, arrays in share.records.load(runs):
        sheet.write(found, 0, part("curve", arrays), part("final", arrays))
        for name, values in part("state", arrays).items():
            if name not in states:
                states[name] = np.empty((len(runs), *values.shape[1:]), values.dtype)
            states[name][runs.searchsorted(found)] = values
    return states


def _carry(batch: Batch, share: Share) -> None:
    """To its last epoch. It is saved there, now and then on the way, and before a stop."""
    records, saved_at = share.records, time.monotonic()
    seconds = math.inf if records is None else records.seconds
    while not batch.is_finished:
        batch.advance(seconds)
        is_due = True
        try:
            share.stop_if_asked()
            is_due = batch.is_finished or time.monotonic() - saved_at >= seconds
        finally:
            if records is not None and is_due:
                records.save(batch.runs, *batch.snapshot())
                saved_at = time.monotonic()
