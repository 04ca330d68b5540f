"""Named arrays as the bytes of an .npz file, for a disk or a network. Nothing is pickled."""

import io
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

Arrays = dict[str, np.ndarray]


def pack(arrays: Arrays) -> bytes:
    # An .npy file forgets the types that JAX adds, such as bfloat16, so the name carries them.
    named: Any = {
        f"{name}:{x.dtype.name}" if _is_added(x) else name: x for name, x in arrays.items()
    }
    stream = io.BytesIO()
    np.savez(stream, **named)
    return stream.getvalue()


def unpack(source: Any, only: Iterable[str] | None = None) -> Arrays:
    """From bytes or a path."""
    arrays = {}
    with np.load(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
        for name in only or archive.files:
            values = archive[name]
            if _is_added(values):
                name, _, kind = name.rpartition(":")
                values = values.view(jnp.dtype(kind))
            arrays[name] = values
    return arrays


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": values for name, values in arrays.items()}


def part(prefix: str, arrays: Arrays) -> Arrays:
    """Undo `prefixed`, and leave out the other arrays."""
    start = f"{prefix}."
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def _is_added(values: np.ndarray) -> bool:
    return values.dtype.kind == "V"
