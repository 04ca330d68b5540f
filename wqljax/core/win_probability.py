"""The action probabilities of Thompson sampling.

An action "wins" when an independent draw from its posterior is higher than every other legal
action's. This module handles any number of actions, and `few_action_wins` has faster versions for
up to eight.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wqljax.core import few_action_wins
from wqljax.core.gaussian import Gaussian
from wqljax.core.numerics import (
    ordered_cumsum,
    ordered_reduce,
    ordered_sum,
    safe_sqrt,
    unit_legendre,
)
from wqljax.core.particles import EvenParticles, Particles
from wqljax.core.posterior import Posterior

# Up to this many particles, comparing all pairs is faster than a binary search.
_COMPARE_ALL_LIMIT = 64


def winning_range(q: Posterior) -> tuple[Array, Array]:
    """The lowest and highest value of each posterior that the win probabilities take account of.

    An action whose lowest value exceeds all the other actions' highest wins with probability 1.
    """
    if isinstance(q, Gaussian):
        is_few = q.shape[0] <= few_action_wins.MAX_ACTIONS
        radius = (few_action_wins.CUTOFF if is_few else _quadrature_size(q.shape[0])[0]) * q.std
        return q.mean - radius, q.mean + radius
    points = q.ends if isinstance(q, EvenParticles) else q.values
    return points[..., 0], points[..., -1]


@jax.jit
def gaussian_wins(q: Gaussian, legal: Array) -> Array:
    """∫ fₐ(x)·Π_{b≠a} F_b(x) dx for each action a, where f is the density and F the CDF."""
    # A point mass is treated as the narrowest Gaussian whose nodes do not underflow.
    limits = jnp.finfo(q.std.dtype)
    narrowest = float(limits.tiny / limits.eps)
    return _gaussian_wins(q.mean, jnp.where(q.std <= narrowest, narrowest, q.std), legal)


@jax.jit
def particle_wins(q: Particles, legal: Array) -> Array:
    """The exact win probabilities of particles. Tied draws share the win equally.

    To break ties, give each draw a second number t, uniform in [0, 1]. A draw (x, t) then beats
    action b with probability P(b < x) + t·P(b = x). The product over the other actions is a
    polynomial in t, which Gauss-Legendre quadrature integrates exactly.
    """
    actions = q.shape[0]
    if isinstance(q, EvenParticles) and actions <= few_action_wins.MAX_ACTIONS:
        return few_action_wins.even_particle_wins(q, legal)
    # The axes are: other action, action, particle.
    competes = (legal[:, None] & ~np.eye(actions, dtype=bool))[..., None]
    below = jnp.where(competes, _mass_up_to(q, "left"), 1)
    tied = jnp.where(competes, _mass_up_to(q, "right"), 1) - below
    nodes, node_weights = unit_legendre((actions + 1) // 2, q.values.dtype)
    beats_all = ordered_reduce(lax.mul, below + nodes[:, None, None, None] * tied, axis=1)
    wins = ordered_sum(node_weights[:, None, None] * beats_all)
    return jnp.where(legal, ordered_sum(q.weights * wins, -1), 0)


@jax.custom_jvp
def _gaussian_wins(mean: Array, std: Array, legal: Array) -> Array:
    if len(mean) <= few_action_wins.MAX_ACTIONS:
        return few_action_wins.gaussian_wins(mean, std, legal)
    _, pdf, cdf, inside, lengths = _quadrature(mean, std, legal)
    joint_cdf = ordered_reduce(lax.mul, cdf)
    mass = pdf * (jnp.where(inside, lengths, 0) / std[:, None, None]) * joint_cdf / cdf
    return ordered_sum(ordered_sum(mass, 1), 1)


@_gaussian_wins.defjvp
def _gaussian_wins_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Probability moves between actions a and b at the rate ∫ fₐ·f_b·Π_{c≠a,b} F_c dx.

    Differentiating the quadrature itself would divide its small errors by the narrowest std.
    """
    mean, std, legal = primals
    d_mean, d_std, _ = tangents
    z, pdf, cdf, _, lengths = _quadrature(mean, std, legal)
    # Each action of a pair takes the square root of their common factor, which avoids overflow.
    shared = safe_sqrt(lengths) * safe_sqrt(ordered_reduce(lax.mul, cdf))
    factor = pdf / cdf * (shared / std[:, None, None])
    # Between two near point masses the probability is a step, whose slope would overflow.
    is_wide = std > math.sqrt(jnp.finfo(std.dtype).tiny) * 10
    has_slope = (is_wide[:, None] | is_wide) & ~np.eye(len(std), dtype=bool)

    def over_pairs(first: Array) -> Array:
        integrals = jnp.einsum("apn,bpn->ab", first, factor, precision="highest")
        return jnp.where(has_slope, integrals, 0)

    # [a, b]: the probability that a gains from b when a's draw moves by d_mean + z·d_std.
    gained = over_pairs(factor) * d_mean[:, None] + over_pairs(factor * z) * d_std[:, None]
    return _gaussian_wins(mean, std, legal), gained.sum(1) - gained.sum(0)


