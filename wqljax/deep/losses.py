"""The deep agents' losses, each for one transition. `jax.vmap` makes a batch.

`discount` is 0 where the next state is terminal. No gradient flows into a target. With `huber`,
an error e costs e²/2 up to that size and grows linearly beyond it; without, it costs e².
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from wqljax.checks import check_choice, check_index
from wqljax.core.gaussian import Gaussian
from wqljax.core.numerics import as_floats
from wqljax.core.particles import Particles
from wqljax.core.policies import mean_policy, optimistic_policy, posterior_policy
from wqljax.core.posterior import AnyPosterior, check_one_state, check_same_family
from wqljax.core.wtd import v_posterior, wasserstein_squared, wtd_target

ESTIMATORS = ("mean", "optimistic", "posterior")
# Up to this many particles, counting ranks is several times quicker than XLA's sort on a CPU.
_FEW_PARTICLES = 32


def particle_dqn_loss(
    heads: ArrayLike,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    next_heads: ArrayLike,
    *,
    estimator: str = "optimistic",
    delta: ArrayLike = 0.1,
    huber: ArrayLike | None = None,
) -> Array:
    """W2² from Q(s, a) to reward + discount·V(s′): the mean over ranks of the squared error.

    `heads` are the online network's outputs at s, and `next_heads` the target network's at s′.
    Both are [actions, particles], in any order. `estimator` is the policy that forms V(s′).

    >>> heads, next_heads = [[3.0, 1.0], [0.0, 0.0]], [[0.0, 4.0], [3.0, 3.0]]
    >>> float(particle_dqn_loss(heads, 0, 1.0, 0.5, next_heads, estimator="mean"))
    1.25
    """
    online, after = _checked(action, 2, "[actions, particles]", heads, next_heads)
    q = sort_heads(online[action])
    target = _target(sort_heads(lax.stop_gradient(after)), reward, discount, estimator, delta)
    if huber is None:
        return wasserstein_squared(q, target)
    return _cost(q.values - target.values, huber).mean()


def gaussian_dqn_loss(
    q: Gaussian,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    q_next: Gaussian,
    *,
    estimator: str = "optimistic",
    delta: ArrayLike = 0.1,
    huber: ArrayLike | None = None,
) -> Array:
    """W2² from Q(s, a) to reward + discount·V(s′), which is Δmean² + Δstd².

    `q` is the online network's posteriors [actions] at s, and `q_next` the target's at s′.

    >>> q, q_next = Gaussian([1.0, 0.0], [2.0, 0.0]), Gaussian([4.0, 0.0], [2.0, 0.0])
    >>> float(gaussian_dqn_loss(q, 0, 1.0, 0.5, q_next))
    5.0
    """
    check_one_state(q)
    check_same_family(q, q_next)
    _checked(action, 1, "[actions]", q.mean, q_next.mean)
    taken, target = q[action], _target(q_next, reward, discount, estimator, delta)
    if huber is None:
        return wasserstein_squared(taken, target)
    return _cost(taken.mean - target.mean, huber) + _cost(taken.std - target.std, huber)


def double_dqn_loss(
    q: ArrayLike,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    q_next_target: ArrayLike,
    q_next_online: ArrayLike,
    *,
    huber: ArrayLike | None = None,
) -> Array:
    """The online network picks the next action, and the target network values it. All [actions].

    >>> float(double_dqn_loss([1.0, 0.0], 0, 1.0, 0.5, [2.0, 8.0], [5.0, 3.0]))
    1.0
    """
    values, valuer, picker = _checked(action, 1, "[actions]", q, q_next_target, q_next_online)
    v_next = v_posterior(Gaussian(valuer, 0.0), mean_policy(Gaussian(picker, 0.0)))
    target = lax.stop_gradient(wtd_target(v_next, reward, discount).mean)
    return _cost(values[action] - target, huber)


def bootstrapped_dqn_loss(
    heads: ArrayLike,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    next_target_heads: ArrayLike,
    next_online_heads: ArrayLike,
    *,
    huber: ArrayLike | None = None,
) -> Array:
    """The sum over heads of each one's own `double_dqn_loss`. All [actions, heads]."""
    arrays = _checked(action, 2, "[actions, heads]", heads, next_target_heads, next_online_heads)

    def one_head(q: Array, target: Array, online: Array) -> Array:
        return double_dqn_loss(q, action, reward, discount, target, online, huber=huber)

    return jax.vmap(one_head, in_axes=1)(*arrays).sum()


def sort_heads(heads: Array) -> Particles:
    """A network's outputs [..., heads] as particles. A rank's gradient goes to the head there."""
    count = heads.shape[-1]
    if count > _FEW_PARTICLES:
        return Particles.from_unsorted(heads)
    own, other, places = heads[..., :, None], heads[..., None, :], jnp.arange(count)
    ranks = jnp.where(places < places[:, None], other <= own, other < own).sum(-1)
    return Particles(jnp.where(ranks[..., None, :] == places[:, None], other, 0).sum(-1))


def _target(
    q_next: AnyPosterior, reward: ArrayLike, discount: ArrayLike, estimator: str, delta: ArrayLike
) -> AnyPosterior:
    check_choice("estimator", estimator, ESTIMATORS)
    q_next = lax.stop_gradient(q_next)
    if estimator == "optimistic":
        policy = optimistic_policy(q_next, delta)
    else:
        policy = mean_policy(q_next) if estimator == "mean" else posterior_policy(q_next)
    return lax.stop_gradient(wtd_target(v_posterior(q_next, policy), reward, discount))


def _cost(error: Array, huber: ArrayLike | None) -> Array:
    return error**2 if huber is None else optax.losses.huber_loss(error, delta=huber)


def _checked(action: ArrayLike, ndim: int, axes: str, *values: ArrayLike) -> list[Array]:
    arrays = as_floats(*values)
    if arrays[0].ndim != ndim or any(x.shape != arrays[0].shape for x in arrays):
        raise ValueError(
            f"expected one transition's values, all of one shape {axes}, got "
            f"{', '.join(str(list(x.shape)) for x in arrays)}; use jax.vmap for a batch"
        )
    check_index("action", action, len(arrays[0]))
    return arrays
