"""The probability that each action's independent draw is the highest."""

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

# Up to this many particles, comparing all pairs beats a binary search.
_COMPARE_ALL_LIMIT = 64


class _Quadrature(NamedTuple):
    """Every Gaussian at every node, on the axes action, piece, node."""

    z: Array
    # φ(z) and Φ(z)
    density: Array
    below: Array
    inside: Array
    # The length of line that each node stands for. It has no action axis.
    lengths: Array


def winning_range(q: Posterior) -> tuple[Array, Array]:
    """Each posterior's lowest and highest draw, as far as the win probabilities go."""
    if isinstance(q, Gaussian):
        is_few = q.shape[0] <= few_action_wins.MOST_ACTIONS
        radius = (few_action_wins.REACH if is_few else _rule(q.shape[0])[0]) * q.std
        return q.mean - radius, q.mean + radius
    points = q.ends if isinstance(q, EvenParticles) else q.values
    return points[..., 0], points[..., -1]


@jax.jit
def gaussian_wins(q: Gaussian, offered: Array) -> Array:
    """∫ fₐ(x)·Π_{b≠a} F_b(x) dx for each action a, by a quadrature that fits every scale."""
    # A point mass becomes a Gaussian so narrow that its nodes only just escape underflow.
    limits = jnp.finfo(q.std.dtype)
    narrowest = float(limits.tiny / limits.eps)
    return _wins(q.mean, jnp.where(q.std <= narrowest, narrowest, q.std), offered)


@jax.custom_jvp
def _wins(mean: Array, std: Array, offered: Array) -> Array:
    if len(mean) <= few_action_wins.MOST_ACTIONS:
        return few_action_wins.gaussian_wins(mean, std, offered)
    _, density, below, inside, lengths = _quadrature(mean, std, offered)
    all_below = ordered_reduce(lax.mul, below)
    mass = density * (jnp.where(inside, lengths, 0) / std[:, None, None]) * all_below / below
    return ordered_sum(ordered_sum(mass, 1), 1)


@_wins.defjvp
def _wins_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Wins pass between two actions where both draw the highest value: ∫ fₐ·f_b·Π_{c≠a,b} F_c.

    Differentiating the quadrature itself would divide its small errors by the narrowest std.
    """
    mean, std, offered = primals
    d_mean, d_std, _ = tangents
    z, density, below, _, lengths = _quadrature(mean, std, offered)
    # Each of the pair takes the root of what they share, so that no scale overflows.
    shared = safe_sqrt(lengths) * safe_sqrt(ordered_reduce(lax.mul, below))
    factor = density / below * (shared / std[:, None, None])
    # Between two near-points the win is a step, whose slope would only overflow.
    is_wide = std > math.sqrt(jnp.finfo(std.dtype).tiny) * 10
    has_slope = (is_wide[:, None] | is_wide) & ~np.eye(len(std), dtype=bool)

    def over_pairs(first: Array) -> Array:
        integrals = jnp.einsum("apn,bpn->ab", first, factor, precision="highest")
        return jnp.where(has_slope, integrals, 0)

    # [a, b]: what a takes from b, as a's draw moves by d_mean + z·d_std.
    taken = over_pairs(factor) * d_mean[:, None] + over_pairs(factor * z) * d_std[:, None]
    return _wins(mean, std, offered), taken.sum(1) - taken.sum(0)


def _rule(actions: int) -> tuple[float, int]:
    """How many stds from its mean a Gaussian ends, and the nodes of a piece."""
    # Ending at 4 drops 3e-5 of the mass a side. Many rivals add those losses up, and their highest
    # draw is sharper than any one of them.
    return (4.0, 16) if actions <= 32 else (4.5, 32)


def _quadrature(mean: Array, std: Array, offered: Array) -> _Quadrature:
    """Nodes that resolve each Gaussian that can win.

    No winning draw lies below `floor`, the highest of the Gaussians' lower ends. Above it the
    line is cut at each one's upper end. A Gaussian that reaches into a piece then covers all of
    it, so it is smooth there however narrow it is, and one Gauss-Legendre rule a piece is enough.
    """
    actions = len(mean)
    reach, num_nodes = _rule(actions)

    # Differences of means first: a mean of 1e6 would swallow a std of 1e-3.
    gaps = mean[:, None] - mean
    lower_ends = jnp.where(offered[:, None], gaps - reach * std[:, None], -jnp.inf)
    floor_above_mean = jnp.where(offered, jnp.max(lower_ends, axis=0), 2 * reach * std)

    # Heights are measured from the floor. Each action owns the piece that ends where it does.
    ends = jnp.maximum(reach * std - floor_above_mean, 0)
    earlier = np.tri(actions, k=-1, dtype=bool)
    ends_before = (ends < ends[:, None]) | ((ends == ends[:, None]) & earlier)
    starts = jnp.max(jnp.where(ends_before, ends, 0), axis=1)
    nodes, node_weights = unit_legendre(num_nodes, std.dtype)
    heights = starts[:, None] + (ends - starts)[:, None] * nodes
    lengths = (ends - starts)[:, None] * node_weights

    scale = std[:, None, None]
    above_mean = heights + floor_above_mean[:, None, None]
    inside = above_mean < reach * scale
    z = jnp.where(inside, above_mean, 0) / scale
    below = jnp.where(inside, 0.5 + 0.5 * lax.erf(z / math.sqrt(2)), 1)
    density = jnp.where(inside, jnp.exp(-0.5 * z * z), 0) / math.sqrt(2 * math.pi)
    return _Quadrature(z, density, below, inside, lengths)


@jax.jit
def particle_wins(q: Particles, offered: Array) -> Array:
    """Exact, with tied draws sharing the win.

    Break ties by giving each draw a uniform mark t. A draw x with mark t beats rival b with
    probability P(b < x) + t·P(b = x). The product over rivals is a polynomial in t, which a
    Gauss-Legendre rule integrates exactly.
    """
    actions = q.shape[0]
    if isinstance(q, EvenParticles) and actions <= few_action_wins.MOST_ACTIONS:
        return few_action_wins.even_particle_wins(q, offered)
    # Axes: rival, action, particle.
    is_rival = (offered[:, None] & ~np.eye(actions, dtype=bool))[..., None]
    under = jnp.where(is_rival, _mass_up_to(q, "left"), 1)
    tied = jnp.where(is_rival, _mass_up_to(q, "right"), 1) - under
    marks, mark_weights = unit_legendre((actions + 1) // 2, q.values.dtype)
    beats_all = ordered_reduce(lax.mul, under + marks[:, None, None, None] * tied, axis=1)
    wins = ordered_sum(mark_weights[:, None, None] * beats_all)
    return jnp.where(offered, ordered_sum(q.weights * wins, -1), 0)


def _mass_up_to(q: Particles, side: str) -> Array:
    """[rival, action, particle]: the rival's weight below that particle; "right" includes ties."""
    method = "compare_all" if q.num_particles <= _COMPARE_ALL_LIMIT else "scan"
    counts = jax.vmap(lambda rival: jnp.searchsorted(rival, q.values, side, method=method))(
        q.values
    )
    if q._weights is None:
        return counts.astype(q.values.dtype) / q.num_particles
    reached = jnp.pad(ordered_cumsum(q._weights), ((0, 0), (1, 0)))
    return jax.vmap(lambda row, count: row[count])(reached, counts)
