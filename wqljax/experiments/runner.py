"""Run an experiment: the one driver of sweeps, gymnax trainings and Atari trainings.

`run` resumes whatever the checkpoint holds, divides the rest among the processes, cuts it into
batches that fit in memory, and advances each batch to its last epoch, saving it on the way.
"""

import collections
import contextlib
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from wqljax.experiments import checkpoint
from wqljax.experiments.archives import Arrays, part, prefixed
from wqljax.experiments.checkpoint import SavedRuns, Store
from wqljax.experiments.distributed import MESSAGE_BYTES, ProcessGroup, process_group
from wqljax.experiments.experiment import BatchPlan, Experiment, Job, RunOptions
from wqljax.experiments.reporting import progress_bar
from wqljax.experiments.resources import check_disk, widest_batch
from wqljax.experiments.signals import Stopped, deferred_signals

# Python runs a signal's handler only when the main thread wakes.
_SECONDS_BETWEEN_WAKINGS = 0.1


class MetricsBuffer:
    """One job's results on the host. An array takes memory only as its rows are written."""

    def __init__(self, job: Job) -> None:
        self.job = job
        # For each run, how many epochs of `curves` are filled in.
        self.epochs = np.zeros(job.runs, np.int32)
        # [runs, epochs, ...] and [runs, ...]
        self.curves: Arrays = {}
        self.finals: Arrays = {}

    def append(self, runs: np.ndarray, curves: Arrays) -> range:
        """Add the next epochs of runs that are at the same epoch. Returns the epochs' numbers."""
        first = int(self.epochs[runs[0]])
        end = first + max((values.shape[1] for values in curves.values()), default=0)
        for name, values in curves.items():
            blank = np.empty((self.job.runs, self.job.epochs, *values.shape[2:]), values.dtype)
            self.curves.setdefault(name, blank)[runs, first:end] = values
        self.epochs[runs] = end
        return range(first, end)

    def finish(self, runs: np.ndarray, finals: Arrays) -> None:
        for name, values in finals.items():
            blank = np.empty((self.job.runs, *values.shape[1:]), values.dtype)
            self.finals.setdefault(name, blank)[runs] = values

    def rows(self, runs: np.ndarray) -> Arrays:
        """All that is known of runs that are at the same epoch, named as in a shard."""
        epochs = self.epochs[runs[0]]
        curves = {name: x[runs, :epochs] for name, x in list(self.curves.items())}
        finals = {
            name: x[runs] for name, x in list(self.finals.items()) if epochs == self.job.epochs
        }
        return prefixed("curve", curves) | prefixed(self.job.final_prefix, finals)


class Outcome(NamedTuple):
    buffers: list[MetricsBuffer]
    batch_width: int
    engines: set[str]


# Called with all the buffers, the one that has grown, the runs, and their new epochs. Those of a
# batch that is saved at this point are on disk already.
Callback = Callable[[list[MetricsBuffer], MetricsBuffer, np.ndarray, range], None]


