"""A sweep's checkpoint folder, which holds runs and knows nothing of how they were batched.

    sweep.json          the format version, and the experiment less its seeds
    pieces/DIGEST.npz   some runs after one number of epochs: curves, and states or final values

A piece never changes, and is named by its SHA-256, so damage shows. Processes write their own
pieces and read all that they can see, so they may share the folder or each have one.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from wqljax.checks import check_number
from wqljax.experiments import checkpoints
from wqljax.experiments.archives import Arrays, pack, unpack
from wqljax.experiments.identity import changes_beyond_seeds
from wqljax.experiments.team import teamwork
from wqljax.files import drafts_of, write_whole

FORMAT_VERSION = 1
CHECKPOINT_SECONDS = 60.0
MANIFEST, _PIECES = checkpoints.SWEEP_MANIFEST, checkpoints.SWEEP_PIECES
_DIGITS = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Piece:
    """What a file says of itself. Its runs are of one task."""

    file: Path
    task: int
    # For each run, its place among agents x grid points, and its seed.
    positions: np.ndarray
    seeds: np.ndarray
    epochs: int
    # The name, type and shape of each array of a run's state. None once the runs are finished.
    state: Any
    # The versions and the hardware.
    origin: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Store:
    """A folder that this experiment holds, with the sound pieces that it had on opening."""

    folder: Path
    seconds: float
    pieces: list[Piece]

    def write(self, positions: np.ndarray, seeds: np.ndarray, arrays: Arrays, **about: Any) -> Path:
        """`about` gives the other fields of a `Piece`."""
        header = {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)}
        content = pack(header | {"positions": positions, "seeds": seeds} | arrays)
        file = self.folder / _PIECES / f"{hashlib.sha256(content).hexdigest()[:_DIGITS]}.npz"
        try:
            write_whole(file, content)
        except OSError as error:
            raise OSError(
                f"could not save a checkpoint in {self.folder}: {error}. If the disk is full, make "
                "room. The same command resumes from the last save"
            ) from error
        return file


@contextlib.contextmanager
def open_store(folder: Path, experiment: str, seconds: float) -> Iterator[Store]:
    """Raises if `folder` is in use, or holds the work of anything but this experiment."""
    check_number("checkpoint_seconds", seconds, 0, math.inf, "[)")
    with teamwork() as team, contextlib.ExitStack() as stack:
        if team.leads:
            stack.enter_context(checkpoints.lock(folder, "sweep or training"))
        team.gather()
        _claim(folder, experiment)
        pieces, damaged = _scan(folder)
        litter = [*damaged, *drafts_of(folder / _PIECES / "*.npz")]
        # Nothing goes or comes while another process still looks.
        team.gather()
        for file in litter:
            file.unlink(missing_ok=True)
        if damaged:
            warnings.warn(
                f"{len(damaged):,} file(s) in {folder / _PIECES} were damaged, so their runs are "
                "made again. The results are not affected",
                stacklevel=5,
            )
        yield Store(folder, seconds, pieces)


def discard(folder: Path, experiment: str, seeds: np.ndarray) -> None:
    """Remove the runs of `seeds`, which are safe elsewhere, and then an empty checkpoint."""
    if not (folder / MANIFEST).exists():
        return
    # The folder may be another's by now, or read-only. Tidying is never worth an error.
    with contextlib.suppress(OSError, ValueError):
        with checkpoints.lock(folder):
            _check_owner(folder, experiment)
            pieces, damaged = _scan(folder)
            safe = [piece.file for piece in pieces if np.isin(piece.seeds, seeds).all()]
            for file in (*safe, *damaged, *drafts_of(folder / _PIECES / "*.npz")):
                file.unlink(missing_ok=True)
            if len(safe) < len(pieces):
                return
            for file in (folder / MANIFEST, *drafts_of(folder / MANIFEST)):
                file.unlink(missing_ok=True)
        (folder / checkpoints.LOCK).unlink(missing_ok=True)
        # This fails, as it should, if the user has put anything there.
        (folder / _PIECES).rmdir()


def _claim(folder: Path, experiment: str) -> None:
    if checkpoints.holds_progress(folder):
        raise FileExistsError(f"{folder} holds a training's checkpoints; choose another folder")
    _check_owner(folder, experiment)
    if not _files(folder):
        record = {name: x for name, x in json.loads(experiment).items() if name != "seeds"}
        (folder / _PIECES).mkdir(parents=True, exist_ok=True)
        content = json.dumps({"format_version": FORMAT_VERSION, "experiment": record})
        write_whole(folder / MANIFEST, content.encode())


def _check_owner(folder: Path, experiment: str) -> None:
    has_work = bool(_files(folder))
    if not (folder / MANIFEST).exists():
        if has_work:
            raise FileExistsError(
                f"{folder} has {_PIECES} but no {MANIFEST}; choose another folder"
            )
        return
    # Read in any case, since a file of that name may be the user's own.
    stored = checkpoints.read_versioned(folder / MANIFEST, FORMAT_VERSION)["experiment"]
    # An attempt that ended before its first save has no claim on the folder.
    if has_work and (changes := changes_beyond_seeds(stored, json.loads(experiment))):
        raise checkpoints.from_other_settings(folder, changes)


def _files(folder: Path) -> list[Path]:
    found = sorted(folder.glob(f"{_PIECES}/*.npz"))
    return [file for file in found if re.fullmatch(f"[0-9a-f]{{{_DIGITS}}}", file.stem)]


def _scan(folder: Path) -> tuple[list[Piece], list[Path]]:
    """The sound pieces, and the damaged files."""
    pieces, damaged = [], []
    for file in _files(folder):
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        if not digest.startswith(file.stem):
            damaged.append(file)
            continue
        runs: Any = unpack(file, ["about", "positions", "seeds"])
        about = json.loads(runs.pop("about").tobytes())
        pieces.append(Piece(file=file, **runs, **about))
    return pieces, damaged
