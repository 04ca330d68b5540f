"""Step-size schedules: pytrees that map a pair's visit count, from 1, to a step size.

Any `wq.frozen` class with such a `__call__` is a schedule. A bare function is not, because
results could neither record it nor tell it from another.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from wqljax.checks import check_number
from wqljax.pytrees import frozen

__all__ = ["Polynomial"]


@frozen
class Polynomial:
    """scale / (offset + visits)^power, at most 1.

    >>> round(float(Polynomial(scale=2.0, offset=1.0, power=1.0)(3)), 6)
    0.5
    """

    power: float = 0.2
    scale: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        check_number("power", self.power, 0, math.inf, "[)")
        check_number("scale", self.scale, 0, math.inf, "()")
        check_number("offset", self.offset, 0, math.inf, "[)")

    def __call__(self, visits: ArrayLike) -> Array:
        return jnp.minimum(self.scale * jnp.power(self.offset + visits, -self.power), 1)
