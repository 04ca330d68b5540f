"""TensorBoard logs, with a folder for each run so that seeds are never merged."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


class TensorBoardLogs:
    def __init__(self, folder: Path) -> None:
        try:
            import tensorboardX
        except ImportError:
            raise ModuleNotFoundError(
                "TensorBoard logs need: pip install 'wqljax[tensorboard]'"
            ) from None
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._open = folder, tensorboardX.SummaryWriter
        self._writers: dict[str, Any] = {}

    def write(self, run: str, step: int, values: Mapping[str, Any], is_last: bool) -> None:
        if run not in self._writers:
            # A label is the user's text, and must not steer the path.
            name = re.sub(r"[^\w=,.+ -]", lambda match: f"%{ord(match[0]):02X}", run)
            # Purging hides what a killed run logged after its last checkpoint.
            self._writers[run] = self._open(str(self._folder / name), purge_step=step)
        for tag, value in values.items():
            if np.isfinite(value):
                self._writers[run].add_scalar(tag, float(value), step)
        self._writers[run].flush()
        if is_last:
            self._writers.pop(run).close()

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
