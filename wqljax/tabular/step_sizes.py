"""Visit counts, and the step sizes that follow from them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from wqljax import checks
from wqljax.core.powers import count_power
from wqljax.indexing import entry, with_entry

StepSize = float | Callable[[Array], Array] | None


def count_visit(visits: Array, *index: Any, by: Any = 1) -> tuple[Array, Array]:
    """The counts with this visit added, and the new count as a float."""
    visits = with_entry(visits, entry(visits, *index) + by, *index)
    # Read back, not reused: a late read of the old counts would make XLA copy them all.
    return visits, entry(visits, *index).astype(float)


def step_size_at(count: Array, step_size: StepSize, power: Any) -> Any:
    """`step_size`, a constant or a schedule, or if it is None, count^-power."""
    if step_size is None:
        return count_power(count, -power)
    if callable(step_size):
        # Outside [0, 1] a step would unsort particles or make a std negative.
        return jnp.clip(step_size(count), 0, 1)
    return step_size


def theory_counts(count: Array, discount: Any) -> tuple[Any, Array]:
    """The a and b + n of MWQL's step size a / (b + n), which starts at 1."""
    a = (2 + discount) / (2 * (1 - discount))
    return a, a + (count - 1)


def check_step_size(step_size: StepSize, power: Any, power_is_given: bool) -> None:
    if power_is_given:
        checks.check_number("step_size_power", power, 0, math.inf, "[)")
    if step_size is None:
        return
    if power_is_given:
        raise ValueError("give either step_size or step_size_power, not both")
    if not callable(step_size):
        checks.check_number("step_size", step_size, 0, 1, "(]")
    elif jax.tree_util.all_leaves([step_size]):
        raise ValueError(
            "step_size is a bare function, which results cannot record; use "
            "wq.schedules.Polynomial, or a @wq.frozen class with a __call__(self, visits)"
        )
