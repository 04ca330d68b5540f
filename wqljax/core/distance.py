"""The 2-Wasserstein distance between posteriors of one family."""

import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.gaussian import Gaussian
from wqljax.core.numerics import ordered_cumsum, ordered_sum, safe_sqrt, weighted_square_sum
from wqljax.core.particles import Particles
from wqljax.core.posterior import AnyPosterior, check_same_family


def wasserstein_squared(p: AnyPosterior, q: AnyPosterior) -> Array:
    """W2² = ∫ (F_p⁻¹(u) - F_q⁻¹(u))² du, which for Gaussians is Δmean² + Δstd².

    Leading axes broadcast. Particles may differ in number and in weights.

    >>> float(wasserstein_squared(Gaussian(0.0, 1.0), Gaussian(3.0, 5.0)))
    25.0
    """
    check_same_family(p, q)
    if isinstance(p, Gaussian):
        return (p.mean - q.mean) ** 2 + (p.std - q.std) ** 2
    assert isinstance(p, Particles)
    assert isinstance(q, Particles)
    if p._weights is None and q._weights is None and p.num_particles == q.num_particles:
        return ordered_sum((p.values - q.values) ** 2, -1) / p.num_particles
    integral = jnp.vectorize(_squared_quantile_gap, signature="(m),(m),(n),(n)->()")
    return integral(p.values, p.weights, q.values, q.weights)


def wasserstein(p: AnyPosterior, q: AnyPosterior) -> Array:
    """The root of `wasserstein_squared`. Its gradient is 0 where `p` equals `q`."""
    return safe_sqrt(wasserstein_squared(p, q))


def _squared_quantile_gap(x: Array, x_weights: Array, y: Array, y_weights: Array) -> Array:
    """Both quantile functions are flat between neighbouring cumulative weights."""
    x_steps, y_steps = _steps(x_weights), _steps(y_weights)
    ends = jnp.array([0, 1], x_steps.dtype)
    edges = jnp.sort(jnp.concatenate([ends, x_steps, y_steps]))
    x_rank = jnp.searchsorted(x_steps, edges[:-1], side="right")
    y_rank = jnp.searchsorted(y_steps, edges[:-1], side="right")
    return weighted_square_sum(jnp.diff(edges), x[x_rank] - y[y_rank])


def _steps(weights: Array) -> Array:
    """The levels in [0, 1] at which the quantile function moves on to the next particle."""
    # Rounding must lend no mass to a particle of weight 0, which may lie arbitrarily far away.
    reached = lax.cummax(jnp.where(weights > 0, ordered_cumsum(weights), 0))
    return jnp.where(reached < jnp.minimum(reached[-1], 1), reached, 1)[:-1]
