"""Schedules, which map a count to a hyperparameter such as a step size or ε.

The count is a number of steps, or the visits to a state-action pair starting from 1. Any
`wq.frozen` class with such a `__call__` is a schedule. A plain function is not, because it could
not be stored with the results or compared with another schedule.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from wqljax.checks import check_number
from wqljax.pytrees import frozen

__all__ = ["Linear", "Polynomial"]


@frozen
class Polynomial:
    """Polynomial decay: min(1, scale / (offset + visits)^power).

    >>> round(float(Polynomial(scale=2.0, offset=1.0, power=1.0)(3)), 6)
    0.5
    """

    power: float = 0.2
    scale: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        check_number("power", self.power, low=0)
        check_number("scale", self.scale, low=0, ends="()")
        check_number("offset", self.offset, low=0)

    def __call__(self, visits: ArrayLike) -> Array:
        return jnp.minimum(self.scale * jnp.power(self.offset + visits, -self.power), 1)


@frozen
class Linear:
    """Move linearly from `start` at step 0 to `end` at `steps`, and stay at `end` afterwards.

    >>> float(Linear(start=1.0, end=0.5, steps=100)(50))
    0.75
    """

    start: float = 1.0
    end: float = 0.05
    steps: float = 100_000.0

    def __post_init__(self) -> None:
        check_number("start", self.start)
        check_number("end", self.end)
        check_number("steps", self.steps, low=0, ends="()")

    def __call__(self, step: ArrayLike) -> Array:
        left = jnp.maximum(1 - jnp.divide(step, self.steps), 0)
        return self.end + left * (self.start - self.end)
