import itertools
import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import wqljax as wq
from tests.support import quick_jit
from wqljax.core.particles import EvenParticles

# The accuracy that posterior_policy promises for Gaussians.
TOLERANCE = 5e-3
wins = quick_jit(jax.vmap(wq.posterior_policy))
# For the cases in which rounding decides the result.
optimised_wins = jax.jit(jax.vmap(wq.posterior_policy))
jacobians = quick_jit(jax.vmap(jax.jacrev(wq.posterior_policy)))


def enumerated_wins(values, weights, mask):
    """Go through every joint draw, and share each among its highest."""
    actions = np.arange(len(values))
    ranks = np.array(list(itertools.product(range(values.shape[1]), repeat=len(values))))
    draws = np.where(mask, values[actions, ranks], -np.inf)
    highest = draws == draws.max(axis=1, keepdims=True)
    return weights[actions, ranks].prod(axis=1) @ (highest / highest.sum(axis=1, keepdims=True))


def integrated_win(action, mean, std):
    """Adaptive quadrature over the action's own standard score, told where the others are."""
    is_other = np.arange(len(mean)) != action
    gaps, spreads = mean[action] - mean[is_other], std[is_other]
    wide = spreads > 0
    offsets, slopes = gaps[wide] / spreads[wide], std[action] / spreads[wide]
    gap_to_points = gaps[~wide].min(initial=np.inf)

    def beats_all(z):
        if gap_to_points + std[action] * z < 0:
            return 0.0
        return math.prod(special.ndtr(offsets + slopes * z).tolist())

    if std[action] == 0:
        return beats_all(0) / (1 + np.sum(~wide & (gaps == 0)))
    narrow = spreads < std[action] / 4
    bends = (np.outer([-5, 0, 5], spreads[narrow]) - gaps[narrow]) / std[action]
    points = np.unique(np.round(bends[np.abs(bends) < 7], 7))
    area, _ = integrate.quad(
        lambda z: math.exp(-z * z / 2) * beats_all(z), -7, 7, points=points, limit=500, epsabs=1e-7
    )
    return area / np.sqrt(2 * np.pi)


def integrated_wins(mean, std):
    chances = [integrated_win(action, mean, std) for action in range(len(mean))]
    assert sum(chances) == pytest.approx(1, abs=1e-5), "the reference itself is off"
    return np.array(chances)


def gaussians(mean, std):
    """The posteriors, and the numbers that they hold once rounded to float32."""
    q = wq.Gaussian(mean, std)
    return q, np.float64(q.mean), np.float64(q.std)


def padded_wins(mean, std):
    """Every batch is padded to one size, so that each number of actions is compiled once."""
    padded = (np.resize(np.float32(x), (60, np.shape(x)[1])) for x in (mean, std))
    return np.asarray(wins(wq.Gaussian(*padded)))[: len(mean)]


def assert_within_tolerance(found, mean, std):
    mean, std = np.float64(np.float32([mean, std]))
    expected = [integrated_wins(*case) for case in zip(mean, std, strict=True)]
    assert_allclose(found, expected, atol=TOLERANCE, rtol=0)


def two_actions():
    """Pairs up to 5 joint stds apart, at every scale and ratio of stds."""
    scores, ratios = np.linspace(-5, 5, 41), [0, 1e-6, 1e-3, 0.03, 0.1, 0.3, 0.6, 1]
    score, ratio, scale = np.array(list(itertools.product(scores, ratios, [1e-9, 1, 1e6]))).T
    mean = np.stack([score * np.hypot(1, ratio), 0 * score], axis=1) * scale[:, None]
    std = np.stack([scale, ratio * scale], axis=1)
    return np.concatenate([mean, mean]), np.concatenate([std, std[:, ::-1]])


@pytest.mark.backend
def test_particle_wins_on_paper():
    # Of the four joint draws the first action wins (1, 0), ties (1, 1) and (0, 0), and loses one.
    q = wq.Particles([[0, 1], [0, 1]], [[0.25, 0.75], [0.5, 0.5]])
    assert_allclose(quick_jit(wq.posterior_policy)(q), [0.375 + 0.1875 + 0.0625, 0.375], rtol=1e-6)


