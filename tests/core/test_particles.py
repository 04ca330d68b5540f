import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import wqljax as wq
from tests.support import quick_jit

KEY = jax.random.key(0)
moments = jax.jit(lambda q: (q.mean, q.std))
quantile = jax.jit(wq.Particles.quantile)
upper_bound = jax.jit(wq.Particles.upper_bound)


def draws(q, count=20_000):
    return np.asarray(quick_jit(lambda key: jax.vmap(q.sample)(jax.random.split(key, count)))(KEY))


def test_weights_are_equal_unless_given():
    q = wq.Particles([[0, 1, 2, 5]] * 3)
    assert (q.shape, q.num_particles, q.values.dtype) == ((3,), 4, np.float32)
    assert q.weights.tolist() == [[0.25] * 4] * 3


def test_given_weights_take_the_shape_of_the_values():
    assert wq.Particles([[0, 1], [2, 3]], [0.25, 0.75]).weights.tolist() == [[0.25, 0.75]] * 2


@pytest.mark.parametrize(
    ("values", "weights", "mean", "variance"),
    [
        ([1, 3, 8], None, 4, (9 + 1 + 16) / 3),
        ([0, 2, 6], [0.5, 0.25, 0.25], 2, 0.5 * 4 + 0.25 * 16),
        ([999_999, 1_000_000, 1_000_001], None, 1e6, 2 / 3),
        ([5], None, 5, 0),
    ],
    ids=["equal", "unequal", "large", "single"],
)
def test_mean_and_std_on_paper(values, weights, mean, variance):
    assert_allclose(moments(wq.Particles(values, weights)), [mean, np.sqrt(variance)], rtol=1e-6)


@pytest.mark.parametrize("far", [1e3, 1e12, 1e30])
@pytest.mark.usefixtures("default_xla")
def test_particles_of_weight_zero_change_neither_mean_nor_std(far):
    q = wq.Particles([-far, 1, 6, far], [0, 0.8, 0.2, 0])
    assert_allclose(moments(q), [2, 2], rtol=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.usefixtures("default_xla")
def test_a_point_mass_has_exactly_its_own_mean_and_std_zero(weighted):
    random = np.random.default_rng(0)
    points = random.normal(0, 1e4, 200).astype(np.float32)
    weights = random.dirichlet(np.ones(7), 200) if weighted else None
    mean, std = moments(wq.Particles(np.repeat(points[:, None], 7, axis=1), weights))
    assert_array_equal(mean, points)
    assert_array_equal(std, 0)


@pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])
@pytest.mark.parametrize("weights", [None, [0.05] * 20], ids=["implied", "given"])
@pytest.mark.usefixtures("default_xla")
def test_the_ninth_decile_of_twenty_particles_is_the_eighteenth(weights, x64):
    with jax.enable_x64(x64):
        q = wq.Particles(np.arange(1.0, 21), weights)
        assert quantile(q, 0.9) == 18
        assert upper_bound(q, 0.1) == 18
        assert quantile(q, 0.9001) == 19


@pytest.mark.parametrize("given", [False, True], ids=["implied", "given"])
@pytest.mark.parametrize("count", [7, 100])
@pytest.mark.usefixtures("default_xla")
def test_rounding_never_moves_a_quantile_off_its_particle(count, given):
    ranks = np.arange(1, count + 1)
    q = wq.Particles(ranks, np.full(count, 1 / count) if given else None)
    assert_array_equal(quantile(q, ranks / count), ranks)
    assert_array_equal(quantile(q, (ranks - 0.99) / count), ranks)
    assert_array_equal(upper_bound(q, 1 - ranks / count), ranks)


@pytest.mark.usefixtures("default_xla")
def test_a_quantile_is_the_first_particle_whose_cumulative_weight_reaches_it():
    q = wq.Particles([-99, 1, 2, 3, 4, 99], [0, 0.5, 0, 0.125, 0.375, 0])
    levels = np.array([1e-6, 0.5, 0.501, 0.625, 0.626, 1])
    assert quantile(q, levels).tolist() == [1, 1, 3, 3, 4, 4]


def test_levels_broadcast_against_leading_axes():
    q = wq.Particles([[1, 2, 3, 4], [10, 20, 30, 40]])
    assert quantile(q, np.array([[0], [0.6], [1]])).tolist() == [[1, 10], [3, 30], [4, 40]]


