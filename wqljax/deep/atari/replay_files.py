"""The replay on disk. A save writes only the slots that are new, so it is quick and small.

    replay/RUN/NUMBER.npz    arrays of slots named ENV_FIRST, where FIRST counts that ring's slots

A file counts only once a checkpoint lists it.
"""

import os
import zipfile
from pathlib import Path

import numpy as np

from wqljax.deep.replay.host import SLOT, FrameReplay

# A row for each file, oldest first: its number, then how far each ring was written.
Listing = np.ndarray


def empty_listing(num_envs: int) -> Listing:
    return np.zeros((0, 1 + num_envs), np.int64)


def write_new_slots(home: Path, replay: FrameReplay, listing: Listing, number: int) -> Listing:
    """Returns the files that now make up the replay. It deletes none."""
    oldest = np.maximum(replay.written - replay.length, 0)
    firsts = np.maximum(oldest, listing[-1, 1:] if len(listing) else 0)
    pieces = {}
    for env, (first, end) in enumerate(zip(firsts, replay.written, strict=True)):
        # Cut at the ring's wrap, so that no piece is a copy.
        while first < end:
            place = first % replay.length
            piece = pieces[f"{env}_{first}"] = replay.slots[env, place : place + end - first]
            first += len(piece)
    home.mkdir(parents=True, exist_ok=True)
    with (home / f"{number}.npz").open("wb") as stream:
        np.savez(stream, allow_pickle=False, **pieces)
        stream.flush()
        os.fsync(stream.fileno())
    still_held = listing[(listing[:, 1:] > oldest).any(1)]
    return np.vstack([still_held, [number, *replay.written]])


def read_slots(home: Path, replay: FrameReplay, listing: Listing) -> None:
    for number in listing[:, 0]:
        file = home / f"{number}.npz"
        try:
            with np.load(file) as pieces:
                for name, piece in pieces.items():
                    env, first = map(int, name.split("_"))
                    place = first % replay.length
                    replay.slots[env, place : place + len(piece)] = piece.astype(SLOT, copy=False)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"the replay's file {file} is missing or damaged: {error}") from error
    replay.written[:] = listing[-1, 1:]


def remove_unlisted(home: Path, listing: Listing) -> None:
    listed = {f"{number}.npz" for number in listing[:, 0]}
    for file in home.glob("*.npz"):
        if file.stem.isdigit() and file.name not in listed:
            file.unlink()