class _Quadrature(NamedTuple):
    """Every Gaussian evaluated at every node, on the axes action, interval, node."""

    # The standard score z, φ(z) and Φ(z).
    z: Array
    pdf: Array
    cdf: Array
    # Whether the node lies below the Gaussian's upper cutoff.
    inside: Array
    # The quadrature weight of each node, on the axes interval, node.
    lengths: Array


def _quadrature_size(actions: int) -> tuple[float, int]:
    """The cutoff of each Gaussian in stds from its mean, and the nodes in each interval."""
    # A cutoff of 4 drops 3e-5 of the mass on each side. With many actions these losses add up,
    # and the maximum of the draws has a narrower distribution, which needs more nodes.
    return (4.0, 16) if actions <= 32 else (4.5, 32)


def _quadrature(mean: Array, std: Array, legal: Array) -> _Quadrature:
    """Place nodes that resolve every Gaussian that can win, however much the stds differ.

    Each Gaussian is cut off a few stds from its mean. No winning draw lies below the floor, which
    is the highest of the lower cutoffs. Above the floor, the upper cutoffs divide the line into
    intervals. A Gaussian that overlaps an interval then covers all of it, so it is smooth there,
    and one Gauss-Legendre rule for each interval is enough.
    """
    actions = len(mean)
    cutoff, num_nodes = _quadrature_size(actions)

    # Subtract the means first: a std of 1e-3 would be lost in rounding beside a mean of 1e6.
    gaps = mean[:, None] - mean
    lower_ends = jnp.where(legal[:, None], gaps - cutoff * std[:, None], -jnp.inf)
    floor_above_mean = jnp.where(legal, jnp.max(lower_ends, axis=0), 2 * cutoff * std)

    # Heights are measured from the floor. Interval a ends at action a's upper cutoff.
    ends = jnp.maximum(cutoff * std - floor_above_mean, 0)
    earlier = np.tri(actions, k=-1, dtype=bool)
    ends_before = (ends < ends[:, None]) | ((ends == ends[:, None]) & earlier)
    starts = jnp.max(jnp.where(ends_before, ends, 0), axis=1)
    nodes, node_weights = unit_legendre(num_nodes, std.dtype)
    heights = starts[:, None] + (ends - starts)[:, None] * nodes
    lengths = (ends - starts)[:, None] * node_weights

    scale = std[:, None, None]
    above_mean = heights + floor_above_mean[:, None, None]
    inside = above_mean < cutoff * scale
    z = jnp.where(inside, above_mean, 0) / scale
    cdf = jnp.where(inside, 0.5 + 0.5 * lax.erf(z / math.sqrt(2)), 1)
    pdf = jnp.where(inside, jnp.exp(-0.5 * z * z), 0) / math.sqrt(2 * math.pi)
    return _Quadrature(z, pdf, cdf, inside, lengths)


def _mass_up_to(q: Particles, side: str) -> Array:
    """[b, a, j]: action b's weight below particle j of action a. Side "right" includes ties."""
    method = "compare_all" if q.num_particles <= _COMPARE_ALL_LIMIT else "scan"
    counts = jax.vmap(lambda other: jnp.searchsorted(other, q.values, side, method=method))(
        q.values
    )
    if q._weights is None:
        return counts.astype(q.values.dtype) / q.num_particles
    cumulative = jnp.pad(ordered_cumsum(q._weights), ((0, 0), (1, 0)))
    return jax.vmap(lambda row, count: row[count])(cumulative, counts)
