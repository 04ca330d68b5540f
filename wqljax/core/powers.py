"""Powers of visit counts, in plain arithmetic.

`pow` is a library call under XLA and takes float64 in a kernel, and `exp` of `log` is a longer
chain for each step to wait for.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
