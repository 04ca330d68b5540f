"""Reads and writes at indices that are known to be in range, for the inner loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.jit
def entry(table: Any, *index: Any) -> Array:
    """`table[index]`."""
    rest = table.shape[len(index) :]
    block = lax.dynamic_slice(table, _corner(table, index), (1,) * len(index) + rest)
    return lax.squeeze(block, range(len(index)))


@jax.jit
def with_entry(table: Array, value: Array, *index: Any) -> Array:
    """`table.at[index].set(value)`."""
    block = lax.expand_dims(value, range(len(index)))
    return lax.dynamic_update_slice(table, block, _corner(table, index))


def _corner(table: Any, index: tuple[Any, ...]) -> list[Array]:
    # Unsigned indices need no wrapping from the end, and half the clamping.
    return [jnp.asarray(at, jnp.uint32) for at in (*index, *[0] * (table.ndim - len(index)))]
