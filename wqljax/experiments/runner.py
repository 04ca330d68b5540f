"""Carry many runs of one program through their epochs, in batches that fit the devices."""

import contextlib
import dataclasses
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from wqljax.experiments import kernels, phases
from wqljax.experiments.batching import Group
from wqljax.experiments.memory import bytes_of
from wqljax.experiments.phases import Program

Arrays = dict[str, np.ndarray]

# Runs on one device at a time. A CPU gains nothing from more; an accelerator must be kept busy.
_MOST_RUNS_IN_TURN, _MOST_RUNS_SIDE_BY_SIDE = 256, 65_536
_STATE_BYTES_PER_DEVICE = 2**29
# Control comes back to Python about this often, for the progress bar and for Ctrl-C.
_SECONDS_PER_CALL = 0.5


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

    @property
    def runs(self) -> int:
        return len(self.group.positions) * len(self.seeds)


@contextlib.contextmanager
def fixed_numerics() -> Iterator[None]:
    """Keep the caller's global JAX settings from changing a run's numbers."""
    with jax.enable_x64(False), jax.threefry_partitionable(True):
        yield


def run_job(job: Job, width: int, on_epochs: Callable[[int], None]) -> Arrays:
    """Arrays of shape [settings, seeds, ...], from batches of `width` runs a device.

    `on_epochs` hears how many more epochs, summed over runs, are done.
    """
    runs = job.runs
    if not kernels.runs_in_turn(jax.local_devices()):
        # XLA drops a batch axis of length 1, and the scalar code that is left rounds differently.
        width = max(width, 2)
    devices = jax.local_devices()[: math.ceil(runs / width)]
    size = width * len(devices)

    stored: Arrays = {}
    for first in range(0, runs, size):
        real = min(size, runs - first)
        # The last batch is padded with its last run, so that it needs no compilation of its own.
        batch = np.minimum(first + np.arange(size), runs - 1)
        for name, values in _run_batch(job, tuple(devices), batch, real, on_epochs).items():
            if name not in stored:
                stored[name] = np.empty((runs, *values.shape[1:]), values.dtype)
            stored[name][first : first + real] = values
    shape = (len(job.group.positions), len(job.seeds))
    return {name: x.reshape(*shape, *x.shape[1:]) for name, x in stored.items()}


def fitting_width(job: Job) -> int:
    """The runs per device that make the fewest batches that fit, with the least padding."""
    runs, devices = job.runs, jax.local_devices()
    one_run = ([column[0] for column in job.group.numbers], np.uint32(0))
    start = functools.partial(phases.start, job.program, job.group.skeleton)
    run_bytes = bytes_of((jax.eval_shape(start, job.start_context, one_run), one_run))
    most = _MOST_RUNS_IN_TURN if kernels.runs_in_turn(devices) else _MOST_RUNS_SIDE_BY_SIDE
    most = max(1, min(most, _STATE_BYTES_PER_DEVICE // run_bytes))
    batches = math.ceil(runs / (most * len(devices)))
    return math.ceil(runs / (batches * len(devices)))


def _run_batch(
    job: Job,
    devices: tuple[Any, ...],
    batch: np.ndarray,
    real: int,
    on_epochs: Callable[[int], None],
) -> Arrays:
    call = functools.partial(phases.call, job.program, job.group.skeleton, devices)

    def to_host(arrays: dict[str, Array], *index: slice) -> Arrays:
        return {name: np.asarray(x)[(slice(real), *index)] for name, x in arrays.items()}

    setting, seed = np.divmod(batch, len(job.seeds))
    numbers = [column[setting] for column in job.group.numbers]
    context, numbers = kernels.place(devices, job.context, numbers)
    states = call(phases.start, job.start_context, (numbers, job.seeds[seed].astype(np.uint32)))

    # One call is always queued behind the running one, so a device never waits for a slower one.
    queued: deque[tuple[int, Any]] = deque()
    pieces, sent, wanted, heard = [], 0, 1, time.perf_counter()
    while sent < job.epochs or queued:
        while sent < job.epochs and len(queued) < 2:
            span = np.array([sent, min(wanted, job.epochs - sent)], np.int32)
            states, reports = call(phases.advance, (context, span), (numbers, states))
            count = min(int(span[1]), jax.tree.leaves(reports)[0].shape[1])
            queued.append((count, reports))
            sent += count
        count, reports = queued.popleft()
        pieces.append(job.digest(to_host(reports, slice(count))))
        on_epochs(count * real)
        began, heard = heard, time.perf_counter()
        # A call that was ready early says little about the speed, so growth is limited.
        wanted = int(np.clip(count * _SECONDS_PER_CALL / (heard - began), 1, 8 * count))

    curves = {name: np.concatenate([piece[name] for piece in pieces], 1) for name in pieces[0]}
    return curves | to_host(call(phases.finish, (), (numbers, states)))
