"""Schedules: pytrees that map a count, such as a pair's visits from 1, to a step size or an ε.

Any `wq.frozen` class with such a `__call__` is a schedule. A bare function is not, because
results could neither record it nor tell it from another.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from wqljax.checks import check_number
from wqljax.pytrees import frozen

__all__ = ["Linear", "Polynomial"]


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


@frozen
class Linear:
    """From `start` at 0 to `end` at `steps`, and `end` from then on.

    >>> float(Linear(start=1.0, end=0.5, steps=100)(50))
    0.75
    """

    start: float = 1.0
    end: float = 0.05
    steps: float = 100_000.0

    def __post_init__(self) -> None:
        check_number("start", self.start)
        check_number("end", self.end)
        check_number("steps", self.steps, 0, math.inf, "()")

    def __call__(self, step: ArrayLike) -> Array:
        left = jnp.maximum(1 - jnp.divide(step, self.steps), 0)
        return self.end + left * (self.start - self.end)
