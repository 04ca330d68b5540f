"""A folder of Orbax checkpoints, which belongs to one experiment and one training at a time.

    checkpoint.json             the format version, the experiment and the batch width
    checkpoints/BATCH/EPOCHS/   a batch's whole state after that many epochs

A state is stored as named parts, each a flat dict of arrays, so reading one runs no stored code.
"""

import contextlib
import json
import shutil
import threading
from pathlib import Path
from typing import Any

import jax
import numpy as np

import wqljax
from wqljax.experiments.archives import Arrays, pack, unpack
from wqljax.experiments.identity import changes_beyond_seeds, in_brief
from wqljax.files import write_whole

# Version 2 may have batches added for more seeds, and parts in .npz files. Without either, 1 stays.
FORMAT_VERSION = 2
MANIFEST, LOCK = "checkpoint.json", "checkpoint.lock"
# What a sweep's checkpoint has instead.
SWEEP_MANIFEST, SWEEP_PIECES = "sweep.json", "pieces"

# Orbax numbers its operations with a counter that the whole process shares.
_ONE_AT_A_TIME = threading.Lock()


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"no checkpoint in {folder}: it has no {MANIFEST}")
    return read_versioned(folder / MANIFEST, FORMAT_VERSION)


def read_versioned(file: Path, latest: int) -> dict[str, Any]:
    unknown = ValueError(f"{file} is damaged, or was not written by wqljax")
    try:
        manifest = json.loads(file.read_bytes())
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise unknown from error
    if version not in range(1, latest + 1):
        raise ValueError(
            f"{file} has format version {version}, and this wqljax reads up to {latest}; "
            "upgrade wqljax"
        )
    if not isinstance(manifest.get("experiment"), dict):
        raise unknown
    return manifest


def from_other_settings(folder: Path, changes: list[str]) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds a checkpoint from other settings ({in_brief(changes)}). "
        "Give the same settings to resume it, or choose another folder"
    )


def stored_manifest(folder: Path, experiment: str, width: int | None) -> dict[str, Any] | None:
    """That of this experiment's checkpoint, of any seeds. Raises on another experiment's."""
    if (folder / SWEEP_MANIFEST).exists() and any(folder.glob(f"{SWEEP_PIECES}/*.npz")):
        raise FileExistsError(f"{folder} holds a sweep's checkpoint; choose another folder")
    if not (folder / MANIFEST).exists():
        return None
    manifest = read_manifest(folder)
    if not holds_progress(folder):
        # An attempt that failed before its first save has no claim on the folder.
        return None
    old = manifest["experiment"] | {"batch_width": manifest["batch_width"]}
    new = json.loads(experiment) | {"batch_width": width or manifest["batch_width"]}
    if changes := changes_beyond_seeds(old, new):
        raise from_other_settings(folder, changes)
    return manifest


def write_manifest(folder: Path, version: int, **content: Any) -> None:
    """`content` is JSON data. The caller holds the lock."""
    if (folder / "checkpoints").exists() and not (folder / MANIFEST).exists():
        raise FileExistsError(
            f"{folder} has a checkpoints folder but no {MANIFEST}; choose another folder"
        )
    versions = {"format_version": version, "wqljax_version": wqljax.__version__}
    write_whole(folder / MANIFEST, json.dumps(versions | content).encode())


def lock(folder: Path, work: str = "training") -> contextlib.AbstractContextManager[Any]:
    """Takes the folder at once, or raises."""
    import filelock

    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(f"another {work} is using {folder} right now") from None
    except OSError as error:
        raise OSError(f"cannot use {folder} as a folder for checkpoints: {error}") from None


def save(folder: Path, batch: int, epochs: int, parts: dict[str, Arrays]) -> None:
    """The batch's older checkpoint goes only once this one is whole."""
    home = _home(folder, batch)
    # Orbax takes every NumPy array for one that all processes share, and only process 0 writes it.
    (_save_with_orbax if jax.process_count() == 1 else _save_as_archives)(home, epochs, parts)
    for older in set(home.iterdir()) - {home / str(epochs)}:
        shutil.rmtree(older, ignore_errors=True)


def _save_with_orbax(home: Path, epochs: int, parts: dict[str, Arrays]) -> None:
    import orbax.checkpoint as ocp

    items: Any = {name: ocp.args.StandardSave(part) for name, part in parts.items()}
    with _ONE_AT_A_TIME, ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as writer:
        writer.save(home / str(epochs), args=ocp.args.Composite(**items), force=True)


def _save_as_archives(home: Path, epochs: int, parts: dict[str, Arrays]) -> None:
    draft = home / f"{epochs}.draft"
    draft.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        write_whole(draft / f"{name}.npz", pack(part))
    draft.rename(home / str(epochs))


def holds_progress(folder: Path) -> bool:
    return any(path.name.isdigit() for path in folder.glob("checkpoints/*/*"))


def saved_epochs(folder: Path, batch: int) -> int:
    """0 if there is no checkpoint. A folder is named by its number only once it is whole."""
    names = (path.name for path in _home(folder, batch).glob("*"))
    return max((int(name) for name in names if name.isdigit()), default=0)


def load(folder: Path, batch: int, epochs: int, part: str) -> Arrays:
    path = _home(folder, batch) / str(epochs) / part
    try:
        archive = path.with_suffix(".npz")
        return unpack(archive) if archive.exists() else _load_with_orbax(path)
    except Exception as error:
        # Orbax and TensorStore report a broken file in many types, the bare Exception among them.
        raise ValueError(f"the checkpoint {path} is damaged: {error!s:.200}") from error


def _load_with_orbax(path: Path) -> Arrays:
    import orbax.checkpoint as ocp

    # By default Orbax would wait for every other process to read it too.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    with _ONE_AT_A_TIME, ocp.Checkpointer(handler, multiprocessing_options=alone) as reader:
        return dict(reader.restore(path))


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


def layout_of(tree: Any) -> dict[str, str]:
    """The type and shape of each array, by the names that `flatten` gives."""
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves}


def _home(folder: Path, batch: int) -> Path:
    return folder.resolve() / "checkpoints" / str(batch)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "value"


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
