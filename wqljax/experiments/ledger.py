"""Which piece of a checkpoint holds the most of each run that a sweep asks for."""

import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from wqljax.experiments import checkpoints
from wqljax.experiments.archives import Arrays, unpack
from wqljax.experiments.identity import (
    engine_attribute,
    engines_in,
    origin,
    warn_of_other_origins,
)
from wqljax.experiments.jobs import Job
from wqljax.experiments.pieces import Piece, Store


class Ledger:
    """The records of one job's runs."""

    def __init__(self, store: Store, task: int, job: Job) -> None:
        self._store, self._task, self._job, self.seconds = store, task, job, store.seconds
        # For each run: its epochs, the number of its piece, and its row there.
        self.done, self._piece, self._row = np.zeros((3, job.runs), np.int32)
        self._seed_order = np.argsort(job.seeds)
        self._under_way: Path | None = None

    def enter(self, number: int) -> int:
        """Take in those runs of a piece that belong to this job. Returns how many there are."""
        piece, job = self._store.pieces[number], self._job
        setting = _places(job.group.positions, piece.positions)
        seed = _places(job.seeds, piece.seeds, self._seed_order)
        rows = np.flatnonzero((setting >= 0) & (seed >= 0))
        runs = setting[rows] * len(job.seeds) + seed[rows]
        if self.can_use(piece):
            ahead = self.done[runs] < piece.epochs
            self.done[runs[ahead]], self._piece[runs[ahead]] = piece.epochs, number
            self._row[runs[ahead]] = rows[ahead]
        return len(rows)

    def can_use(self, piece: Piece) -> bool:
        return piece.state is None or piece.state == checkpoints.layout_of(self._job.state_shapes)

    def pieces_in_use(self) -> list[int]:
        return np.unique(self._piece[self.done > 0]).tolist()

    def load(self, runs: np.ndarray) -> Iterator[tuple[np.ndarray, Arrays]]:
        runs = runs[np.argsort(self._piece[runs], kind="stable")]
        for found in np.split(runs, np.flatnonzero(np.diff(self._piece[runs])) + 1):
            arrays = unpack(self._store.pieces[self._piece[found[0]]].file)
            del arrays["about"]
            yield found, {name: x[self._row[found]] for name, x in arrays.items()}

    def save(self, runs: np.ndarray, epochs: int, arrays: Arrays) -> None:
        """A batch's last save goes once its next is whole."""
        job, is_finished = self._job, epochs == self._job.epochs
        setting, seed = np.divmod(runs, len(job.seeds))
        state = None if is_finished else checkpoints.layout_of(job.state_shapes)
        made_by = origin() | engine_attribute(job.engines_so_far)
        about: Any = {"task": self._task, "epochs": epochs, "state": state, "origin": made_by}
        file = self._store.write(job.group.positions[setting], job.seeds[seed], arrays, **about)
        if self._under_way is not None:
            self._under_way.unlink(missing_ok=True)
        self._under_way = None if is_finished else file


@dataclasses.dataclass(frozen=True)
class Stocktaking:
    ledgers: list[Ledger]
    # Files that other pieces have overtaken, and those that the end of this sweep will have.
    spare_now: list[Path]
    spare_at_end: list[Path]


def take_stock(store: Store, jobs: list[tuple[int, Job]]) -> Stocktaking:
    """`jobs` come with their tasks' numbers. A piece with runs of other seeds is never spare."""
    ledgers = [Ledger(store, task, job) for task, job in jobs]
    home = {
        (task, position): ledger
        for (task, job), ledger in zip(jobs, ledgers, strict=True)
        for position in job.group.positions.tolist()
    }
    covered, unusable = [], set()
    for number, piece in enumerate(store.pieces):
        homes = {home[piece.task, position] for position in np.unique(piece.positions).tolist()}
        wanted = sum(ledger.enter(number) for ledger in homes)
        if wanted == len(piece.seeds):
            covered.append(number)
        if wanted and not all(ledger.can_use(piece) for ledger in homes):
            unusable.add(number)

    in_use = {number for ledger in ledgers for number in ledger.pieces_in_use()}
    origins = []
    for (_, job), ledger in zip(jobs, ledgers, strict=True):
        for stored in (store.pieces[number].origin for number in ledger.pieces_in_use()):
            job.engines_so_far.update(engines_in(stored))
            origins.append((stored, origin() | engine_attribute(job.engines_in_use)))
    warn_of_other_origins(store.folder, origins)
    if unusable:
        warnings.warn(
            f"{store.folder} has unfinished runs whose state was laid out differently, as by "
            "another release. They start again; finished runs are kept",
            stacklevel=6,
        )
    kept = in_use | unusable
    return Stocktaking(
        ledgers,
        [store.pieces[number].file for number in covered if number not in kept],
        [store.pieces[number].file for number in covered if store.pieces[number].state is not None],
    )


def _places(known: np.ndarray, wanted: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """Where each of `wanted` is in `known`, or -1. `order` sorts `known`, unless it is sorted."""
    places = np.minimum(known.searchsorted(wanted, sorter=order), len(known) - 1)
    places = places if order is None else order[places]
    return np.where(known[places] == wanted, places, -1)
