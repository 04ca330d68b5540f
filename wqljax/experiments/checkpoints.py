"""A folder of Orbax checkpoints, which belongs to one experiment and one process at a time.

    checkpoint.json             the format version, the experiment and the batch width
    checkpoints/BATCH/EPOCHS/   a batch's whole state after that many epochs

A state is stored as named parts, each a flat dict of arrays, so reading one runs no stored code.
"""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import wqljax
from wqljax.experiments.provenance import differences

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"

Arrays = dict[str, np.ndarray]

# Orbax numbers its operations with a counter that the whole process shares.
_ONE_AT_A_TIME = threading.Lock()


def read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    if not file.is_file():
        raise FileNotFoundError(f"no checkpoint in {folder}: it has no {MANIFEST}")
    try:
        manifest = json.loads(file.read_bytes())
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged, or was not written by wqljax") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{file} has format version {version}, and this wqljax reads up to "
            f"{FORMAT_VERSION}; upgrade wqljax"
        )
    return manifest


def stored_width(folder: Path, experiment: str, wanted: int | None) -> int | None:
    """The batch width of this experiment's checkpoint, if any. Raises on another experiment's."""
    if not (folder / MANIFEST).exists():
        return None
    manifest = read_manifest(folder)
    if not holds_progress(folder):
        # An attempt that failed before its first save has no claim on the folder.
        return None
    old = manifest["experiment"] | {"batch_width": manifest["batch_width"]}
    new = json.loads(experiment) | {"batch_width": wanted or manifest["batch_width"]}
    if changes := differences(old, new):
        more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
        raise FileExistsError(
            f"{folder} holds a checkpoint from other settings ({'; '.join(changes[:3])}{more}). "
            "Give the same settings to resume it, or choose another folder"
        )
    return manifest["batch_width"]


def lock(folder: Path) -> contextlib.AbstractContextManager[Any]:
    """Takes the folder at once, or raises."""
    import filelock

    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / "checkpoint.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(f"another training is using {folder} right now") from None
    except OSError as error:
        raise OSError(f"cannot use {folder} as a folder for checkpoints: {error}") from None


@contextlib.contextmanager
def claim(folder: Path, experiment: str, batch_width: int, index: Any) -> Iterator[None]:
    """Hold `folder` for this experiment. `index` is JSON data that says where each run is."""
    with lock(folder):
        if stored_width(folder, experiment, batch_width) is None:
            if (folder / "checkpoints").exists() and not (folder / MANIFEST).exists():
                raise FileExistsError(
                    f"{folder} has a checkpoints folder but no {MANIFEST}; choose another folder"
                )
            versions = {"format_version": FORMAT_VERSION, "wqljax_version": wqljax.__version__}
            content = {"experiment": json.loads(experiment), "batch_width": batch_width}
            draft = folder / f".{MANIFEST}"
            with draft.open("w", encoding="utf-8") as stream:
                json.dump(versions | content | {"index": index}, stream)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(folder / MANIFEST)
        yield


def save(folder: Path, batch: int, epochs: int, parts: dict[str, Arrays]) -> None:
    """The batch's older checkpoint goes only once this one is whole."""
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    items: Any = {name: ocp.args.StandardSave(part) for name, part in parts.items()}
    with _ONE_AT_A_TIME, ocp.CheckpointManager(_home(folder, batch), options=options) as manager:
        manager.save(epochs, args=ocp.args.Composite(**items), force=True)


def holds_progress(folder: Path) -> bool:
    return any(path.name.isdigit() for path in folder.glob("checkpoints/*/*"))


def saved_epochs(folder: Path, batch: int) -> int:
    """0 if there is no checkpoint. Orbax names a folder by its number only once it is whole."""
    names = (path.name for path in _home(folder, batch).glob("*"))
    return max((int(name) for name in names if name.isdigit()), default=0)


def load(folder: Path, batch: int, epochs: int, part: str) -> Arrays:
    import orbax.checkpoint as ocp

    path = _home(folder, batch) / str(epochs) / part
    try:
        with _ONE_AT_A_TIME, ocp.PyTreeCheckpointer() as reader:
            return dict(reader.restore(path))
    except Exception as error:
        # Orbax and TensorStore report a broken file in many types, the bare Exception among them.
        raise ValueError(f"the checkpoint {path} is damaged: {error!s:.200}") from error


def load_latest(folder: Path, batch: int, part: str) -> tuple[int, Arrays]:
    """The epochs and a part of the newest checkpoint, which a running training may replace."""
    while epochs := saved_epochs(folder, batch):
        try:
            return epochs, load(folder, batch, epochs, part)
        except ValueError:
            if saved_epochs(folder, batch) == epochs:
                raise
    raise FileNotFoundError(f"{folder} has no checkpoint of that run yet")


def flatten(tree: Any) -> Arrays:
    """A pytree's arrays by their paths. Orbax cannot hold the empty ones."""
    return {
        _name(path): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if leaf.size
    }


def unflatten(arrays: Arrays, like: Any) -> Any:
    """A pytree of the structure and shapes of `like`, from what `flatten` gave."""

    def fill(path: Any, leaf: Any) -> Any:
        stored = arrays.get(_name(path)) if leaf.size else np.zeros(leaf.shape, leaf.dtype)
        if stored is not None and _is_key(leaf):
            return jax.random.wrap_key_data(jax.numpy.asarray(stored), dtype=leaf.dtype)
        if stored is None or stored.shape != leaf.shape:
            raise ValueError(
                f"the checkpoint has no {_name(path)} of shape {list(leaf.shape)}: it was made "
                "with another network, optimiser or environment"
            )
        return stored

    return jax.tree.map_with_path(fill, like)


def _home(folder: Path, batch: int) -> Path:
    return folder.resolve() / "checkpoints" / str(batch)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "value"


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
