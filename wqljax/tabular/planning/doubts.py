"""The outcomes that Planning WQL imagines, and how much it believes in them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from wqljax.tabular.planning.memory import Totals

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
