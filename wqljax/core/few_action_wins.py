"""Faster versions of `win_probability` for a few actions, unrolled into vectorisable arithmetic."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wqljax.core.numerics import (
    computed_once,
    larger,
    ordered_sum,
    polynomial,
    smaller,
    unit_legendre,
)
from wqljax.core.particles import EvenParticles

MAX_ACTIONS = 8
# Each Gaussian is cut off this many stds from its mean. Below, u = z / CUTOFF runs from -1 to 1.
CUTOFF = 3.5
# The coefficients of u, u³, ... in a minimax fit to Φ(CUTOFF·u) - ½. The fit is within 2.5e-4, and
# reaches ½ with slope 0 at u = 1.
CDF = np.array([1.39507027, -2.78985165, 4.61195312, -4.94663113, 2.99145814, -0.76199875])
# The coefficients of 1, u², ... in the fit's derivative divided by 1 - u².
DENSITY = np.cumsum(CDF * np.arange(1, 12, 2))[:-1]
# Particles whose positions differ by this relative amount differ only by rounding, and are tied.
_TIE_MARGIN = 2.0**-22


def gaussian_wins(mean: Array, std: Array, legal: Array) -> Array:
    """The win probabilities of Gaussians, within 2e-3. `std` must be positive."""
    compute = _two_gaussian_wins if len(mean) == 2 else _several_gaussian_wins
    wins = compute(mean, std, legal)
    # Every comparison with NaN is false, so a NaN would otherwise look like a sure loser.
    is_nan = (legal[a] & jnp.isnan(mean[a] + std[a]) for a in range(len(mean)))
    return jnp.where(functools.reduce(operator.or_, is_nan), jnp.nan, wins)


def even_particle_wins(q: EvenParticles, legal: Array) -> Array:
    """`win_probability.particle_wins` for even spacing, where a rank needs no search."""
    actions, count = q.shape[0], q.count
    nodes, node_weights = unit_legendre((actions + 1) // 2, q.ends.dtype)
    if actions == 1:
        return jnp.ones(1, q.ends.dtype)
    # Each comparison has the axes action, particle, and is of action a with action a - shift.
    comparisons = [
        _compare_particles(q.ends, jnp.roll(q.ends, shift, 0), count, jnp.roll(legal, shift))
        for shift in range(1, actions)
    ]
    beats_all = _sum(
        weight * _product(below + node / count * tied for below, tied in comparisons)
        for node, weight in zip(nodes, node_weights, strict=True)
    )
    return jnp.where(legal, ordered_sum(beats_all, 1) / count, 0)


def node_count(actions: int) -> int:
    """The nodes in each interval. The maximum of more draws is narrower, and needs more."""
    return 8 if actions <= 4 else 10 if actions <= 6 else 12


def _two_gaussian_wins(mean: Array, std: Array, legal: Array) -> Array:
    """The closed form: action 0 wins with probability Φ((m₀ - m₁) / √(σ₀² + σ₁²))."""
    # Work in units of the wider std, since its square could underflow.
    wider = larger(std[0], std[1])
    ratio = smaller(std[0], std[1]) / wider
    lead = (mean[0] - mean[1]) / (CUTOFF * wider * jnp.sqrt(1 + ratio * ratio))
    lead = jnp.where(legal[0], jnp.where(legal[1], lead, 1), -1)
    excess = jnp.where(abs(lead) < 1, jnp.clip(_cdf(lead) - 0.5, -0.5, 0.5), 0.5 * jnp.sign(lead))
    return jnp.stack([0.5 + excess, 0.5 - excess])


def _several_gaussian_wins(mean: Array, std: Array, legal: Array) -> Array:
    """Integrate over the intervals of `win_probability._quadrature`.

    The actions are first sorted by their upper cutoffs, so that each interval evaluates only the
    Gaussians that overlap it.
    """
    actions = len(mean)
    means, radii = list(mean), list(CUTOFF * std)

    def end_above_floor(a: int) -> Array:
        # Subtract the means first: a std of 1e-3 would be lost in rounding beside a mean of 1e6.
        lower_ends = [
            jnp.where(legal[b], (means[b] - means[a]) - radii[b], -jnp.inf) for b in range(actions)
        ]
        end = radii[a] - functools.reduce(larger, lower_ends)
        return jnp.where(legal[a] & (end > 0), end, 0)

    ends = list(computed_once(jnp.stack([end_above_floor(a) for a in range(actions)])))
    ranks = [
        _sum(_is_before(ends, b, a).astype(std.dtype) for b in range(actions))
        for a in range(actions)
    ]
    by_rank = [[rank == position for rank in ranks] for position in range(actions)]
    wins = _wins_by_rank(
        [_select(has_rank, ends) for has_rank in by_rank],
        [1 / _select(has_rank, radii) for has_rank in by_rank],
    )
    return jnp.stack([_select([has_rank[a] for has_rank in by_rank], wins) for a in range(actions)])


def _wins_by_rank(ends: list[Array], scales: list[Array]) -> list[Array]:
    """`ends` are the upper cutoffs, in ascending order. `scales` convert a height to units of u."""
    actions = len(ends)
    nodes, weights = unit_legendre(node_count(actions), ends[0].dtype)
    masses: list[list[Array]] = [[] for _ in ends]
    cuts: list[Any] = [0, *ends[:-1]]
    for interval, (start, end) in enumerate(itertools.pairwise(cuts)):
        overlapping = range(interval, actions)
        spans = {a: (end - start) * scales[a] for a in overlapping}
        u = {a: (1 - (ends[a] - start) * scales[a]) + spans[a] * nodes for a in overlapping}
        below = {a: _cdf(u[a]) for a in overlapping}
        for a in overlapping:
            others = _product(below[b] for b in overlapping if b != a)
            masses[a].append(spans[a] * _density(u[a]) * others)
    wins = [ordered_sum(_sum(x) * weights) if x else 0 for x in masses]
    # Above all the other cutoffs, any draw of the last action wins.
    alone = ends[-1] - cuts[-1]
    wins[-1] += jnp.where(alone > 0, _cdf(alone * scales[-1] - 1), 0)
    return [jnp.maximum(x, 0) for x in wins]


def _compare_particles(
    own: Array, other: Array, count: int, is_legal: Array
) -> tuple[Array, Array]:
    """For each particle of `own`, the fraction of `other`'s below it and the number tied with it.

    `own` and `other` are the [actions, 2] ends of evenly spaced particles.
    """
    lowest, is_legal = other[:, :1], is_legal[:, None]
    span, low, high = (end - lowest for end in (other[:, 1:], own[:, :1], own[:, 1:]))
    # The unit has a lower limit, or the positions would overflow if `other` were nearly a point.
    unit = larger(span, larger(-low, high) * 2.0**-40 + jnp.finfo(span.dtype).tiny)
    first, last = (jnp.where(is_legal, end, 2 * unit) / unit for end in (low, high))
    steps = np.arange(count, dtype=span.dtype)

    def positions(margin: float) -> Array:
        return (first + margin * abs(first)) * steps[::-1] + (last + margin * abs(last)) * steps

    below = _clip(jnp.ceil(positions(-_TIE_MARGIN)), count)
    at_or_below = _clip(jnp.floor(positions(_TIE_MARGIN)) + jnp.where(span > 0, 1.0, count), count)
    return below * (1 / count), at_or_below - below


def _cdf(u: Array) -> Array:
    return 0.5 + u * polynomial(CDF, u * u)


def _density(u: Array) -> Array:
    return (1 - u * u) * polynomial(DENSITY, u * u)


def _is_before(ends: list[Array], b: int, a: int) -> Array:
    return ends[b] <= ends[a] if b < a else ends[b] < ends[a]


def _select(flags: list[Array], values: list[Array]) -> Array:
    """The one of `values` whose flag is set."""
    chosen = values[0]
    for flag, value in zip(flags[1:], values[1:], strict=True):
        chosen = lax.select(flag, value, chosen)
    return chosen


def _clip(x: Array, limit: int) -> Array:
    return smaller(larger(x, jnp.zeros_like(x)), jnp.full_like(x, limit))


def _sum(terms: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, terms)


def _product(factors: Iterable[Any]) -> Any:
    return functools.reduce(operator.mul, factors)