def run(experiment: Experiment, options: RunOptions, on_epochs: Callback | None = None) -> Outcome:
    """Every process of a cluster makes the same call, and gets the results of all runs."""
    with process_group() as processes, fixed_numerics(), contextlib.ExitStack() as stack:
        has_folder = options.folder is not None
        processes.check_same_call(
            experiment, batch_width=options.batch_width, checkpoint=has_folder
        )
        check_start(experiment, options)
        jobs, store = experiment.jobs(options), None
        if options.folder is not None:
            opening = checkpoint.open_store(options.folder, experiment, options.batch_width)
            store = stack.enter_context(opening)
        saved = store.match(jobs) if store else [SavedRuns(job, []) for job in jobs]

        own_runs = processes.divide([each.progress for each in saved])
        has_work = any(
            (x.epochs[runs] < x.job.epochs).any() for x, runs in zip(saved, own_runs, strict=True)
        )
        width = _choose_width(experiment, options, jobs, store, has_work, processes)
        if store and has_work:
            store.write_manifest(width)

        buffers = list(map(MetricsBuffer, jobs))
        title = f"{experiment.runs:,} runs of {experiment.steps:,} steps"
        total = experiment.epochs * sum(map(len, own_runs))
        shows_bar = processes.is_leader and experiment.has_progress_bar and options.progress
        # With no checkpoint there is nothing to save, so a signal need not wait.
        signals = deferred_signals() if store else contextlib.nullcontext(lambda: None)
        with signals as check_signals, progress_bar(title, total, shows_bar) as advance_bar:

            def check_stop() -> None:
                check_signals()
                processes.check()

            def report(buffer: MetricsBuffer, runs: np.ndarray, epochs: range) -> None:
                advance_bar(len(runs) * len(epochs))
                if on_epochs is not None and epochs:
                    on_epochs(buffers, buffer, runs, epochs)

            seconds = options.checkpoint_seconds if store else math.inf
            pending = [
                functools.partial(_run_batch, batch, store, seconds, report)
                for buffer, stored, runs in zip(buffers, saved, own_runs, strict=True)
                for batch in _restore_and_plan(buffer, stored, runs, width, report)
            ]
            _run_on_devices(pending, experiment.devices(), check_stop)

        _exchange_results(processes, buffers, own_runs)
        if store:
            # No unfinished shard is needed now, unless it has seeds from outside this call.
            owned = (x for each in saved for listed in each.owned.values() for x, _ in listed)
            unneeded = {shard for shard in owned if shard.epochs < experiment.epochs}
            checkpoint.delete_shards(unneeded, remaining=set(store.shards) - unneeded)
        engines = processes.gather([name for job in jobs for name in job.engines_so_far])
    return Outcome(buffers, width, set().union(*engines))


def check_start(experiment: Experiment, options: RunOptions) -> bool:
    """Raise, with nothing written, if the folder is another experiment's or new runs cannot fit.

    Returns whether the folder holds work to resume from.
    """
    folder = options.folder
    if folder is not None and checkpoint.own_manifest(folder, experiment, options.batch_width):
        return True
    _check_resources(experiment, options, options.batch_width, is_resumed=False)
    return False


@contextlib.contextmanager
def fixed_numerics() -> Iterator[None]:
    """Keep the caller's global JAX settings from changing a run's numbers."""
    with jax.enable_x64(False), jax.threefry_partitionable(True):
        yield


class _PendingBatch(NamedTuple):
    buffer: MetricsBuffer
    saved: SavedRuns
    runs: np.ndarray
    size: int


def _restore_and_plan(
    buffer: MetricsBuffer, saved: SavedRuns, runs: np.ndarray, width: int, report: Any
) -> Iterator[_PendingBatch]:
    """Read the saved metrics of `runs`, and batch unfinished runs that are at the same epoch."""
    job, progress = buffer.job, saved.progress[runs]
    for value in np.unique(progress)[::-1]:
        same_epoch = runs[progress == value]
        epochs = int(saved.epochs[same_epoch[0]])
        if epochs:
            for found, curves in saved.read(same_epoch, "curve"):
                buffer.append(found, curves)
            report(buffer, same_epoch, range(epochs))
        if epochs == job.epochs:
            for found, finals in saved.read(same_epoch, job.final_prefix):
                buffer.finish(found, finals)
            continue
        size = job.batch_size(len(same_epoch), width)
        for members in np.split(same_epoch, range(size, len(same_epoch), size)):
            yield _PendingBatch(buffer, saved, members, size)


def _run_batch(
    pending: _PendingBatch,
    store: Store | None,
    seconds: float,
    report: Any,
    device: Any,
    check_stop: Callable[[], None],
) -> None:
    """Advance a batch to its end. Save it there, every `seconds`, and before a stop."""
    buffer, saved, runs, size = pending
    job, previous = buffer.job, saved.superseded_by(runs)
    check_stop()
    plan = BatchPlan(runs, size, int(buffer.epochs[runs[0]]), saved.snapshot(runs), device)
    with checkpoint.advising_deletion(*(shard.path for shard in saved.shards_of(runs))):
        batch = job.start(plan)
    saved_at, is_saved, was_stopped = time.monotonic(), True, False
    # The batch has its own copy of the saved state, which may be large.
    del plan

    def save() -> None:
        nonlocal previous, saved_at, is_saved
        if store is None or is_saved:
            return
        with checkpoint.reporting_full_disk(f"save a checkpoint in {store.folder}"):
            snapshot = batch.snapshot(store.write_chunk)
            snapshot = snapshot._replace(arrays=buffer.rows(runs) | snapshot.arrays)
            shard = store.write_shard(job, runs, int(buffer.epochs[runs[0]]), snapshot)
        checkpoint.delete_shards(previous, remaining=[shard])
        previous, saved_at, is_saved = [shard], time.monotonic(), True

    def save_if_stopped() -> None:
        nonlocal was_stopped
        try:
            check_stop()
        except (Stopped, ConnectionError):
            save()
            was_stopped = True
            raise

    try:
        while buffer.epochs[runs[0]] < job.epochs:
            save_if_stopped()
            is_saved = False
            epochs = buffer.append(runs, batch.advance(seconds, save_if_stopped))
            if is_finished := epochs.stop == job.epochs:
                buffer.finish(runs, batch.final_values())
            if is_finished or batch.needs_save or time.monotonic() - saved_at >= seconds:
                save()
            report(buffer, runs, epochs)
    finally:
        batch.close(saved_early=was_stopped and store is not None)


