"""Reporting while an experiment runs: a progress bar, and TensorBoard logs."""

import contextlib
import hashlib
import importlib.util
import os
import struct
import sys
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_LONGEST_NAME = 200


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


class TensorBoardLogs:
    """Each run has a folder of its own, so that seeds are never merged.

    A `SummaryWriter` would keep files and a thread open for each run. This opens a run's file only
    while it appends to it, so any number of runs can log at once.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not importlib.util.find_spec("tensorboardX"):
            raise ModuleNotFoundError(
                "TensorBoard logs need tensorboardX: in a clone of wqljax, run "
                "pip install '.[tensorboard]'"
            )
        self._folder = Path(folder).expanduser()
        self._folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a run's files in the order of their names.
        self._file_name = f"events.out.tfevents.{time.time():.6f}.wqljax"

    def write(self, run: str, step: int, scalars: Mapping[str, Any]) -> None:
        from tensorboardX.record_writer import masked_crc32c

        proto: Any = importlib.import_module("tensorboardX.proto.event_pb2")
        file = self._folder / _folder_name(run) / self._file_name
        values = [{"tag": tag, "simple_value": x} for tag, x in scalars.items() if np.isfinite(x)]
        events: list[Any] = [{"step": step, "summary": {"value": values}}]
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            # A START makes TensorBoard forget what an earlier attempt logged from this step on.
            start = {"step": step, "session_log": {"status": proto.SessionLog.START}}
            events = [{"file_version": "brain.Event:2"}, start, *events]
        with file.open("ab") as stream:
            for fields in events:
                event = proto.Event(wall_time=time.time(), **fields).SerializeToString()
                # A record is the length and then the event, each followed by its checksum.
                for data in (struct.pack("<Q", len(event)), event):
                    stream.write(data + struct.pack("<I", masked_crc32c(data)))


def _folder_name(run: str) -> str:
    """A label is the user's text, so it must not be read as a path, or be too long for one."""
    name = urllib.parse.quote(run, safe="=,+ ")
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:90]}~{hashlib.sha256(run.encode()).hexdigest()[:8]}~{name[-90:]}"
