"""Carry runs with a large state through their epochs, with checkpoints.

`runner` serves runs that are over in moments, and moves all devices in step. Here a batch has one
device and a thread to itself, and its state is updated in place. So nothing that is computed or
stored depends on the number of devices.
"""

import dataclasses
import functools
import queue
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

from wqljax.experiments import checkpoints
from wqljax.experiments.archives import Arrays, part, prefixed
from wqljax.experiments.batching import Group, Skeleton
from wqljax.experiments.reporting import Bar
from wqljax.experiments.runner import fixed_numerics
from wqljax.experiments.team import teamwork

_SECONDS_BETWEEN_CHECKS = 0.25


class LongProgram(Hashable, Protocol):
    """One pure run, whose state is a NamedTuple. Equal programs share compiled code."""

    def start(self, settings: Any, seed: Array, /) -> Any: ...

    def advance(self, context: Any, settings: Any, state: Any, epoch: Array, /) -> tuple[Any, Any]:
        """The state after one more epoch, and a dict of what the epoch reports."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunBatch:
    """Runs that go through `vmap` together."""

    number: int
    program: LongProgram
    context: Any
    group: Group
    # For each run, its row in the group and its seed.
    rows: np.ndarray
    seeds: np.ndarray
    # Any runs after these only fill the batch, so that it needs no compilation of its own.
    real: int

    def inputs(self) -> tuple[list[np.ndarray], np.ndarray]:
        return [column[self.rows] for column in self.group.numbers], self.seeds.astype(np.uint32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Course:
    """How batches are carried through."""

    epochs: int
    # The field of the last state that is returned.
    kept: str
    folder: Path | None
    checkpoint_seconds: float
    # Hears each epoch's number and report, on the batch's own thread.
    on_report: Callable[[RunBatch, int, Arrays], None]
    bar: Bar


def state_shapes(batch: RunBatch) -> Any:
    return _start.eval_shape(batch.program, batch.group.skeleton, *batch.inputs())


def run_batches(batches: list[RunBatch], course: Course) -> list[tuple[Any, Arrays]]:
    """Each batch's kept state [runs, ...] and its reports [runs, epochs, ...], on the host.

    The processes divide the batches, and each gets all the outcomes. After Ctrl-C or a failure, in
    any of them, each running batch finishes its epoch and is saved.
    """
    with teamwork() as team:
        folder = course.folder
        done = [checkpoints.saved_epochs(folder, x.number) if folder else 0 for x in batches]
        own = np.flatnonzero(team.divide(np.array(done))).tolist()
        with course.bar(course.epochs * sum(batches[at].real for at in own)) as on_epochs:
            finished = _run_locally([batches[at] for at in own], course, on_epochs, team.check)
        outcomes = dict(zip(own, finished, strict=True))
        for message in team.exchange(map(_as_message, own, finished)):
            at = int(message["batch"])
            outcomes[at] = _from_message(message, batches[at], course.kept)
    return [outcomes[at] for at in range(len(batches))]


def _as_message(at: int, outcome: tuple[Any, Arrays]) -> Arrays:
    kept, reports = checkpoints.flatten(outcome[0]), outcome[1]
    return {"batch": np.array(at)} | prefixed("kept", kept) | prefixed("report", reports)


def _from_message(message: Arrays, batch: RunBatch, kept: str) -> tuple[Any, Arrays]:
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((batch.real, *x.shape[1:]), x.dtype),
        getattr(state_shapes(batch), kept),
    )
    return checkpoints.unflatten(part("kept", message), like), part("report", message)


def _run_locally(
    batches: list[RunBatch],
    course: Course,
    on_epochs: Callable[[int], None],
    check_others: Callable[[], None],
) -> list[tuple[Any, Arrays]]:
    idle, stop = queue.SimpleQueue[Any](), threading.Event()
    for device in jax.local_devices():
        idle.put(device)

    def work(batch: RunBatch) -> Any:
        device = idle.get()
        try:
            with fixed_numerics():
                return None if stop.is_set() else _run(batch, course, device, stop, on_epochs)
        except BaseException:
            stop.set()
            raise
        finally:
            idle.put(device)

    with ThreadPoolExecutor(jax.local_device_count()) as pool:
        try:
            futures = [pool.submit(work, batch) for batch in batches]
            while not stop.is_set() and wait(futures, _SECONDS_BETWEEN_CHECKS).not_done:
                check_others()
        finally:
            stop.set()
    return [future.result() for future in futures]


def _run(
    batch: RunBatch,
    course: Course,
    device: Any,
    stop: threading.Event,
    on_epochs: Callable[[int], None],
) -> tuple[Any, Arrays]:
    code, folder = (batch.program, batch.group.skeleton), course.folder
    (numbers, seeds), context = jax.device_put((batch.inputs(), batch.context), device)
    done = 0 if folder is None else checkpoints.saved_epochs(folder, batch.number)
    history = []
    if folder is None or not done:
        state = _start(*code, numbers, seeds)
    else:
        state = _restore(batch, course, folder, done, device)
        history.append(checkpoints.load(folder, batch.number, done, "reports"))
        on_epochs(done * batch.real)

    saved_at = time.monotonic()
    while done < course.epochs:
        state, report = _advance(*code, context, numbers, state, np.int32(done))
        report = {name: np.array(values)[: batch.real] for name, values in report.items()}
        course.on_report(batch, done, report)
        history.append({name: values[:, None] for name, values in report.items()})
        done += 1
        is_last = done == course.epochs or stop.is_set()
        if folder and (is_last or time.monotonic() - saved_at >= course.checkpoint_seconds):
            history = [_joined(history)]
            _save(folder, batch.number, done, state, history[0])
            saved_at = time.monotonic()
        on_epochs(batch.real)
        if is_last:
            break
    kept = jax.tree.map(lambda x: np.asarray(x)[: batch.real], getattr(state, course.kept))
    return kept, _joined(history)


def _restore(batch: RunBatch, course: Course, folder: Path, epochs: int, device: Any) -> Any:
    """The state on its device. Of a finished batch, only the part that is kept."""
    like = state_shapes(batch)
    parts = dict.fromkeys(like._fields)
    for name in like._fields if epochs < course.epochs else [course.kept]:
        stored = checkpoints.load(folder, batch.number, epochs, name)
        parts[name] = jax.device_put(checkpoints.unflatten(stored, getattr(like, name)), device)
    return type(like)(**parts)


def _save(folder: Path, number: int, epochs: int, state: Any, reports: Arrays) -> None:
    parts = {name: checkpoints.flatten(field) for name, field in state._asdict().items()}
    checkpoints.save(folder, number, epochs, parts | {"reports": reports})


def _joined(history: list[Arrays]) -> Arrays:
    return {name: np.concatenate([piece[name] for piece in history], 1) for name in history[0]}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(program: LongProgram, skeleton: Skeleton, numbers: Any, seeds: Array) -> Any:
    states = _each(
        lambda numbers, seed: program.start(skeleton.fill(numbers), seed), numbers, seeds
    )
    # A weakly typed number would come out of the first epoch strong, and compile a second time.
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, states)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def _advance(
    program: LongProgram, skeleton: Skeleton, context: Any, numbers: Any, states: Any, epoch: Array
) -> tuple[Any, Any]:
    def one_run(numbers: Any, state: Any) -> tuple[Any, Any]:
        return program.advance(context, skeleton.fill(numbers), state, epoch)

    return _each(one_run, numbers, states)


def _each(function: Callable[..., Any], *batched: Any) -> Any:
    """`vmap`, except that a lone run keeps its plain matrix products, which are quicker."""
    if len(jax.tree.leaves(batched)[0]) > 1:
        return jax.vmap(function)(*batched)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batched)))
