"""The prior for a user who does not know the task's values."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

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
    lowest, highest = spec.value_range
    low = lowest if q_min is None else q_min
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
