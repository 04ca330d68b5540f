"""The folders that a training writes to while it lasts, on gymnax and on Atari."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from wqljax.deep.agent import DeepAgent
from wqljax.deep.spec import Spec
from wqljax.experiments import checkpoints
from wqljax.experiments.provenance import describe_for_resuming
from wqljax.experiments.tensorboard import TensorBoardLogs

Folder = str | os.PathLike[str]


@contextlib.contextmanager
def open_logs(folder: Folder | None) -> Iterator[TensorBoardLogs | None]:
    if folder is None:
        yield None
        return
    with contextlib.closing(TensorBoardLogs(Path(folder).expanduser())) as logs:
        yield logs


def claim_checkpoints(
    folder: Path,
    experiment: str,
    batch_width: int,
    variants: list[DeepAgent],
    specs: Iterable[Spec],
    batches: list[list[dict[str, Any]]],
) -> contextlib.AbstractContextManager[None]:
    """Hold `folder`, with the index by which `load_policy` finds a run."""
    index = {
        "agents": describe_for_resuming(variants),
        "specs": [dataclasses.asdict(spec) for spec in specs],
        "batches": batches,
    }
    return checkpoints.claim(folder, experiment, batch_width, index)