def _run_on_devices(pending: list[Any], devices: list[Any], check_stop: Callable[[], None]) -> None:
    """Call each of `pending` with a device that is free. If one fails, the others save and stop."""
    if len(devices) == 1:
        for run_batch in pending:
            run_batch(devices[0], check_stop)
        return
    waiting, must_stop = collections.deque(pending), threading.Event()

    def check_stop_or_failure() -> None:
        check_stop()
        if must_stop.is_set():
            raise Stopped

    def work(device: Any) -> None:
        try:
            # JAX's settings belong to a thread.
            with fixed_numerics():
                while run_batch := waiting.popleft():
                    run_batch(device, check_stop_or_failure)
        except BaseException:
            must_stop.set()
            raise

    # Each thread ends when it takes a None.
    waiting.extend([None] * len(devices))
    with ThreadPoolExecutor(len(devices)) as pool:
        try:
            futures = [pool.submit(work, device) for device in devices]
            while wait(futures, _SECONDS_BETWEEN_WAKINGS).not_done:
                pass
        finally:
            must_stop.set()
    if errors := [error for future in futures if (error := future.exception())]:
        # A failure explains why the other batches stopped.
        raise min(errors, key=lambda error: isinstance(error, Stopped))


def _choose_width(
    experiment: Experiment,
    options: RunOptions,
    jobs: list[Job],
    store: Store | None,
    has_work: bool,
    processes: ProcessGroup,
) -> int:
    """One width for all jobs and processes, so that the one in the results repeats the runs."""
    is_resumed = bool(store and store.manifest)
    keeps_width = store and is_resumed and experiment.has_costly_runs
    widths = processes.gather(store.manifest["batch_width"] if store and keeps_width else None)
    width = options.batch_width or next(filter(None, widths), None)
    # Finished runs can be read back on a machine that could not run them.
    most = _check_resources(experiment, options, width, is_resumed) if has_work else 2**20
    return width or min(processes.gather(experiment.default_width(jobs, most, processes.size)))


def _check_resources(
    experiment: Experiment, options: RunOptions, width: int | None, is_resumed: bool
) -> int:
    needs = experiment.requirements
    if is_resumed and experiment.has_costly_runs:
        needs = needs._replace(
            run_advice="Free that much to resume. Smaller settings need a new folder"
        )
    most = widest_batch(needs, width)
    if options.folder is not None and needs.disk:
        check_disk(needs, options.folder, checkpoint.stored_bytes(options.folder))
    return most


def _exchange_results(
    processes: ProcessGroup, buffers: list[MetricsBuffer], own_runs: list[np.ndarray]
) -> None:
    """Send this process's runs to the others, and receive theirs."""

    def messages(number: int, buffer: MetricsBuffer, runs: np.ndarray) -> Iterator[Arrays]:
        run_bytes = sum(x[0].nbytes for x in (*buffer.curves.values(), *buffer.finals.values()))
        at_once = 1 + MESSAGE_BYTES // 2 // max(1, run_bytes)
        for first in range(0, len(runs), at_once):
            some = runs[first : first + at_once]
            yield {"job": np.array(number), "runs": some} | buffer.rows(some)

    own = itertools.chain.from_iterable(map(messages, itertools.count(), buffers, own_runs))
    for message in processes.exchange(own):
        buffer = buffers[message["job"]]
        buffer.append(message["runs"], part("curve", message))
        buffer.finish(message["runs"], part(buffer.job.final_prefix, message))