@pytest.mark.parametrize("weights", [None, [0.6, 0.1, 0.3]], ids=["equal", "unequal"])
def test_each_posterior_draws_by_weight_and_independently(weights):
    first, second = draws(wq.Particles([[0, 1, 2]] * 2, weights)).astype(int).T
    counts = np.bincount(3 * first + second, minlength=9)
    chances = weights or [1 / 3] * 3
    assert stats.chisquare(counts, len(first) * np.outer(chances, chances).ravel()).pvalue > 1e-4


def test_a_particle_of_weight_zero_is_never_drawn():
    assert set(draws(wq.Particles([0, 1, 2, 3, 4], [0, 0.3, 0, 0.7, 0])).tolist()) == {1, 3}


def test_the_prior_is_evenly_spaced_with_both_ends():
    assert wq.Particles.prior(-2, 6, 5).values.tolist() == [-2, 0, 2, 4, 6]
    assert wq.Particles.prior(3, 3, 5).values.tolist() == [3] * 5


def test_a_prior_of_one_particle_lies_midway():
    assert wq.Particles.prior(-2, 6, 1).values.tolist() == [2]


@pytest.mark.usefixtures("default_xla")
def test_any_prior_is_sorted_and_hits_its_ends_exactly():
    random = np.random.default_rng(1)
    low = random.normal(0, 100, 500).astype(np.float32)
    high = low + (10 ** random.uniform(-6, 6, 500)).astype(np.float32)
    values = np.asarray(jax.jit(wq.Particles.prior, static_argnums=2)(low, high, 20).values)
    assert_array_equal(values[:, 0], low)
    assert_array_equal(values[:, -1], high)
    assert np.all(np.diff(values) >= 0)


def test_from_unsorted_sorts_each_row_and_carries_the_weights_along():
    values = [[3, 1, 2], [5, 6, 4]]
    q = wq.Particles.from_unsorted(values, [0.5, 0.125, 0.375])
    assert q.values.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert q.weights.tolist() == [[0.125, 0.375, 0.5], [0.375, 0.5, 0.125]]
    assert wq.Particles.from_unsorted(values).values.tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("index", [1, -1, (0, 2), np.s_[:, 1:], np.s_[..., 0], np.array([1, 1, 0])])
def test_indexing_reaches_only_the_leading_axes(index):
    low = np.arange(6.0).reshape(2, 3)
    weights = np.stack([low / 8, 1 - low / 8], axis=-1)
    part = wq.Particles(np.stack([low, low + 10], axis=-1), weights)[index]
    assert part.shape == low[index].shape
    assert_array_equal(part.values, np.stack([low[index], low[index] + 10], axis=-1))
    assert_array_equal(part.weights[..., 0], low[index] / 8)


def test_indexing_a_single_posterior_is_refused():
    with pytest.raises(IndexError, match=r"[Tt]oo many indices"):
        wq.Particles([1, 2, 3])[0]


def test_iteration_ends_with_the_leading_axis():
    q = wq.Particles([[1, 2, 3], [4, 5, 6]])
    assert len(q) == 2
    assert [one.values.tolist() for one in q] == [[1, 2, 3], [4, 5, 6]]


def test_unsorted_values_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"must be sorted: use Particles\.from_unsorted"):
        wq.Particles([[1, 2], [4, 3]])


@pytest.mark.parametrize("make", [wq.Particles, wq.Particles.from_unsorted])
@pytest.mark.parametrize(
    ("values", "weights", "message"),
    [
        (1, None, r"need a last axis of particles, got shape \(\)"),
        ([], None, r"need a last axis of particles, got shape \(0,\)"),
        ([1, 2, 3], [0.5, 0.5], r"weights of shape \(2,\) do not fit values of shape \(3,\)"),
        ([1, 2], [1.5, -0.5], r"must not be negative or NaN, got -0\.5"),
        ([1, 2], [np.nan, 1], "must not be negative or NaN, got nan"),
        ([[1, 2]] * 2, [[0.5, 0.5], [0.5, 0.25]], r"must sum to 1, got a sum of 0\.75"),
    ],
)
def test_bad_values_or_weights_are_refused_by_name(make, values, weights, message):
    with pytest.raises(ValueError, match=message):
        make(values, weights)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 1, 5), r"q_min \(2\) is above q_max \(1\)"),
        ((0, 1, 0), "number of particles must be at least 1, got 0"),
        ((0, 1, 2.5), r"number of particles must be a whole number, got 2\.5"),
    ],
)
def test_a_bad_prior_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        wq.Particles.prior(*arguments)
