"""Every pure function under jit, vmap and grad, in both precisions, on degenerate posteriors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import wqljax as wq
from tests.support import quick_jit

# One state a row: ordinary, no spread, all tied, tied with no spread, large, nearly decayed.
CENTRES = np.array([[1, -2, 3], [1, -2, 3], [2, 2, 2], [0, 0, 0], [1e6, 1e6, -1e6], [0, 0, 0]])
SPREADS = np.array([[4, 1, 2], [0, 0, 0], [1, 1, 1], [0, 0, 0], [0, 1e6, 1], [1e-30, 1e-15, 0]])
MASK = np.array([True, True, False])
WEIGHTS = np.array([0.75, 0, 0.25])

pytestmark = [
    pytest.mark.parametrize("family", ["gaussian", "particles", "weighted"]),
    pytest.mark.parametrize("dtype", ["float32", "float64"]),
]


def every_function(family, centres, spreads, fraction):
    """Every output for one state. `fraction` serves as every hyperparameter in (0, 1)."""
    key = jax.random.key(0)
    if family == "gaussian":
        q, prior = wq.Gaussian(centres, spreads), wq.Gaussian.prior(centres, centres + spreads)
    else:
        values = centres[:, None] + jnp.stack([spreads, -spreads, 0 * spreads], axis=-1)
        weights = jnp.stack([fraction, 1 - fraction, 0 * fraction])
        q = wq.Particles.from_unsorted(values, weights if family == "weighted" else None)
        prior = wq.Particles.prior(centres, centres + spreads, 3)
    # Tied particles sort in their given order, so only a copy is sure to share its weights.
    copies = jax.tree.map(lambda leaf: jnp.stack([leaf[0]] * 3), q)
    policy = wq.posterior_policy(q, MASK)
    v = wq.v_posterior(copies, policy)
    return {
        "prior": prior,
        "mean": q.mean,
        "std": q.std,
        "quantile": q.quantile(fraction),
        "sample": q.sample(key),
        "wasserstein": wq.wasserstein(q, q[0]),
        "wasserstein_squared": wq.wasserstein_squared(q, prior),
        "barycenter": wq.barycenter(copies, WEIGHTS),
        "mean_policy": wq.mean_policy(q),
        "optimistic_policy": wq.optimistic_policy(q, fraction, MASK),
        "posterior_policy": policy,
        "random_argmax": centres[wq.random_argmax(key, q.mean)],
        "v_posterior": v,
        "wtd_target": wq.wtd_target(v, centres[1], fraction),
        "wtd_update": wq.wtd_update(q[0], v, centres[1], fraction, fraction),
    }


def states(dtype):
    return CENTRES.astype(dtype), SPREADS.astype(dtype), np.full(len(CENTRES), 0.25, dtype)


@functools.cache
def outputs_and_gradients(family, dtype):
    """One compilation for all states and functions."""

    def one_state(*inputs):
        outputs, pull_back = jax.vjp(functools.partial(every_function, family), *inputs)
        leaves, tree = jax.tree.flatten(outputs)
        # Unequal, since a policy's plain sum is constant.
        ramps = [
            np.arange(1, leaf.size + 1, dtype=leaf.dtype).reshape(leaf.shape) for leaf in leaves
        ]
        return outputs, pull_back(tree.unflatten(ramps))

    with jax.enable_x64(dtype == "float64"):
        return jax.device_get(quick_jit(jax.vmap(one_state))(*states(dtype)))


def named_leaves(tree):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def test_outputs_are_finite_and_keep_their_precision(family, dtype):
    outputs, _ = outputs_and_gradients(family, dtype)
    for name, leaf in named_leaves(outputs).items():
        assert leaf.dtype == dtype, name
        assert np.isfinite(leaf).all(), name


def test_gradients_are_finite_at_ties_and_at_std_zero(family, dtype):
    _, gradients = outputs_and_gradients(family, dtype)
    for gradient in gradients:
        assert gradient.dtype == dtype
        assert np.isfinite(gradient).all()
        assert np.any(gradient != 0)


def test_a_batch_gives_what_each_state_gives_alone(family, dtype):
    batch = named_leaves(outputs_and_gradients(family, dtype)[0])
    with jax.enable_x64(dtype == "float64"):
        alone = quick_jit(functools.partial(every_function, family))
        for row, state in enumerate(zip(*states(dtype), strict=True)):
            for name, leaf in named_leaves(jax.device_get(alone(*state))).items():
                assert_allclose(leaf, batch[name][row], 8 * np.finfo(dtype).eps, err_msg=name)


def test_enabling_float64_promotes_only_what_is_float64_already(family, dtype):
    with jax.enable_x64(True):
        batched = jax.vmap(functools.partial(every_function, family))
        shapes = named_leaves(jax.eval_shape(batched, *states(dtype)))
    assert [name for name, leaf in shapes.items() if leaf.dtype != dtype] == []
