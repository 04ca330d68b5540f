"""Pytrees as named arrays, and named arrays as .npz archives. Nothing is pickled."""

import contextlib
import errno
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

Arrays = dict[str, np.ndarray]

_SMALLEST_COMPRESSED_BYTES = 2**16


class DamagedFileError(ValueError):
    """A stored file cannot be read, or fails its checksum."""


def write_archive(arrays: Arrays, stream: BinaryIO) -> None:
    with zipfile.ZipFile(stream, "w", compresslevel=1) as archive:
        for name, values in arrays.items():
            # An .npy file forgets the dtypes that JAX adds, such as bfloat16, so the name has them.
            suffix = f":{values.dtype.name}" if _has_jax_dtype(values) else ""
            # A replay buffer is mostly zeros until it fills. Other arrays hardly compress.
            is_sparse = values.nbytes >= _SMALLEST_COMPRESSED_BYTES and _is_mostly_zero(values)
            archive.compression = zipfile.ZIP_DEFLATED if is_sparse else zipfile.ZIP_STORED
            with archive.open(f"{name}{suffix}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)


def read_archive(source: Path | BinaryIO, *starts: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each array with its name, or only those whose names begin with one of `starts`."""
    with reporting_damage(source), zipfile.ZipFile(source) as archive:
        # After damage to the directory, zipfile may skip members. The end record counts them.
        stream: Any = archive.fp
        stream.seek(-12, io.SEEK_END)
        if int.from_bytes(stream.read(2), "little") != min(len(archive.infolist()), 0xFFFF):
            raise zipfile.BadZipFile("members are missing")
        for entry in archive.infolist():
            with archive.open(entry) as member:
                if starts and not entry.filename.startswith(starts):
                    continue
                values = np.lib.format.read_array(member, allow_pickle=False)
                # zipfile compares the checksum only at a member's end.
                member.read()
            name = entry.filename.removesuffix(".npy")
            if _has_jax_dtype(values):
                name, _, dtype = name.rpartition(":")
                values = values.view(jnp.dtype(dtype))
            yield name, values


@contextlib.contextmanager
def reporting_damage(file: object) -> Iterator[None]:
    try:
        yield
    except (DamagedFileError, MemoryError):
        raise
    except Exception as error:
        # A failing disk or network says nothing about the file. A bad offset in it gives EINVAL.
        if getattr(error, "errno", None) not in (None, errno.EINVAL, errno.ENOENT):
            raise
        # zipfile, zlib, NumPy and Orbax raise many types for a broken file, even bare Exception.
        raise DamagedFileError(f"the checkpoint file {file} is damaged or missing") from error


def to_bytes(arrays: Arrays) -> bytes:
    write_archive(arrays, stream := io.BytesIO())
    return stream.getvalue()


def from_bytes(content: bytes) -> Arrays:
    return dict(read_archive(io.BytesIO(content)))


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": values for name, values in arrays.items()}


def part(prefix: str, arrays: Arrays) -> Arrays:
    """Undo `prefixed`, and leave out the arrays that lack the prefix."""
    start = f"{prefix}."
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def flatten(tree: Any) -> Arrays:
    """A pytree's arrays by their paths, without the empty ones."""
    return {
        _name(path): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if leaf.size
    }


def unflatten(arrays: Arrays, like: Any, leading: tuple[int, ...] = ()) -> Any:
    """Undo `flatten`. Each array has the shape of its leaf in `like`, after the `leading` axes."""

    def fill(path: Any, leaf: Any) -> Any:
        shape = (*leading, *leaf.shape)
        stored = arrays.get(_name(path)) if leaf.size else np.zeros(shape, leaf.dtype)
        if stored is not None and _is_key(leaf):
            return jax.random.wrap_key_data(jnp.asarray(stored), dtype=leaf.dtype)
        if stored is None or stored.shape != shape:
            raise ValueError(
                f"the checkpoint has no {_name(path)} of shape {list(leaf.shape)}: it was made "
                "with another network, optimiser or environment"
            )
        return stored

    return jax.tree.map_with_path(fill, like)


def layout_of(tree: Any) -> dict[str, str]:
    """The dtype and shape of each array, by the names that `flatten` gives."""
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "value"


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _has_jax_dtype(values: np.ndarray) -> bool:
    return values.dtype.kind == "V" and values.dtype.names is None


def _is_mostly_zero(values: np.ndarray) -> bool:
    return values.dtype.kind != "V" and bool(np.count_nonzero(values) < values.size / 2)
