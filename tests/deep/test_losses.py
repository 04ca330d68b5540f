import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import wqljax as wq
from wqljax.deep.networks import sort_heads

deep = wq.deep
# The taken action's heads are out of order: 5 holds rank 2, and 1 holds rank 1.
HEADS = jnp.array([[9.0, 9.0], [5.0, 1.0]])
# Action 0 has the higher top, and action 1 the higher mean. A draw of 0 wins half the time.
NEXT_HEADS = jnp.array([[8.0, 0.0], [4.0, 6.0]])


def with_gradients(loss, *arguments, **options):
    """The loss, and its gradients in the online outputs and in each array of the target."""
    arrays = (0, *range(4, len(arguments)))
    return jax.jit(jax.value_and_grad(lambda *x: loss(*x, **options), arrays))(*arguments)


@pytest.mark.parametrize(
    ("options", "loss", "gradient"),
    [
        # V = (0, 8), so the targets are (1, 5) and nothing is left to learn.
        ({"estimator": "optimistic"}, 0.0, [0, 0]),
        # V = (4, 6), targets (3, 4), errors (-2, 1).
        ({"estimator": "mean"}, 2.5, [1, -2]),
        # At the median the lower particle decides, which picks action 1 too.
        ({"estimator": "optimistic", "delta": 0.5}, 2.5, [1, -2]),
        # V = (2, 7), targets (2, 4.5), errors (-1, 0.5).
        ({"estimator": "posterior"}, 0.625, [0.5, -1]),
        # Errors (-2, 1) cost 1.5 and 0.5.
        ({"estimator": "mean", "huber": 1.0}, 1.0, [0.5, -0.5]),
    ],
)
@pytest.mark.backend
def test_particle_loss_by_hand(options, loss, gradient):
    value, (online, target) = with_gradients(
        deep.particle_dqn_loss, HEADS, 1, 1.0, 0.5, NEXT_HEADS, **options
    )
    assert value == pytest.approx(loss, abs=1e-6)
    np.testing.assert_allclose(online, [[0, 0], gradient], atol=1e-6)
    assert not target.any()


WIN = scipy.stats.norm.cdf(-2 / 5)


@pytest.mark.parametrize(
    ("options", "v_next", "tolerance"),
    [
        ({"estimator": "mean"}, (4, 0), 1e-6),
        ({"estimator": "optimistic"}, (2, 5), 1e-6),
        ({"estimator": "posterior"}, (4 - 2 * WIN, 5 * WIN), 0.03),
    ],
)
@pytest.mark.backend
def test_gaussian_loss_by_hand(options, v_next, tolerance):
    q, q_next = wq.Gaussian([9.0, 1.0], [9.0, 2.0]), wq.Gaussian([2.0, 4.0], [5.0, 0.0])
    value, (online, target) = with_gradients(
        deep.gaussian_dqn_loss, q, 1, 1.0, 0.5, q_next, **options
    )
    errors = np.array([1 - (1 + v_next[0] / 2), 2 - v_next[1] / 2])
    assert value == pytest.approx((errors**2).sum(), abs=tolerance)
    np.testing.assert_allclose(
        [online.mean, online.std], np.outer(2 * errors, [0, 1]), atol=tolerance
    )
    assert not np.any([target.mean, target.std])


def test_gaussian_huber_loss_by_hand():
    # The errors are -3 in the mean and 0.5 in the std.
    q, q_next = wq.Gaussian([0.0], [1.5]), wq.Gaussian([4.0], [2.0])
    value, (online, _) = with_gradients(deep.gaussian_dqn_loss, q, 0, 1.0, 0.5, q_next, huber=1.0)
    assert (value, online.mean, online.std) == (2.625, -1, 0.5)


@pytest.mark.parametrize(
    ("next_online", "discount", "error"),
    [([5.0, 3.0], 0.5, 2), ([3.0, 5.0], 0.5, -1), ([3.0, 3.0], 0.5, 0.5), ([3.0, 5.0], 0.0, 3)],
)
def test_double_dqn_loss_by_hand(next_online, discount, error):
    q, next_target = jnp.array([4.0, 9.0]), jnp.array([2.0, 8.0])
    value, (online, *others) = with_gradients(
        deep.double_dqn_loss, q, 0, 1.0, discount, next_target, jnp.array(next_online)
    )
    assert value == error**2
    assert online.tolist() == [2 * error, 0]
    assert not np.any(others)


def test_bootstrapped_loss_sums_each_heads_own():
    # Head 0 picks action 1, worth 4, and head 1 picks action 0, worth 0. The errors are 2 and 0.5.
    next_online, heads = jnp.array([[0.0, 1.0], [1.0, 0.0]]), jnp.array([[9.0, 9.0], [5.0, 1.5]])
    value, (online, *others) = with_gradients(
        deep.bootstrapped_dqn_loss, heads, 1, 1.0, 0.5, NEXT_HEADS, next_online
    )
    assert value == 4.25
    assert online.tolist() == [[0, 0], [4, 1]]
    assert not np.any(others)


@pytest.mark.parametrize("estimator", ["mean", "optimistic", "posterior"])
def test_one_particle_is_dqn(estimator):
    random = np.random.default_rng(0)
    q, q_next = random.normal(size=(2, 50, 4, 1)).astype(np.float32)
    actions, rewards, discounts = random.integers(4, size=50), *random.random((2, 50))
    loss = jax.value_and_grad(lambda *x: deep.particle_dqn_loss(*x, estimator=estimator))
    values, gradients = jax.jit(jax.vmap(loss))(q, actions, rewards, discounts, q_next)
    errors = q[np.arange(50), actions, 0] - rewards - discounts * q_next.max((1, 2))
    np.testing.assert_allclose(values, errors**2, atol=1e-4)
    np.testing.assert_allclose(
        gradients[..., 0], 2 * errors[:, None] * np.eye(4)[actions], atol=1e-5
    )


@pytest.mark.parametrize("count", [1, 10, 40])
def test_heads_sort_as_numpy_does_with_ties(count):
    heads = np.random.default_rng(count).integers(-4, 4, (30, 3, count)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(sort_heads)(heads).values, np.sort(heads))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((HEADS[None], 0, 0, 0, HEADS[None]), {}, "use jax.vmap"),
        ((HEADS, 2, 0, 0, HEADS), {}, "action must be one integer from 0 to 1"),
        ((HEADS, 0, 0, 0, HEADS), {"estimator": "meen"}, "did you mean 'mean'"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        deep.particle_dqn_loss(*arguments, **options)
