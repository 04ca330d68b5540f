import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import wqljax as wq
from tests.support import quick_jit

KEY = jax.random.key(0)


def test_mean_and_std_broadcast_to_one_shape_of_floats():
    q = wq.Gaussian([[1], [2]], [0, 3, 4])
    assert q.shape == (2, 3)
    assert q.mean.dtype == q.std.dtype == np.float32
    assert q.mean.tolist() == [[1, 1, 1], [2, 2, 2]]
    assert q.std.tolist() == [[0, 3, 4], [0, 3, 4]]


def test_quantiles_match_scipy():
    mean, std = np.array([-3, 0, 50]), np.array([0.5, 1, 20])
    levels = np.array([[1e-6], [0.1], [0.5], [0.9], [0.999]])
    quantiles = quick_jit(wq.Gaussian.quantile)(wq.Gaussian(mean, std), levels)
    assert_allclose(quantiles, stats.norm.ppf(levels, mean, std), rtol=1e-5, atol=1e-6)


def test_the_extreme_quantiles_are_infinite_except_for_a_point_mass():
    quantiles = quick_jit(wq.Gaussian.quantile)(wq.Gaussian(7, [0, 1]), np.array([[0], [0.5], [1]]))
    assert quantiles.tolist() == [[7, -np.inf], [7, 7], [7, np.inf]]


def test_the_upper_bound_survives_a_delta_too_small_to_subtract_from_one():
    deltas = np.array([0.1, 1e-9, 1e-30])
    bounds = quick_jit(wq.Gaussian.upper_bound)(wq.Gaussian(2, 3), deltas)
    assert_allclose(bounds, stats.norm.isf(deltas, 2, 3), rtol=1e-5)


@pytest.fixture(scope="module")
def draws():
    q = wq.Gaussian([-5, 100, 7], [2, 0.5, 0])
    return np.asarray(quick_jit(lambda key: jax.vmap(q.sample)(jax.random.split(key, 20_000)))(KEY))


def test_draws_are_normal_with_the_given_mean_and_std(draws):
    assert stats.kstest(draws[:, 0], stats.norm(-5, 2).cdf).pvalue > 1e-4
    assert stats.kstest(draws[:, 1], stats.norm(100, 0.5).cdf).pvalue > 1e-4


def test_each_posterior_draws_independently(draws):
    assert stats.pearsonr(draws[:, 0], draws[:, 1]).pvalue > 1e-4


def test_a_point_mass_always_draws_its_mean(draws):
    assert_array_equal(draws[:, 2], 7)


def test_the_prior_has_the_moments_of_the_uniform_distribution():
    prior = wq.Gaussian.prior([-5, 0, 3], [25, 400, 3])
    assert prior.mean.tolist() == [10, 200, 3]
    assert_allclose(prior.std, [stats.uniform(-5, 30).std(), stats.uniform(0, 400).std(), 0], 1e-6)


@pytest.mark.parametrize("index", [1, -1, (0, 2), np.s_[:, 1:], np.s_[..., 0], np.array([1, 1, 0])])
def test_indexing_follows_numpy(index):
    mean = np.arange(6.0).reshape(2, 3)
    part = wq.Gaussian(mean, 10 + mean)[index]
    assert part.shape == mean[index].shape
    assert_array_equal(part.mean, mean[index])
    assert_array_equal(part.std, 10 + mean[index])


def test_iteration_ends_with_the_leading_axis():
    q = wq.Gaussian([1, 2, 3], [4, 5, 6])
    assert len(q) == 3
    assert [(float(one.mean), float(one.std)) for one in q] == [(1, 4), (2, 5), (3, 6)]


def test_a_tree_map_may_make_stds_negative_as_gradients_do():
    negated = jax.tree.map(np.negative, wq.Gaussian(1, 2))
    assert (negated.mean, negated.std) == (-1, -2)


def test_a_gaussian_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        wq.Gaussian(0, 1).std = -1


def test_a_negative_std_is_refused():
    with pytest.raises(ValueError, match=r"std must not be negative, got -0\.5"):
        wq.Gaussian([0, 0], [1, -0.5])


def test_a_reversed_prior_is_refused():
    with pytest.raises(ValueError, match=r"q_min \(2\) is above q_max \(1\)"):
        wq.Gaussian.prior(2, 1)
