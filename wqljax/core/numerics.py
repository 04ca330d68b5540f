"""Arithmetic that gives the same bits at any batch width, and no NaN in its gradient."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Arrays = TypeVar("Arrays")


def as_floats(*values: Any) -> list[Array]:
    """The values as arrays of one floating type."""
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.result_type(float, *arrays)
    return [array.astype(dtype) for array in arrays]


@jax.jit
def computed_once(x: Array) -> Array:
    """`x`, with the same bits for every reader. Use it before comparing `x` with itself.

    XLA repeats cheap arithmetic inside each reader, fusing a multiply and an add in some and not
    in others, so that no entry may equal the maximum. It never repeats a reduction with two
    results. `lax.optimization_barrier` would be plainer, but jax 0.10 drops it on a CPU.
    """
    return _later_of_two_copies(x)


@jax.custom_jvp
def _later_of_two_copies(x: Array) -> Array:
    def keep_later(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.select(a[1] > b[1], a[0], b[0]), lax.max(a[1], b[1])

    copies = jnp.broadcast_to(x, (2, *x.shape))
    places = lax.broadcasted_iota(jnp.int32, copies.shape, 0)
    return lax.reduce((copies, places), (jnp.zeros((), x.dtype), jnp.int32(-1)), keep_later, [0])[0]


_later_of_two_copies.defjvps(lambda tangent, _result, _x: tangent)


def larger(x: Array, y: Array) -> Array:
    # One instruction on a CPU, where lax.max takes four.
    return lax.select(x > y, x, y)


def smaller(x: Array, y: Array) -> Array:
    return lax.select(x < y, x, y)


def ordered_reduce(combine: Callable[[Arrays, Arrays], Arrays], x: Arrays, axis: int = 0) -> Arrays:
    """Reduce an array, or a tuple of them, by halves, in an order that the length alone decides.

    XLA reorders its own reductions with the batch width, and one flipped bit can fork a run.
    """
    length = jax.tree.leaves(x)[0].shape[axis]
    half = length // 2

    def part(start: int) -> Arrays:
        return jax.tree.map(lambda a: lax.slice_in_dim(a, start, start + half, 1, axis % a.ndim), x)

    def last() -> Arrays:
        return jax.tree.map(lambda a: lax.index_in_dim(a, length - 1, axis % a.ndim, False), x)

    if length == 1:
        return last()
    total = ordered_reduce(combine, combine(part(0), part(half)), axis)
    return combine(total, last()) if length % 2 else total


def ordered_sum(x: Array, axis: int = 0) -> Array:
    return ordered_reduce(lax.add, x, axis)


def ordered_cumsum(x: Array) -> Array:
    """Running sums along the last axis."""
    return lax.associative_scan(lax.add, x, axis=x.ndim - 1)


def weighted_square_sum(weights: Array, x: Array) -> Array:
    """Σ weights·x² along the last axis. A weight of 0 cancels an x whose square would overflow."""
    return ordered_sum(weights * x * x, -1)


def safe_sqrt(x: Array) -> Array:
    """The square root, with gradient 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def polynomial(coefficients: np.ndarray, x: Array) -> Array:
    """With the constant term first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1].tolist())


def unit_legendre(count: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return ((nodes + 1) / 2).astype(dtype), (weights / 2).astype(dtype)


def index_leading_axes(x: Array, index: Any) -> Array:
    """`x[index]`, with the last axis out of the index's reach."""
    return jax.vmap(lambda column: column[index], in_axes=-1, out_axes=-1)(x)


# MERGED: Powers of visit counts, in plain arithmetic.
#
# `pow` is a library call under XLA and takes float64 in a kernel, and `exp` of `log` is a longer
# chain for each step to wait for.

_MANTISSA_BITS = 23
_ROOT_HALF_BITS = np.float32(math.sqrt(0.5)).view(np.int32)
# Adding it leaves the nearest whole number in a float's last bits.
_ROUNDER = np.float32(1.5 * 2**_MANTISSA_BITS)
_LN_2 = math.log(2)


@jax.jit
def count_power(count: Array, exponent: Any) -> Array:
    """count^exponent for a count of at least 1, within 2e-6 for exponents of up to ±1."""
    if count.dtype != jnp.float32:
        return count**exponent
    # So that the product is finite.
    return _exp2(jnp.clip(exponent, -1e30, 1e30) * _log2(count))


def _log2(x: Array) -> Array:
    """With x = 2^octave·m and m near 1, ln m is the series of 2·artanh((m - 1) / (m + 1))."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    octave = (bits - _ROOT_HALF_BITS) >> _MANTISSA_BITS
    m = lax.bitcast_convert_type(bits - (octave << _MANTISSA_BITS), jnp.float32)
    s = (m - 1) / (m + 1)
    first, third, fifth, seventh = (2 / _LN_2 / k for k in (1, 3, 5, 7))
    square = s * s
    return octave + s * ((first + third * square) + (square * square) * (fifth + seventh * square))


def _exp2(x: Array) -> Array:
    """The whole part goes into the float's exponent, and the rest into a Padé approximant."""
    whole = lax.bitcast_convert_type(jnp.clip(x, -127, 128) + _ROUNDER, jnp.int32) - _ROUNDER.view(
        np.int32
    )
    scale = lax.bitcast_convert_type((whole + 127) << _MANTISSA_BITS, jnp.float32)
    f = x - lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    even, odd = 1 + _LN_2**2 / 10 * (f * f), f * (_LN_2 / 2 + _LN_2**3 / 120 * (f * f))
    # XLA repeats cheap arithmetic in each reader, but not what ends in a division.
    return scale * (even + odd) / (even - odd)
