"""Read a task's arrays from a NumPy .npz file, without running anything that it holds."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from wqljax.checks import unknown_name

# Over all of a file's arrays, once unpacked. Each takes 8 bytes when read.
MOST_NUMBERS = 50_000_000

# The other keys that each argument of `from_arrays` goes by, in lower case.
_KEYS = {
    "transitions": ("p", "t", "transition", "transition_matrix", "transition_probabilities"),
    "rewards": ("r", "reward", "reward_matrix"),
    "layout": (),
    "initial": ("start", "mu", "initial_state", "initial_distribution"),
    "terminal": ("terminals", "is_terminal"),
    "available": ("mask", "action_mask"),
    "reward_std": (),
    "state_names": ("states",),
    "action_names": ("actions",),
    "discount": ("gamma",),
    "horizon": (),
    "name": (),
}
_MEANINGS = {key: meaning for meaning, others in _KEYS.items() for key in (meaning, *others)}
_SINGLE = ("layout", "discount", "horizon", "name")
# What zipfile and NumPy raise on bytes that are not what they should be.
_DAMAGE = (
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_npz(file: Path) -> dict[str, Any]:
    """The file's arrays, as arguments of `from_arrays`."""
    with file.open("rb") as stream:
        with _reporting_damage(file):
            archive = zipfile.ZipFile(stream)
        members = _members(archive, file)
        _check_headers(archive, list(members.values()), file)
        found = {}
        for meaning, member in members.items():
            with _reporting_damage(file), archive.open(member) as packed:
                found[meaning] = npy.read_array(packed, allow_pickle=False)
    return {meaning: _plain(meaning, array, file) for meaning, array in found.items()}


@contextlib.contextmanager
def _reporting_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(
            f"{file} is damaged or is not an .npz file, as np.savez writes them"
        ) from error


def _key(member: zipfile.ZipInfo) -> str:
    return member.filename.removesuffix(".npy")


def _members(archive: zipfile.ZipFile, file: Path) -> dict[str, zipfile.ZipInfo]:
    how = "save the task with np.savez(path, transitions=..., rewards=...)"
    keys = [_key(member) for member in archive.infolist()]
    if "arr_0" in keys:
        raise ValueError(f"the arrays in {file} have no names; {how}")
    if {"format", "shape", "data"} <= set(keys):
        raise ValueError(f"{file} holds one SciPy sparse matrix, not a whole task; {how}")

    members: dict[str, zipfile.ZipInfo] = {}
    for key, member in zip(keys, archive.infolist(), strict=True):
        meaning = _MEANINGS.get(key.lower())
        if meaning is None:
            raise ValueError(f"{file} has an {unknown_name('key', key, _KEYS)}")
        if meaning in members:
            raise ValueError(
                f"{file} gives the {meaning} twice, as {_key(members[meaning])!r} and {key!r}"
            )
        members[meaning] = member
    for needed, short in (("transitions", "P or T"), ("rewards", "R")):
        if needed not in members:
            has = ", ".join(keys) or "nothing"
            raise ValueError(f"{file} has no key {needed!r}, nor {short}; it has {has}")
    return members


def _check_headers(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], file: Path) -> None:
    """A small file may unpack to any size, so only the first bytes of each array are read."""
    numbers = 0
    for member in members:
        with _reporting_damage(file), archive.open(member) as packed:
            is_short = npy.read_magic(packed) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
            shape, _, dtype = read_header(packed)
        if dtype.hasobject:
            raise ValueError(
                f"{_key(member)!r} in {file} holds Python objects, and loading those could run "
                "code. Save plain arrays: dense numbers, names as strings, and np.inf for no "
                "horizon"
            )
        if dtype.kind not in "biufSU":
            raise ValueError(
                f"{_key(member)!r} in {file} must be real numbers or text, not {dtype}"
            )
        numbers += abs(math.prod(shape)) * max(1, math.ceil(dtype.itemsize / 8))
    if numbers > MOST_NUMBERS:
        raise ValueError(
            f"{file} holds {numbers:,} numbers; the limit is {MOST_NUMBERS:,}. For a larger task, "
            "give sparse matrices to FiniteMDP.from_arrays"
        )


def _plain(meaning: str, array: np.ndarray, file: Path) -> Any:
    if array.dtype.kind == "S":
        with _reporting_damage(file):
            array = np.strings.decode(array, "utf-8")
    if meaning in _SINGLE:
        if array.size != 1:
            raise ValueError(
                f"the {meaning} in {file} must be one value, got shape {list(array.shape)}"
            )
        return None if meaning == "horizon" and array.item() == math.inf else array.item()
    if meaning.endswith("_names"):
        if array.ndim != 1:
            raise ValueError(
                f"the {meaning} in {file} must be a list of names, got shape {list(array.shape)}; "
                "the sizes come from the transitions"
            )
        # Such as stock levels, which people keep as numbers.
        return array.astype(str).tolist()
    return array.item() if array.ndim == 0 else array
