"""A state's Q-posteriors, as barycenters of all that its actions have led to, and might.

WTD gives a barycenter of many targets exactly, if each step size is that target's share of the
weight so far. Throughout, an upper bound is mean + z·std.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.barycenters import wtd_target, wtd_update
from wqljax.core.gaussian import Gaussian
from wqljax.core.numerics import larger, smaller
from wqljax.indexing import entry
from wqljax.tabular.planning.doubts import Bounds, Doubts, Imagined
from wqljax.tabular.planning.memory import Memory

StateValues = Callable[[Array], Gaussian]
# A barycenter, the variance of its targets' upper bounds, and their weight.
_Mixed = tuple[Gaussian, Array, Array]


def back_up(
    memory: Memory, state: Array, v_at: StateValues, doubt: Doubts, bounds: Bounds, z: Array
) -> tuple[Gaussian, Array]:
    """[A] posteriors, and the variances of their targets. Those of untried actions mean nothing."""
    observed, variance, visits = _replay(memory, state, v_at, bounds.discount, z)
    mean = jnp.minimum(observed.mean, bounds.highest_value)
    weight = jnp.maximum(visits, 1).astype(float)
    variance += entry(memory.scatter, state) / weight
    # One reward shows no noise, so the noise of all pairs counts as one observation.
    believed_variance = variance + doubt.reward_variance / weight
    standard_error = jnp.sqrt(doubt.variance_factor * believed_variance / weight)

    q, within_reach = observed, mean + z * observed.std + doubt.shortcut_gain
    shortcut = Imagined(
        jnp.minimum(doubt.shortcut.value, within_reach),
        doubt.shortcut.weight + doubt.second_chance / weight,
    )
    for imagined in (shortcut, doubt.discovery):
        # It is no evidence, so it keeps the mean, and has its value as an upper bound.
        outcome = Gaussian(mean, larger((imagined.value - mean) / z, observed.std))
        weight += imagined.weight
        q = wtd_update(q, outcome, 0, 1, imagined.weight / weight)
    std = smaller(q.std + standard_error, (bounds.highest_value - mean) / z)
    return Gaussian(mean, std), variance


def _replay(memory: Memory, state: Array, v_at: StateValues, discount: Array, z: Array) -> _Mixed:
    tables = (memory.reached, memory.counts, memory.mean_rewards)

    def add_outcome(slot: Array, mixed: _Mixed) -> _Mixed:
        q, variance, total = mixed
        reached, counts, rewards = (entry(table, state, slot) for table in tables)
        v_next, total = v_at(reached), total + counts
        share = counts / jnp.maximum(total, 1)
        target = wtd_target(v_next, rewards, discount)
        gap = target.mean - q.mean + z * (target.std - q.std)
        variance = (1 - share) * (variance + share * gap * gap)
        return wtd_update(q, v_next, rewards, discount, share), variance, total

    _, endings, last_rewards = (entry(table, state, 0) for table in tables)
    zeros = jnp.zeros_like(last_rewards)
    on_termination = Gaussian(last_rewards, zeros), zeros, endings
    return lax.fori_loop(1, entry(memory.widths, state), add_outcome, on_termination)
