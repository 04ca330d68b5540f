"""Schedules, which map a count to a hyperparameter such as a step size or ε.

The count is a number of steps, or the visits to a state-action pair starting from 1. Any
`wq.frozen` class with such a `__call__` is a schedule. A plain function is not, because it could
not be stored with the results or compared with another schedule.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from wqljax.checks import check_number
from wqljax.pytrees import frozen

__all__ = ["Linear", "Polynomial"]

Schedule = Callable[[ArrayLike], Array]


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


def check_schedule(name: str, schedule: Any, low: float) -> None:
    """Refuse a plain function, and a `Linear` that goes below `low`."""
    if not dataclasses.is_dataclass(schedule) or jax.tree_util.all_leaves([schedule]):
        raise TypeError(
            f"{name} must be a number or a schedule, such as wq.schedules.Linear(start=1e-3, "
            "end=0, steps=100_000). A plain function or an optax schedule cannot be stored or "
            "swept: call it from the __call__(self, step) of a @wq.frozen class"
        )
    for value in (schedule.start, schedule.end) if isinstance(schedule, Linear) else ():
        check_number(name, value, low)
