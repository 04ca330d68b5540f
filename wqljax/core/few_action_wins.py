"""Win probabilities among a few actions, unrolled into arithmetic that a vector unit does well."""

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

MOST_ACTIONS = 8
# A Gaussian is taken to end this many stds from its mean.
REACH = 3.5
# Φ(REACH·u) - ½ in odd powers of u: the minimax fit, within 2.5e-4, that arrives level at ½.
CDF = np.array([1.39507027, -2.78985165, 4.61195312, -4.94663113, 2.99145814, -0.76199875])
# Its slope over 1 - u², in even powers.
DENSITY = np.cumsum(CDF * np.arange(1, 12, 2))[:-1]
# Particles this close, relative to the terms that place them, differ by rounding alone.
_TIED = 2.0**-22


def gaussian_wins(mean: Array, std: Array, offered: Array) -> Array:
    """The pieces of `win_probability._quadrature`, each with only the actions that reach it.

    Within 2e-3 of the true values. `std` must be positive.
    """
    wins = _duel(mean, std, offered) if len(mean) == 2 else _contest(mean, std, offered)
    # Comparisons are false of NaN, which would otherwise pass for an action that cannot win.
    is_lost = (offered[a] & jnp.isnan(mean[a] + std[a]) for a in range(len(mean)))
    return jnp.where(functools.reduce(operator.or_, is_lost), jnp.nan, wins)


def _contest(mean: Array, std: Array, offered: Array) -> Array:
    actions = len(mean)
    means, radii = list(mean), list(REACH * std)

    def end_above_floor(a: int) -> Array:
        # Differences of means first: a mean of 1e6 would swallow a std of 1e-3.
        lower_ends = [
            jnp.where(offered[b], (means[b] - means[a]) - radii[b], -jnp.inf)
            for b in range(actions)
        ]
        end = radii[a] - functools.reduce(larger, lower_ends)
        return jnp.where(offered[a] & (end > 0), end, 0)

    ends = list(computed_once(jnp.stack([end_above_floor(a) for a in range(actions)])))
    ranks = [
        _total(_is_before(ends, b, a).astype(std.dtype) for b in range(actions))
        for a in range(actions)
    ]
    by_rank = [[rank == place for rank in ranks] for place in range(actions)]
    wins = _wins_by_rank(
        [_chosen(is_it, ends) for is_it in by_rank],
        [1 / _chosen(is_it, radii) for is_it in by_rank],
    )
    return jnp.stack([_chosen([is_it[a] for is_it in by_rank], wins) for a in range(actions)])


def node_count(actions: int) -> int:
    """The highest of more draws is sharper."""
    return 8 if actions <= 4 else 10 if actions <= 6 else 12


def _wins_by_rank(ends: list[Array], scales: list[Array]) -> list[Array]:
    """`ends` ascend, and `scales` turn a height into u, which runs from -1 to 1."""
    actions = len(ends)
    nodes, weights = unit_legendre(node_count(actions), ends[0].dtype)
    masses: list[list[Array]] = [[] for _ in ends]
    cuts: list[Any] = [0, *ends[:-1]]
    for piece, (start, end) in enumerate(itertools.pairwise(cuts)):
        reaching = range(piece, actions)
        spans = {a: (end - start) * scales[a] for a in reaching}
        u = {a: (1 - (ends[a] - start) * scales[a]) + spans[a] * nodes for a in reaching}
        below = {a: _cdf(u[a]) for a in reaching}
        for a in reaching:
            others = _product(below[b] for b in reaching if b != a)
            masses[a].append(spans[a] * _density(u[a]) * others)
    wins = [ordered_sum(_total(x) * weights) if x else 0 for x in masses]
    # Above every other end, the last action has no rival.
    alone = ends[-1] - cuts[-1]
    wins[-1] += jnp.where(alone > 0, _cdf(alone * scales[-1] - 1), 0)
    return [jnp.maximum(x, 0) for x in wins]


def _duel(mean: Array, std: Array, offered: Array) -> Array:
    # In units of the wider std, whose square could underflow.
    wide = larger(std[0], std[1])
    ratio = smaller(std[0], std[1]) / wide
    lead = (mean[0] - mean[1]) / (REACH * wide * jnp.sqrt(1 + ratio * ratio))
    lead = jnp.where(offered[0], jnp.where(offered[1], lead, 1), -1)
    edge = jnp.where(abs(lead) < 1, jnp.clip(_cdf(lead) - 0.5, -0.5, 0.5), 0.5 * jnp.sign(lead))
    return jnp.stack([0.5 + edge, 0.5 - edge])


def even_particle_wins(q: EvenParticles, offered: Array) -> Array:
    """As `win_probability.particle_wins`, with ranks found by arithmetic."""
    actions, count = q.shape[0], q.count
    marks, mark_weights = unit_legendre((actions + 1) // 2, q.ends.dtype)
    if actions == 1:
        return jnp.ones(1, q.ends.dtype)
    # On the axes action, particle. Each action meets the rival that is `turn` places before it.
    rivals = [
        _rivalry(q.ends, jnp.roll(q.ends, turn, 0), count, jnp.roll(offered, turn))
        for turn in range(1, actions)
    ]
    beats_all = _total(
        weight * _product(under + mark / count * tied for under, tied in rivals)
        for mark, weight in zip(marks, mark_weights, strict=True)
    )
    return jnp.where(offered, ordered_sum(beats_all, 1) / count, 0)


def _rivalry(own: Array, rival: Array, count: int, is_offered: Array) -> tuple[Array, Array]:
    """For each of one's own particles: the share of the rival's under it, and how many tie."""
    lowest, is_offered = rival[:, :1], is_offered[:, None]
    span, low, high = (end - lowest for end in (rival[:, 1:], own[:, :1], own[:, 1:]))
    # A rival that is nearly a point must not make the places overflow.
    unit = larger(span, larger(-low, high) * 2.0**-40 + jnp.finfo(span.dtype).tiny)
    first, last = (jnp.where(is_offered, end, 2 * unit) / unit for end in (low, high))
    steps = np.arange(count, dtype=span.dtype)

    def places(slack: float) -> Array:
        return (first + slack * abs(first)) * steps[::-1] + (last + slack * abs(last)) * steps

    under = _within(jnp.ceil(places(-_TIED)), count)
    reached = _within(jnp.floor(places(_TIED)) + jnp.where(span > 0, 1.0, count), count)
    return under * (1 / count), reached - under


def _cdf(u: Array) -> Array:
    return 0.5 + u * polynomial(CDF, u * u)


def _density(u: Array) -> Array:
    return (1 - u * u) * polynomial(DENSITY, u * u)


def _is_before(ends: list[Array], b: int, a: int) -> Array:
    return ends[b] <= ends[a] if b < a else ends[b] < ends[a]


def _chosen(is_it: list[Array], values: list[Array]) -> Array:
    chosen = values[0]
    for flag, value in zip(is_it[1:], values[1:], strict=True):
        chosen = lax.select(flag, value, chosen)
    return chosen


def _within(x: Array, most: int) -> Array:
    return smaller(larger(x, jnp.zeros_like(x)), jnp.full_like(x, most))


def _total(terms: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, terms)


def _product(factors: Iterable[Any]) -> Any:
    return functools.reduce(operator.mul, factors)
