"""The probability that each action's independent draw is the highest."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wqljax.core.gaussian import Gaussian
from wqljax.core.numerics import ordered_cumsum, ordered_reduce, ordered_sum
from wqljax.core.particles import Particles

# A Gaussian is taken to end this many stds from its mean, which drops 3e-5 of its mass a side.
_REACH = 4.0
# Up to this many particles, comparing all pairs beats a binary search.
_COMPARE_ALL_LIMIT = 64


@jax.jit
def gaussian_wins(q: Gaussian, offered: Array) -> Array:
    """∫ fₐ(x)·Π_{b≠a} F_b(x) dx for each action a, by a quadrature that fits every scale.

    No winning draw lies below `floor`, the highest of the Gaussians' lower ends. Above it the
    line is cut at each one's upper end. A Gaussian that reaches into a piece then covers all of
    it, so it is smooth there however narrow it is, and one Gauss-Legendre rule a piece is enough.
    """
    actions = q.shape[0]
    # A point mass becomes a Gaussian so narrow that 1/std² only just stays finite.
    narrowest = 10 * math.sqrt(jnp.finfo(q.std.dtype).tiny)
    is_point = q.std <= narrowest
    std = jnp.where(is_point, narrowest, q.std)

    # Differences of means first: a mean of 1e6 would swallow a std of 1e-3.
    gaps = q.mean[:, None] - q.mean
    no_slope = (is_point[:, None] & is_point) | np.eye(actions, dtype=bool)
    gaps = jnp.where(no_slope, lax.stop_gradient(gaps), gaps)
    lower_ends = jnp.where(offered[:, None], gaps - _REACH * std[:, None], -jnp.inf)
    floor_above_mean = jnp.where(offered, jnp.max(lower_ends, axis=0), 2 * _REACH * std)

    # Heights are measured from the floor. Each action owns the piece that ends where it does.
    ends = lax.stop_gradient(jnp.maximum(_REACH * std - floor_above_mean, 0))
    earlier = np.tri(actions, k=-1, dtype=bool)
    ends_before = (ends < ends[:, None]) | ((ends == ends[:, None]) & earlier)
    starts = jnp.max(jnp.where(ends_before, ends, 0), axis=1)
    # The highest of many draws is sharper than any one of them, and needs more nodes.
    nodes, node_weights = _unit_legendre(16 if actions <= 32 else 32, std.dtype)
    heights = starts[:, None] + (ends - starts)[:, None] * nodes
    lengths = (ends - starts)[:, None] * node_weights

    # Axes: action, piece, node.
    scale = std[:, None, None]
    above_mean = heights + floor_above_mean[:, None, None]
    inside = above_mean < _REACH * scale
    z = jnp.where(inside, above_mean, 0) / scale
    below = jnp.where(inside, 0.5 + 0.5 * lax.erf(z / math.sqrt(2)), 1)
    density = jnp.where(inside, jnp.exp(-0.5 * z * z), 0) / math.sqrt(2 * math.pi)
    all_below = ordered_reduce(lax.mul, below)
    mass = density * (jnp.where(inside, lengths, 0) / scale) * all_below / below
    return ordered_sum(ordered_sum(mass, 1), 1)


@jax.jit
def particle_wins(q: Particles, offered: Array) -> Array:
    """Exact, with tied draws sharing the win.

    Break ties by giving each draw a uniform mark t. A draw x with mark t beats rival b with
    probability P(b < x) + t·P(b = x). The product over rivals is a polynomial in t, which a
    Gauss-Legendre rule integrates exactly.
    """
    actions = q.shape[0]
    # Axes: rival, action, particle.
    is_rival = (offered[:, None] & ~np.eye(actions, dtype=bool))[..., None]
    under = jnp.where(is_rival, _mass_up_to(q, "left"), 1)
    tied = jnp.where(is_rival, _mass_up_to(q, "right"), 1) - under
    marks, mark_weights = _unit_legendre((actions + 1) // 2, q.values.dtype)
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


def _unit_legendre(count: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return ((nodes + 1) / 2).astype(dtype), (weights / 2).astype(dtype)
