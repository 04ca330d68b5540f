"""One backup of Planning WQL: a state's Q-posteriors, recomputed from the outcome counts.

A Q-posterior is the barycenter of the pair's observed targets r + γ·V(s′) and of two optimistic
pseudo-observations, which stand for outcomes that the pair may yet have:

    the shortcut    pays the highest reward, and leads to the best state known
    the discovery   leads to a state that is better than any known

Repeated WTD updates give that barycenter exactly, if each step size is the new target's share of
the weight so far. Throughout, an upper bound is mean + z·std.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.gaussian import Gaussian
from wqljax.core.numerics import larger, smaller
from wqljax.core.wtd import wtd_target, wtd_update
from wqljax.pytrees import entry
from wqljax.tabular.agents.planning_wql.counts import OutcomeCounts, Totals

# All these constants were tuned on benchmarks/task_families.py. A real observation has weight 1.
_SHORTCUT_WEIGHT = 0.75
_BASE_DISCOVERY_WEIGHT, _UNSEEN_REWARD_WEIGHT, _UNSEEN_STATE_WEIGHT = 0.5, 40, 8
# In standard deviations of a typical pair's targets.
_MAX_SHORTCUT_GAIN = 5
# Optimism starts to grow once the pairs have about this many visits each.
_GROWTH_VISITS = 100

# Maps states to their V-posteriors.
StateValues = Callable[[Array], Gaussian]
# A barycenter of targets, the variance of their upper bounds, and their total weight.
_Targets = tuple[Gaussian, Array, Array]


class Bounds(NamedTuple):
    """The discount and the ranges in the task's spec."""

    discount: Array
    lowest_reward: Array
    highest_reward: Array
    lowest_value: Array
    highest_value: Array


class PassSummary(NamedTuple):
    """Statistics of the tried pairs, gathered in one pass over the states."""

    highest_upper_bound: Array
    mean_target_variance: Array


class PseudoObservation(NamedTuple):
    upper_bound: Array
    weight: Array


class OptimismTerms(NamedTuple):
    """The terms that widen a posterior beyond its observed targets. All pairs share them."""

    shortcut: PseudoObservation
    # The shortcut lies at most this far above the upper bound of a pair's observed targets.
    max_shortcut_gain: Array
    # This, divided by a pair's visits, is added to the shortcut's weight.
    retry_weight: Array
    discovery: PseudoObservation
    # The variance of the rewards, pooled over all pairs.
    reward_variance: Array
    # Multiplies the variance in the standard error.
    variance_factor: Array


def back_up(
    counts: OutcomeCounts,
    state: Array,
    v_at: StateValues,
    terms: OptimismTerms,
    bounds: Bounds,
    z: Array,
) -> tuple[Gaussian, Array]:
    """A state's [A] Q-posteriors, and the variances of their targets. Ignore untried actions'."""
    observed, variance, visits = _observed_targets(counts, state, v_at, bounds.discount, z)
    mean = jnp.minimum(observed.mean, bounds.highest_value)
    weight = jnp.maximum(visits, 1).astype(float)
    variance += entry(counts.scatter, state) / weight
    # A single reward has no sample variance, so the pooled variance counts as one observation.
    smoothed_variance = variance + terms.reward_variance / weight
    standard_error = jnp.sqrt(terms.variance_factor * smoothed_variance / weight)

    q, shortcut_limit = observed, mean + z * observed.std + terms.max_shortcut_gain
    shortcut = PseudoObservation(
        jnp.minimum(terms.shortcut.upper_bound, shortcut_limit),
        terms.shortcut.weight + terms.retry_weight / weight,
    )
    for pseudo in (shortcut, terms.discovery):
        # A pseudo-observation is not evidence, so it keeps the mean and only widens the std.
        target = Gaussian(mean, larger((pseudo.upper_bound - mean) / z, observed.std))
        weight += pseudo.weight
        q = wtd_update(q, target, 0, 1, pseudo.weight / weight)
    std = smaller(q.std + standard_error, (bounds.highest_value - mean) / z)
    return Gaussian(mean, std), variance


def optimism_terms(
    totals: Totals, last_pass: PassSummary, bounds: Bounds, num_states: int, optimism: Any
) -> OptimismTerms:
    counts = (totals.steps, totals.pairs, totals.outcomes)
    steps, pairs, outcomes = (count.astype(float) for count in counts)
    # This grows without bound, so that bad luck cannot rule out an action for ever.
    growth = jnp.sqrt(1 + steps / (_GROWTH_VISITS * pairs))

    # A discovery is likelier while the highest reward, or some state, has not been seen.
    span = bounds.highest_reward - bounds.lowest_reward
    unseen = jnp.maximum(bounds.highest_reward - totals.highest_reward, 0)
    weight = _BASE_DISCOVERY_WEIGHT + _UNSEEN_REWARD_WEIGHT * unseen / jnp.where(span > 0, span, 1)
    weight += _UNSEEN_STATE_WEIGHT * (totals.states_met < num_states)

    best = last_pass.highest_upper_bound
    shortcut = jnp.minimum(bounds.highest_reward + bounds.discount * best, bounds.highest_value)
    # The highest possible value would be too optimistic: it may be far above any policy's value.
    discovery = jnp.clip(2 * best - bounds.lowest_value, shortcut, bounds.highest_value)
    return OptimismTerms(
        shortcut=PseudoObservation(shortcut, optimism * _SHORTCUT_WEIGHT),
        # If all targets lie near their pairs' means, as on a grid, a large gain is implausible.
        max_shortcut_gain=_MAX_SHORTCUT_GAIN * jnp.sqrt(last_pass.mean_target_variance),
        # One unlucky try can hide a good action, and a few more tries cost little in a long run.
        retry_weight=optimism * (growth - 1),
        # The pairs share this weight, so a large task spends no more on it than a small one.
        discovery=PseudoObservation(discovery, optimism * weight * growth / pairs),
        reward_variance=totals.scatter / jnp.maximum(steps - outcomes + 1, 1),
        variance_factor=jnp.sqrt(growth),
    )


def _observed_targets(
    counts: OutcomeCounts, state: Array, v_at: StateValues, discount: Array, z: Array
) -> _Targets:
    tables = (counts.reached, counts.counts, counts.mean_rewards)

    def add_slot(slot: Array, so_far: _Targets) -> _Targets:
        q, variance, total = so_far
        next_states, count, rewards = (entry(table, state, slot) for table in tables)
        v_next, total = v_at(next_states), total + count
        share = count / jnp.maximum(total, 1)
        target = wtd_target(v_next, rewards, discount)
        gap = target.mean - q.mean + z * (target.std - q.std)
        variance = (1 - share) * (variance + share * gap * gap)
        return wtd_update(q, v_next, rewards, discount, share), variance, total

    _, terminations, terminal_rewards = (entry(table, state, 0) for table in tables)
    zeros = jnp.zeros_like(terminal_rewards)
    terminal_targets = Gaussian(terminal_rewards, zeros), zeros, terminations
    return lax.fori_loop(1, entry(counts.widths, state), add_slot, terminal_targets)
