"""The folders that a training writes to while it lasts, on gymnax and on Atari."""

import contextlib
import dataclasses
import json
import os
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.index import Batches, with_all_runs
from wqljax.deep.spec import Spec
from wqljax.experiments import checkpoints
from wqljax.experiments.grid import make_seeds, recorded_seeds
from wqljax.experiments.identity import describe_for_resuming
from wqljax.experiments.layout import Layout
from wqljax.experiments.reporting import TensorBoardLogs
from wqljax.experiments.team import Team, teamwork

Folder = str | os.PathLike[str]

# A network file system may be slow to show a new file to another machine.
_SIGHTING_SECONDS = 10.0


@contextlib.contextmanager
def open_logs(folder: Folder | None) -> Iterator[TensorBoardLogs | None]:
    if folder is None:
        yield None
        return
    with contextlib.closing(TensorBoardLogs(Path(folder).expanduser())) as logs:
        yield logs


@contextlib.contextmanager
def claim_checkpoints(
    folder: Path | None,
    plan: Layout,
    batch_width: int,
    variants: list[DeepAgent],
    specs: Iterable[Spec],
) -> Iterator[Batches]:
    """Hold `folder`, if there is one. Yields its batches, which may have other seeds too."""
    if folder is None:
        yield with_all_runs([], plan, batch_width)
        return
    with teamwork() as team, contextlib.ExitStack() as stack:
        batches = None
        if team.leads:
            stack.enter_context(checkpoints.lock(folder))
        if team.size > 1:
            _check_shared(folder, team)
        if team.leads:
            batches = _update_manifest(folder, plan, batch_width, variants, specs, team)
        yield team.gather(batches)[0]


def _update_manifest(
    folder: Path,
    plan: Layout,
    batch_width: int,
    variants: list[DeepAgent],
    specs: Iterable[Spec],
    team: Team,
) -> Batches:
    """With the index by which `load_policy` finds a run."""
    experiment = json.loads(plan.experiment())
    stored = checkpoints.stored_manifest(folder, plan.experiment(), batch_width)
    earlier = stored["index"]["batches"] if stored else []
    batches = with_all_runs(earlier, plan, batch_width)
    is_unchanged = stored and len(batches) == len(earlier)
    if is_unchanged and team.size == 1:
        return batches
    if stored:
        old = make_seeds(stored["experiment"]["seeds"])
        experiment["seeds"] = recorded_seeds(np.append(old, plan.seeds[~np.isin(plan.seeds, old)]))
    index = {
        "agents": describe_for_resuming(variants),
        "specs": [dataclasses.asdict(spec) for spec in specs],
        "batches": batches,
    }
    version = checkpoints.FORMAT_VERSION if stored or team.size > 1 else 1
    checkpoints.write_manifest(
        folder, version, experiment=experiment, batch_width=batch_width, index=index
    )
    return batches


def _check_shared(folder: Path, team: Team) -> None:
    """`load_policy` needs every batch in one place, and any process may resume any batch."""
    mark = folder / team.gather(f".seen-{secrets.token_hex(8)}")[0]
    with contextlib.ExitStack() as stack:
        if team.leads:
            mark.touch()
            stack.callback(mark.unlink)
        team.gather()
        deadline = time.monotonic() + _SIGHTING_SECONDS
        while not mark.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        seen = team.gather(mark.exists())
    if not all(seen):
        raise OSError(
            f"process {seen.index(False)} does not see the {folder} of process 0. A training on "
            "several machines needs its folder on a file system that they share"
        )
