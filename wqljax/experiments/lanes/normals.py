"""`erf_inv`, which normal draws are made with, in arithmetic that a CPU vectorises."""

import math

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from wqljax.core.numerics import polynomial
from wqljax.core.powers import log2

# erf_inv(x) / x is a smooth function of √(shift - log₂(1 - x²)), whose logarithm is 24 at most.
_SHIFT = 3
_LOW, _HIGH = math.sqrt(_SHIFT), math.sqrt(_SHIFT + 24)


def _ratio(root: np.ndarray) -> np.ndarray:
    x = np.sqrt(1 - 2 ** (_SHIFT - root**2))
    return scipy.special.erfinv(x) / x


_FIT = np.polynomial.chebyshev.cheb2poly(
    np.polynomial.Chebyshev.interpolate(_ratio, 12, (_LOW, _HIGH)).coef
)


def erf_inv(x: Array) -> Array:
    """For float32, with a relative error under 1e-6."""
    root = jnp.sqrt(_SHIFT - log2((1 - x) * (1 + x)))
    inside = x * polynomial(_FIT, (2 * root - (_LOW + _HIGH)) * (1 / (_HIGH - _LOW)))
    return jnp.where(abs(x) < 1, inside, jnp.where(abs(x) == 1, x * jnp.inf, jnp.nan))
