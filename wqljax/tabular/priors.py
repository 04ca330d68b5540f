"""Where an agent starts, for a user who does not know the task's values."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from wqljax import checks
from wqljax.core.posterior import Posterior
from wqljax.mdps.spec import TaskSpec


def derived_prior(
    on_range: Callable[[Any, Any], Posterior],
    spec: TaskSpec,
    delta: Any,
    q_min: Any = None,
    q_max: Any = None,
) -> Posterior:
    """`on_range(q_min, q_max)`, with each missing end derived from the spec.

    A prior's upper bound lies below the top of its range (at 87% for a Gaussian with delta 0.1),
    and an agent that starts pessimistic may never explore. So a derived top is raised until the
    upper bound covers the highest value that the rewards allow.
    """
    low, highest = ends_or_value_range(q_min, q_max, spec)
    if q_max is not None:
        return on_range(low, q_max)

    span = jnp.asarray(highest - low, float)
    # The margin keeps rounding from leaving the bound just short.
    span += 2e-6 * jnp.maximum(span, abs(highest))
    fraction = on_range(0.0, 1.0).upper_bound(delta)
    width = span / jnp.clip(fraction, 0.5, 1)
    # A bound in the lower half of the range (delta above 0.5) calls for a shift as well.
    low += jnp.maximum(0.5 - fraction, 0) * width
    return on_range(low, low + width)


def reward_top_and_span(spec: TaskSpec, r_max: Any = None) -> tuple[Any, Any]:
    """The two parts that r_max plays in a theory of rewards in [0, r_max]: bound, and scale.

    Both take in 0, which is what a step pays once an episode has terminated.
    """
    lowest, highest = spec.reward_range
    top = max(highest, 0) if r_max is None else r_max
    return top, top - min(lowest, 0)


def check_r_max(r_max: Any) -> None:
    if r_max is not None:
        checks.check_number("r_max", r_max, 0, 1e30)


def check_ends(q_min: Any, q_max: Any, spec: TaskSpec | None = None) -> None:
    """The ends of a prior's range. With `spec`, also against an end that is derived from it."""
    for name, end in (("q_min", q_min), ("q_max", q_max)):
        if end is not None:
            checks.check_number(name, end, -1e36, 1e36)
    if q_min is not None and q_max is not None:
        checks.check_value_range(q_min, q_max)
    elif spec is not None:
        try:
            checks.check_value_range(*ends_or_value_range(q_min, q_max, spec))
        except ValueError as error:
            derived = "q_min" if q_min is None else "q_max"
            raise ValueError(f"{error}, with {derived} derived from the task") from None


def ends_or_value_range(q_min: Any, q_max: Any, spec: TaskSpec) -> tuple[Any, Any]:
    lowest, highest = spec.value_range
    return lowest if q_min is None else q_min, highest if q_max is None else q_max
