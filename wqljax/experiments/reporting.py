"""A progress bar for terminals."""

import contextlib
import hashlib
import sys
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

# Given a total, yields a function that hears how much more of it is done.
Bar = Callable[[int], contextlib.AbstractContextManager[Callable[[int], None]]]


@contextlib.contextmanager
def progress_bar(title: str, total: int, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. By default it shows only if stderr is a terminal."""
    if not (sys.stderr.isatty() if show is None else show):
        yield lambda done: None
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.advance(task, done)


# MERGED: TensorBoard logs, with a folder for each run so that seeds are never merged.

_LONGEST_NAME = 200


class TensorBoardLogs:
    def __init__(self, folder: Path) -> None:
        try:
            import tensorboardX
        except ImportError:
            raise ModuleNotFoundError(
                "TensorBoard logs need tensorboardX: in a clone of wqljax, run "
                "pip install '.[tensorboard]'"
            ) from None
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._open = folder, tensorboardX.SummaryWriter
        self._writers: dict[str, Any] = {}

    def write(self, run: str, step: int, values: Mapping[str, Any], is_last: bool) -> None:
        if run not in self._writers:
            # Purging hides what a killed run logged after its last checkpoint.
            self._writers[run] = self._open(str(self._folder / _folder_name(run)), purge_step=step)
        for tag, value in values.items():
            if np.isfinite(value):
                self._writers[run].add_scalar(tag, float(value), step)
        self._writers[run].flush()
        if is_last:
            self._writers.pop(run).close()

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()


def _folder_name(run: str) -> str:
    """A label is the user's text, and must neither steer the path nor overflow it."""
    name = urllib.parse.quote(run, safe="=,+ ")
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:90]}~{hashlib.sha256(run.encode()).hexdigest()[:8]}~{name[-90:]}"
