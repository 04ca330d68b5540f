"""Cut the overhead of a compiled function that Python calls at every step.

A call costs some microseconds for each array, and more for each node that is flattened in Python.
With a small network, that is several times the cost of the arithmetic. So a pytree is passed as a
few arrays.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wqljax.engines.processors import on_cpu

# Copying an array of this many numbers takes about as long as passing it.
_LARGEST_JOINED = 2**13


# Equal layouts are one object, so that a call compares them by identity.
@functools.cache
@dataclasses.dataclass(frozen=True, eq=False)
class _Layout:
    tree: Any
    # For each leaf, its dtype's name and its shape, or None if it is kept apart.
    leaves: tuple[tuple[str, tuple[int, ...]] | None, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    # The small leaves of each dtype, end to end.
    joined: dict[str, Any]
    apart: list[Any]
    layout: Any = dataclasses.field(metadata={"static": True})


def pack(tree: Any, like: Packed | None = None) -> Packed:
    """Of JAX arrays. Outside a compiled function it uses NumPy, and so compiles nothing.

    With `like`, the same leaves are joined as there, even if their weak types have changed.
    """
    leaves, structure = jax.tree.flatten(tree)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in leaves)
    joins = map(_can_join, leaves) if like is None else map(bool, like.layout.leaves)
    kinds = tuple(
        (x.dtype.name, x.shape) if is_joined else None
        for x, is_joined in zip(leaves, joins, strict=True)
    )
    groups: dict[str, list[Any]] = {}
    for leaf, kind in zip(leaves, kinds, strict=True):
        if kind is not None:
            groups.setdefault(kind[0], []).append((leaf if is_traced else np.asarray(leaf)).ravel())
    joined = {
        name: jnp.concatenate(parts) if is_traced else jax.device_put(np.concatenate(parts))
        for name, parts in groups.items()
    }
    apart = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind is None]
    return Packed(joined, apart, _Layout(structure, kinds))


def unpack(packed: Any) -> Any:
    """Outside a compiled function it gives NumPy arrays. Any other pytree is returned as it is."""
    if not isinstance(packed, Packed):
        return packed
    is_traced = any(isinstance(x, jax.core.Tracer) for x in packed.joined.values())
    joined = packed.joined if is_traced else jax.tree.map(np.array, packed.joined)
    leaves, apart, starts = [], iter(packed.apart), dict.fromkeys(joined, 0)
    for kind in packed.layout.leaves:
        if kind is None:
            leaves.append(next(apart))
            continue
        (name, shape), start = kind, starts[kind[0]]
        starts[name] += math.prod(shape)
        leaves.append(joined[name][start : starts[name]].reshape(shape))
    return packed.layout.tree.unflatten(leaves)


def on_calling_thread(numbers: Array) -> Array:
    """Returns `numbers`, and makes a CPU run the compiled function on the thread that calls it.

    Handing a call to XLA's thread and waiting for it takes longer than a small network does, and
    far longer on a busy machine. JAX runs a function that has a callback without that hand-over.
    This callback is never reached.
    """
    if not on_cpu():
        return numbers
    return lax.cond(True, lambda x: x, lambda x: jax.pure_callback(abs, x, x), numbers)


def _can_join(leaf: Any) -> bool:
    """Joining would lose a weak type, which decides how a number is promoted."""
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return leaf.size <= _LARGEST_JOINED and not jax.typeof(leaf).weak_type and not is_key
