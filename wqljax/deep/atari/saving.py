"""One Atari run's checkpoints: the replay's new slots, then the rest in one atomic step."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from wqljax.deep.atari import replay_files
from wqljax.deep.atari.run import Counts, Run, Sums
from wqljax.experiments import checkpoints


def most_unsaved_steps(capacity: int) -> int:
    """A save is also due after this many steps, which bounds the disk that the replay takes."""
    return max(capacity // 10, 50_000)


def has_finished(folder: Path, number: int, epochs: int) -> bool:
    saved = checkpoints.saved_epochs(folder, number)
    return bool(
        saved and checkpoints.load(folder, number, saved, "progress")["counts.epochs"] == epochs
    )


@contextlib.contextmanager
def resumable_failure(task: str, saved_steps: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        # TensorStore reports a full disk as a ValueError.
        raise OSError(
            f"could not {task}: {error!s:.200}. If the disk is full, make room. The same command "
            f"resumes from step {saved_steps:,}"
        ) from error


class Saver:
    def __init__(self, folder: Path, number: int, run: Run, seconds: float) -> None:
        self._folder, self._number, self._run, self._seconds = folder, number, run, seconds
        self._home = folder / "replay" / str(number)
        self._listing = replay_files.empty_listing(len(run.replay.slots))
        self._mark_saved()

    def restore(self) -> None:
        """Put the newest checkpoint, if there is one, into the run."""
        run = self._run
        if saved := checkpoints.saved_epochs(self._folder, self._number):
            agent, progress = (
                checkpoints.load(self._folder, self._number, saved, part)
                for part in ("agent", "progress")
            )
            stored = {name: x[0] for name, x in agent.items()}
            run.state = jax.device_put(checkpoints.unflatten(stored, run.state))
            run.counts, run.sums = _filled(Counts, progress), _filled(Sums, progress)
            run.reports = {name: progress[f"reports.{name}"].copy() for name in run.reports}
            if "replay_files" in progress:
                self._listing = progress["replay_files"]
                replay_files.read_slots(self._home, run.replay, self._listing)
        replay_files.remove_unlisted(self._home, self._listing)
        self._mark_saved()

    def is_due(self) -> bool:
        unsaved = self._run.counts.steps - self._saved.steps
        is_late = time.monotonic() - self._saved_at >= self._seconds
        return is_late or unsaved >= most_unsaved_steps(self._run.replay.slots.size)

    def save(self, with_replay: bool = True) -> None:
        """The last checkpoint, and every file that it lists, stay until this one is whole."""
        run, counts = self._run, self._run.counts
        # It grows with every change to the run.
        version = counts.steps + counts.updates + counts.epochs
        if version == self._saved.steps + self._saved.updates + self._saved.epochs:
            return
        agent = checkpoints.flatten(run.state) | {"step": np.asarray(counts.steps)}
        progress = _arrays(counts) | _arrays(run.sums)
        progress |= {f"reports.{name}": values for name, values in run.reports.items()}
        listing = self._listing[:0]
        with resumable_failure(f"save a checkpoint in {self._folder}", self._saved.steps):
            if with_replay:
                listing = replay_files.write_new_slots(
                    self._home, run.replay, self._listing, version
                )
                progress["replay_files"] = listing
            parts = {"agent": {name: x[None] for name, x in agent.items()}, "progress": progress}
            checkpoints.save(self._folder, self._number, version, parts)
        self._listing = listing
        replay_files.remove_unlisted(self._home, listing)
        self._mark_saved()

    def _mark_saved(self) -> None:
        self._saved, self._saved_at = dataclasses.replace(self._run.counts), time.monotonic()


def _arrays(record: Any) -> checkpoints.Arrays:
    prefix = type(record).__name__.lower()
    return {f"{prefix}.{name}": np.asarray(x) for name, x in dataclasses.asdict(record).items()}


def _filled(kind: Any, arrays: checkpoints.Arrays) -> Any:
    return kind(*(arrays[name].item() for name in _arrays(kind())))
