"""Wasserstein barycenters, and the V-posterior and WTD updates that are made of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from wqljax.checks import SUM_TOLERANCE, check_fractions, check_weights, is_traced
from wqljax.core.gaussian import Gaussian
from wqljax.core.numerics import ordered_cumsum, ordered_sum, safe_sqrt, weighted_square_sum
from wqljax.core.particles import Particles
from wqljax.core.posterior import AnyPosterior, check_one_state, check_posterior, check_same_family
from wqljax.pytrees import assemble


def barycenter(q: AnyPosterior, weights: Any) -> AnyPosterior:
    """The posterior that minimises Σᵢ weightsᵢ·W2²(·, q[i]), over the leading axis of `q`.

    Means and stds, or particles rank by rank, are averaged. Particles must share their weights:
    if they do not, the call raises, or under `jit` returns NaN.

    >>> centre = barycenter(Gaussian([0.0, 4.0], [1.0, 3.0]), [0.75, 0.25])
    >>> float(centre.mean), float(centre.std)
    (1.0, 1.5)
    """
    check_posterior(q)
    shares = jnp.asarray(weights, _dtype(q))
    if not q.shape or shares.shape != q.shape[:1]:
        raise ValueError(
            f"expected one weight per posterior along the leading axis of {list(q.shape)}, "
            f"got weights of shape {list(shares.shape)}"
        )
    check_weights("barycenter weights", shares, axis=0)

    def average(x: Array) -> Array:
        return ordered_sum(shares.reshape(-1, *[1] * (x.ndim - 1)) * x)

    if isinstance(q, Particles):
        first = None if q._weights is None else q._weights[0]
        return _with_shared_weights(average(q.values), first, q)
    return jax.tree.map(average, q)


def v_posterior(q: AnyPosterior, policy: Any) -> AnyPosterior:
    """The barycenter of one state's Q-posteriors, weighted by the policy's probabilities."""
    check_one_state(q)
    return barycenter(q, policy)


def wtd_target(v_next: AnyPosterior, reward: ArrayLike, discount: ArrayLike) -> AnyPosterior:
    """reward + discount·V(s′). Pass a discount of 0 when s′ is terminal. Stops no gradient."""
    check_fractions("discount", discount)
    reward, discount = (jnp.asarray(x, _dtype(v_next)) for x in (reward, discount))
    if isinstance(v_next, Particles):
        values = reward[..., None] + discount[..., None] * v_next.values
        return _with_weights(values, v_next._weights)
    return _gaussian(reward + discount * v_next.mean, discount * v_next.std)


def wtd_update(
    q: AnyPosterior,
    v_next: AnyPosterior,
    reward: ArrayLike,
    discount: ArrayLike,
    step_size: ArrayLike,
) -> AnyPosterior:
    """The barycenter of `q`, weight 1 - step_size, and `wtd_target(...)`, weight step_size.

    >>> new = wtd_update(Gaussian(0.0, 4.0), Gaussian(2.0, 4.0), 1.0, 0.5, step_size=0.25)
    >>> float(new.mean), float(new.std)
    (0.5, 3.5)
    """
    check_same_family(q, v_next)
    check_fractions("step_size", step_size)
    return _combine(_mix, q, wtd_target(v_next, reward, discount), step_size, "v_next")


def mwtd_update(
    inner: AnyPosterior,
    v_next: AnyPosterior,
    reward: ArrayLike,
    discount: ArrayLike,
    step_size: ArrayLike,
    bonus: AnyPosterior,
    bonus_weight: ArrayLike,
) -> tuple[AnyPosterior, AnyPosterior]:
    """Modified WTD: `inner` after `wtd_update`, and that plus bonus_weight·bonus.

    Keep the first for the next update; act on the second, and form `v_next` from it. `bonus` has
    mean 0. Quantile functions add, so stds add, not variances.

    >>> old, bonus = Gaussian(0.0, 4.0), Gaussian(0.0, 3.0)
    >>> inner, total = mwtd_update(old, Gaussian(2.0, 4.0), 1.0, 0.5, 0.25, bonus, 0.5)
    >>> float(inner.std), float(total.mean), float(total.std)
    (3.5, 0.5, 5.0)
    """
    check_same_family(inner, bonus)
    if not is_traced(bonus) and np.any(abs(bonus.mean) > SUM_TOLERANCE * bonus.std):
        raise ValueError(f"bonus must have mean 0, got {bonus.mean}")
    if not is_traced(bonus_weight) and not np.all(np.asarray(bonus_weight) >= 0):
        raise ValueError(f"bonus_weight must not be negative or NaN, got {bonus_weight}")
    inner = wtd_update(inner, v_next, reward, discount, step_size)
    return inner, _combine(lambda x, y, beta: x + beta * y, inner, bonus, bonus_weight, "bonus")


def _combine(
    rule: Callable[[Array, Array, Array], Array], q: Any, other: Any, weight: Any, name: str
) -> Any:
    """`rule(x, y, weight)` of the means and of the stds, or of the particles rank by rank."""
    weight = jnp.asarray(weight, _dtype(q))
    if isinstance(q, Gaussian):
        return _gaussian(rule(q.mean, other.mean, weight), rule(q.std, other.std, weight))
    if q.num_particles != other.num_particles:
        raise ValueError(
            f"q has {q.num_particles} particles and {name} has {other.num_particles}; "
            "a barycenter needs the same number"
        )
    return _with_shared_weights(rule(q.values, other.values, weight[..., None]), q._weights, other)


def _mix(old: Array, target: Array, step: Array) -> Array:
    # Unlike old + step·(target - old), this form keeps order and sign under rounding.
    return (1 - step) * old + step * target


def _dtype(q: Any) -> Any:
    return jax.tree.leaves(q)[0].dtype


def _gaussian(mean: Array, std: Array) -> Any:
    mean, std = jnp.broadcast_arrays(mean, std)
    return assemble(Gaussian, mean=mean, std=std)


def _with_weights(values: Array, weights: Array | None) -> Any:
    weights = None if weights is None else jnp.broadcast_to(weights, values.shape)
    return assemble(Particles, values=values, _weights=weights)


def _with_shared_weights(values: Array, weights: Array | None, others: Particles) -> Any:
    if weights is None and others._weights is None:
        return _with_weights(values, None)
    own = 1 / others.num_particles if weights is None else weights
    shared = jnp.all(jnp.abs(others.weights - own) <= SUM_TOLERANCE)
    if not is_traced(shared) and not shared:
        raise ValueError("the particles of a barycenter must share their weights")
    return _with_weights(jnp.where(shared, values, jnp.nan), weights)


# MERGED: The 2-Wasserstein distance between posteriors of one family.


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
