import jax
import numpy as np
import pytest
import scipy.stats

import wqljax as wq
from wqljax.deep.spec import OneHot, decode

deep = wq.deep


def drawn(sampler, replayed, **bounds):
    """Synthetic observations from 500 keys, as [500, *replayed.shape]."""
    spec = deep.Spec(observation_shape=replayed.shape[1:], num_actions=2, **bounds)
    regularizer, keys = (
        deep.PriorPull(observations=sampler),
        jax.random.split(jax.random.key(0), 500),
    )
    return np.asarray(
        jax.jit(jax.vmap(lambda key: decode(regularizer.draw(key, spec, replayed))))(keys)
    )


@pytest.mark.parametrize("sampler", ["scrambled", "one_hot"])
def test_one_hot_observations_cover_every_cell_evenly(sampler):
    first_cell = np.tile(np.eye(1, 12, dtype=np.float32), (4, 1)).reshape(4, 3, 4)
    cells = drawn(sampler, first_cell, low=0, high=1).reshape(-1, 12)
    np.testing.assert_array_equal(np.sort(cells), np.tile(np.eye(12)[-1], (len(cells), 1)))
    assert scipy.stats.chisquare(cells.sum(0, dtype=float)).pvalue > 0.001


def test_scrambling_indices_is_scrambling_their_observations():
    index = np.array([0, 11, 12, 5])
    spec = deep.Spec(observation_shape=(3, 4), num_actions=2, low=0, high=1)
    draw = jax.jit(lambda x: decode(deep.PriorPull(count=3).draw(jax.random.key(1), spec, x)))
    expected = draw(np.eye(13, 12)[index].reshape(4, 3, 4))
    assert expected.sum((1, 2)).tolist() == [1, 1, 0]
    np.testing.assert_array_equal(draw(OneHot(index=index, shape=(3, 4))), expected)


@pytest.mark.parametrize("sampler", ["scrambled", "uniform"])
def test_features_fill_their_range_and_an_infinite_bound_follows_the_batch(sampler):
    replayed, largest = np.array([[0.1, 4], [0.2, 6]], np.float32), np.finfo(np.float32).max
    points = drawn(sampler, replayed, low=[-1, -largest], high=[3, np.inf])[:, 0]
    for feature, (low, width) in enumerate([(-1, 4), (2, 6)]):
        assert scipy.stats.kstest(points[:, feature], "uniform", (low, width)).pvalue > 0.001
    assert abs(np.corrcoef(points.T)[0, 1]) < 0.15
