"""The outcomes that Planning WQL imagines, and how much it believes in them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.gaussian import Gaussian
from wqljax.core.numerics import larger, smaller
from wqljax.core.wtd import wtd_target, wtd_update
from wqljax.pytrees import entry
from wqljax.tabular.agents.planning_wql.counts import Memory, Totals

# In observations. All were chosen on benchmarks/task_families.py.
_SHORTCUT_WEIGHT = 0.75
_LEAST_DISCOVERY_WEIGHT, _UNPAID_REWARD_WEIGHT, _UNMET_STATE_WEIGHT = 0.5, 40, 8
# In stds of a typical pair's targets.
_LONGEST_SHORTCUT = 5
# The mean visits to a pair at which the search starts to widen.
_PATIENCE = 100


class Bounds(NamedTuple):
    """What the task's spec says."""

    discount: Array
    lowest_reward: Array
    highest_reward: Array
    lowest_value: Array
    highest_value: Array


class Survey(NamedTuple):
    """What a pass over the states finds of the pairs that have been tried."""

    highest_upper_bound: Array
    mean_target_variance: Array


class Imagined(NamedTuple):
    value: Array
    weight: Array


class Doubts(NamedTuple):
    """They are the same for all pairs."""

    # A step that pays the highest reward, and leads to the best state known.
    shortcut: Imagined
    # The most that it may gain on a pair's observed outcomes.
    shortcut_gain: Array
    # Over a pair's visits, this joins its weight.
    second_chance: Array
    # One that leads somewhere better still.
    discovery: Imagined
    reward_variance: Array
    variance_factor: Array


def doubts(totals: Totals, found: Survey, bounds: Bounds, num_states: int, optimism: Any) -> Doubts:
    counts = (totals.steps, totals.pairs, totals.outcomes)
    steps, pairs, outcomes = (count.astype(float) for count in counts)
    # It grows without end, so that no run of bad luck hides an action for ever.
    widening = jnp.sqrt(1 + steps / (_PATIENCE * pairs))

    span = bounds.highest_reward - bounds.lowest_reward
    unpaid = jnp.maximum(bounds.highest_reward - totals.highest_reward, 0)
    signs = _LEAST_DISCOVERY_WEIGHT + _UNPAID_REWARD_WEIGHT * unpaid / jnp.where(span > 0, span, 1)
    signs += _UNMET_STATE_WEIGHT * (totals.states_met < num_states)

    best = found.highest_upper_bound
    shortcut = jnp.minimum(bounds.highest_reward + bounds.discount * best, bounds.highest_value)
    # Not the highest value itself, which may be far above all that can be earned.
    discovery = jnp.clip(2 * best - bounds.lowest_value, shortcut, bounds.highest_value)
    return Doubts(
        Imagined(shortcut, optimism * _SHORTCUT_WEIGHT),
        # Where no outcome strays far from its pair's mean, as on a grid, no leap is to be expected.
        _LONGEST_SHORTCUT * jnp.sqrt(found.mean_target_variance),
        # One unlucky try can hide an action, and a few more cost little once the run is long.
        optimism * (widening - 1),
        # All pairs share it, so a large task spends no more on the search than a small one.
        Imagined(discovery, optimism * signs * widening / pairs),
        totals.scatter / jnp.maximum(steps - outcomes + 1, 1),
        jnp.sqrt(widening),
    )


# MERGED: A state's Q-posteriors, as barycenters of all that its actions have led to, and might.
#
# WTD gives a barycenter of many targets exactly, if each step size is that target's share of the
# weight so far. Throughout, an upper bound is mean + z·std.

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
