import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import wqljax as wq
from tests.support import quick_jit

squared = quick_jit(wq.wasserstein_squared)
distance = quick_jit(wq.wasserstein)
CASES, GRID = 100, 420


def random_particles(random, count, weighted):
    """Particles, and their quantile functions on a grid that every cumulative weight lies on."""
    values = np.sort(random.normal(0, 3, (CASES, count)))
    cells = np.full((CASES, count), GRID // count)
    if weighted:
        # Sparse shares, so that many weights are 0.
        cells = random.multinomial(GRID, random.dirichlet(np.full(count, 0.3), CASES))
    quantiles = np.array([np.repeat(*row) for row in zip(values, cells, strict=True)])
    return wq.Particles(values, cells / GRID if weighted else None), quantiles


def test_gaussians_on_paper():
    p, q = wq.Gaussian(1, 6), wq.Gaussian(-2, 2)
    assert squared(p, q) == 3**2 + 4**2
    assert distance(p, q) == 5


def test_the_gaussian_closed_form_is_the_quantile_integral():
    first, second = stats.norm(1.5, 0.3), stats.norm(-2, 4)
    levels = (np.arange(1_000_000) + 0.5) / 1_000_000
    expected = integrate.trapezoid((first.ppf(levels) - second.ppf(levels)) ** 2, levels)
    assert_allclose(squared(wq.Gaussian(1.5, 0.3), wq.Gaussian(-2, 4)), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("p", "q", "expected"),
    [
        (([0, 1, 5], None), ([1, 3, 3], None), (1 + 4 + 4) / 3),
        (([0, 4], [0.75, 0.25]), ([1, 7], [0.75, 0.25]), 0.75 * 1 + 0.25 * 9),
        (([0, 4], [0.75, 0.25]), ([0, 4], [0.25, 0.75]), 0.5 * 16),
        (([0, 6], None), ([0, 2, 6], None), (4 + 16) / 6),
        (([1], None), ([0, 4], [0.75, 0.25]), 0.75 * 1 + 0.25 * 9),
    ],
    ids=["equal weights", "shared weights", "moved mass", "two against three", "a point"],
)
def test_particles_on_paper(p, q, expected):
    assert_allclose(squared(wq.Particles(*p), wq.Particles(*q)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("first", "second"),
    [((5, False), (5, False)), ((4, False), (7, False)), ((6, True), (3, False)), ((7, True),) * 2],
    ids=["same count", "other counts", "one weighted", "both weighted"],
)
def test_particles_match_the_quantile_integral(first, second):
    random = np.random.default_rng(0)
    p, p_quantiles = random_particles(random, *first)
    q, q_quantiles = random_particles(random, *second)
    expected = np.mean((p_quantiles - q_quantiles) ** 2, axis=1)
    assert_allclose(squared(p, q), expected, rtol=1e-4)


def test_weighted_particles_are_at_distance_zero_from_themselves():
    q, _ = random_particles(np.random.default_rng(1), 7, weighted=True)
    assert_array_equal(squared(q, q), 0)


@pytest.mark.parametrize("far", [1e6, 1e12, 1e30])
def test_a_far_particle_of_weight_zero_adds_nothing(far):
    random = np.random.default_rng(2)
    values = np.sort(random.normal(0, 3, (CASES, 5)))
    # In float32 these sum to a little over or under 1, and the far particles must not get the rest.
    weights = random.dirichlet(np.ones(5), CASES)
    ends = ((0, 0), (1, 1))
    padded = wq.Particles(np.pad(values, ends, constant_values=(-far, far)), np.pad(weights, ends))
    origin = wq.Particles(np.zeros((CASES, 7)), random.dirichlet(np.ones(7), CASES))
    expected = np.sum(weights * values**2, axis=1)
    assert_allclose(squared(padded, origin), expected, rtol=1e-5)
    assert_allclose(squared(origin, padded), expected, rtol=1e-5)


def test_leading_axes_broadcast():
    expected = [[0, 1, 4], [1, 0, 1]]
    rows, columns = np.arange(2.0)[:, None], np.arange(3.0)
    assert_array_equal(squared(wq.Gaussian(rows, 1), wq.Gaussian(columns, 1)), expected)
    pairs = wq.Particles(np.stack([columns, columns], axis=-1))
    assert_array_equal(squared(wq.Particles(rows[..., None]), pairs), expected)


def test_the_gradient_of_the_square_on_paper():
    gradient = quick_jit(jax.grad(wq.wasserstein_squared))
    gaussian = gradient(wq.Gaussian(1, 6), wq.Gaussian(-2, 2))
    assert (gaussian.mean, gaussian.std) == (6, 8)
    particles = gradient(wq.Particles([0, 6]), wq.Particles([0, 2, 6]))
    assert_allclose(particles.values, [2 * -2 / 6, 2 * 4 / 6], rtol=1e-6)


@pytest.mark.parametrize("function", [wq.wasserstein, wq.wasserstein_squared])
def test_mixed_families_are_refused(function):
    with pytest.raises(TypeError, match="got Gaussian and Particles"):
        function(wq.Gaussian(0, 1), wq.Particles([0, 1]))
    with pytest.raises(TypeError, match="got float and float"):
        function(0.0, 1.0)
