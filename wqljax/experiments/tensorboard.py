"""TensorBoard logs, with a folder for each run so that seeds are never merged."""

import hashlib
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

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