@pytest.mark.parametrize(
    ("actions", "count", "weighted"),
    # Above 64 particles, ranks come from a binary search.
    [(2, 1, False), (3, 5, False), (4, 3, True), (7, 2, True), (2, 65, False), (2, 65, True)],
)
def test_particle_wins_match_enumeration_with_ties_and_masks(actions, count, weighted):
    random = np.random.default_rng(0)
    shape = (40, actions, count)
    values = np.sort(random.integers(-2, 2 + count // 2, shape)).astype(float)
    weights = np.full(shape, 1 / count)
    if weighted:
        weights = random.multinomial(8, weights) / 8
    masks = random.random(shape[:2]) < 0.8
    masks[~masks.any(axis=1)] = True
    expected = [enumerated_wins(*case) for case in zip(values, weights, masks, strict=True)]
    with jax.enable_x64(True):
        found = wins(wq.Particles(values, weights if weighted else None), masks)
        assert_allclose(found, expected, atol=1e-13, rtol=0)


@pytest.mark.parametrize(("actions", "count"), [(1, 3), (2, 20), (2, 100), (3, 7), (6, 4), (9, 3)])
@pytest.mark.usefixtures("default_xla")
def test_even_particles_match_enumeration_with_ties_points_and_masks(actions, count):
    random = np.random.default_rng(4)
    low, step = random.integers(-3, 3, (2, 40, actions, 1))
    # Whole numbers, so that the reference sees every tie.
    values = low + abs(step) * np.arange(count)
    weights, masks = np.full((actions, count), 1 / count), random.random((40, actions)) < 0.8
    masks[~masks.any(axis=1)] = True
    expected = [enumerated_wins(x, weights, mask) for x, mask in zip(values, masks, strict=True)]
    for scale in (1, 2.0**-70, 2.0**20):
        q = EvenParticles.between(np.float32(values[..., [0, -1]] * scale), count)
        assert_allclose(optimised_wins(q, masks), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])
def test_two_gaussians_match_the_closed_form(x64):
    with jax.enable_x64(x64):
        q, mean, std = gaussians(*two_actions())
        expected = stats.norm.cdf((mean - mean[:, ::-1]) / np.hypot(*std.T)[:, None])
        assert_allclose(wins(q), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.backend
@pytest.mark.parametrize(
    ("mean", "std"),
    [
        ([0, 0, 0, 0], [1, 1e-2, 1e-4, 1e-6]),
        ([0, 1, 1 + 1e-6, 0.5], [1, 1e-6, 1e-6, 1e-6]),
        ([0, 0.5, 0.5, -1], [1, 0, 0, 0]),
        ([0, 0, 0, 0], [0, 0, 1e-6, 1]),
        ([1e6, 1e6, 1e6, 1e6], [1e-3, 1e-6, 1, 0]),
        ([1e6, 1e6 + 0.125, 1e6 - 0.25, -1e6], [0.1, 0.2, 1, 1e6]),
        ([0, 1e-30, 0, 2e-30], [1e-30, 1e-30, 3e-30, 0]),
        ([0, 3.9, 4.1, -4e3], [1, 1e-3, 0.1, 1e3]),
    ],
    ids=[
        "nested scales",
        "narrow Gaussians in a wide tail",
        "tied points",
        "points at the mean",
        "stds that a large mean would swallow",
        "large means",
        "decayed stds",
        "far tails",
    ],
)
@pytest.mark.usefixtures("default_xla")
def test_hard_gaussians_match_adaptive_quadrature(mean, std):
    found = optimised_wins(wq.Gaussian(np.float32([mean]), np.float32([std])))
    assert_within_tolerance(found, [mean], [std])


# The rule changes above 4, 6, 8 and 32 actions.
@pytest.mark.parametrize(("actions", "cases"), [(3, 60), (6, 30), (8, 15), (32, 6), (40, 6)])
def test_random_gaussians_match_adaptive_quadrature(actions, cases):
    random = np.random.default_rng(1)
    shape = (cases, actions)
    decades = np.resize([0.3, 2, 6], (cases, 1))
    std = 10 ** (-decades * random.random(shape))
    # Each mean lies within a few of its own stds of 0, so that every scale has a say.
    mean = std * random.normal(-1, 1.5, shape)
    std *= random.random(shape) < 0.9
    assert_within_tolerance(padded_wins(mean, std), mean, std)


@pytest.mark.parametrize("actions", [4, 6, 8, 32, 40])
def test_one_gaussian_against_many_whose_maximum_is_narrow(actions):
    lone = list(itertools.product([0.5, 1, 2, 2.5, 3, 4], [0, 0.01, 0.1, 0.3, 0.5, 1, 3]))
    mean, std = np.zeros((len(lone), actions)), np.ones((len(lone), actions))
    mean[:, 0], std[:, 0] = np.transpose(lone)
    first = np.array([integrated_win(0, *case) for case in zip(mean, std, strict=True)])
    expected = np.column_stack([first] + [(1 - first) / (actions - 1)] * (actions - 1))
    assert_allclose(padded_wins(mean, std), expected, atol=TOLERANCE, rtol=0)


def test_of_two_gaussians_a_masked_one_never_wins():
    q = wq.Gaussian([[9.0, 0.0], [0.0, 9.0]], [[1.0, 0.0], [1.0, 1.0]])
    assert_array_equal(wins(q, np.array([[False, True], [True, False]])), [[0, 1], [1, 0]])


def test_a_masked_gaussian_is_as_good_as_absent():
    random = np.random.default_rng(2)
    mean, std = random.normal(0, 1, (20, 4)), random.uniform(0, 2, (20, 4))
    mean[:, 0] *= 100
    found = np.asarray(wins(wq.Gaussian(mean, std), np.tile([False, True, True, True], (20, 1))))
    expected = [integrated_wins(*case) for case in zip(mean[:, 1:], std[:, 1:], strict=True)]
    assert_array_equal(found[:, 0], 0)
    assert_allclose(found[:, 1:], expected, atol=TOLERANCE, rtol=0)


def test_the_gradient_for_two_gaussians_matches_the_closed_form():
    q, mean, std = gaussians(*two_actions())
    joint = np.hypot(*std.T)[:, None]
    score = (mean[:, :1] - mean[:, 1:]) / joint
    found = jacobians(q)
    # Both sides are in units of the joint std, so that one tolerance fits every scale.
    by_mean, by_std = stats.norm.pdf(score) * [1, -1], -stats.norm.pdf(score) * score * std / joint
    for jacobian, first in ((found.mean, by_mean), (found.std, by_std)):
        expected = np.stack([first, -first], axis=1)
        assert_allclose(np.asarray(jacobian) * joint[..., None], expected, atol=TOLERANCE, rtol=0)


def test_the_gradient_for_three_gaussians_matches_finite_differences_of_the_reference():
    random = np.random.default_rng(3)
    mean, std = random.normal(0, 0.5, (5, 3)), random.uniform(0.3, 2, (5, 3))
    std[0, 0] = 1e-3
    found = jacobians(wq.Gaussian(mean, std))
    step = 1e-4
    for case, (m, s) in enumerate(zip(mean, std, strict=True)):
        for action, nudge in enumerate(step * np.eye(3)):
            by_mean = (integrated_wins(m + nudge, s) - integrated_wins(m - nudge, s)) / (2 * step)
            by_std = (integrated_wins(m, s + nudge) - integrated_wins(m, s - nudge)) / (2 * step)
            assert_allclose(np.asarray(found.mean)[case, :, action], by_mean, atol=TOLERANCE)
            assert_allclose(np.asarray(found.std)[case, :, action], by_std, atol=TOLERANCE)


@pytest.mark.parametrize("actions", [2, 3, 9])
def test_a_posterior_of_nan_is_not_taken_for_one_that_cannot_win(actions):
    policy = quick_jit(lambda mean, std: wq.posterior_policy(wq.Gaussian(mean, std)))
    ones = np.ones(actions, np.float32)
    for lost in np.where(np.eye(actions), np.nan, ones):
        assert np.isnan(policy(lost, ones)).all()
        assert np.isnan(policy(ones, lost)).all()
