import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import wqljax as wq
from tests.support import quick_jit

PLAIN = {
    "mean": wq.mean_policy,
    "optimistic": lambda q, mask=None: wq.optimistic_policy(q, 0.1, mask),
    "posterior": wq.posterior_policy,
}
POLICIES = {name: quick_jit(policy) for name, policy in PLAIN.items()}
each_policy = pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
each_family = pytest.mark.parametrize("family", ["gaussian", "particles"])
DRAWS = 6_000


def around(family, centres, spread):
    if family == "gaussian":
        return wq.Gaussian(centres, spread)
    return wq.Particles(np.add.outer(centres, [-spread, spread]))


@functools.cache
def keys():
    return quick_jit(lambda: jax.random.split(jax.random.key(0), DRAWS))()


argmax_of_each_row = quick_jit(jax.vmap(wq.random_argmax))


def picks(scores, mask=None):
    scores = np.broadcast_to(np.float32(scores), (DRAWS, np.shape(scores)[-1]))
    mask = None if mask is None else np.broadcast_to(mask, scores.shape)
    return np.asarray(argmax_of_each_row(keys(), scores, mask))


def test_the_mean_policy_ignores_the_std():
    assert POLICIES["mean"](wq.Gaussian([1, 2, 0, -5], [50, 0, 1, 9])).tolist() == [0, 1, 0, 0]
    particles = wq.Particles([[-50, 52], [2, 2], [-1, 1], [-14, 4]])
    assert POLICIES["mean"](particles).tolist() == [0, 1, 0, 0]


def test_the_mean_policy_respects_particle_weights():
    q = wq.Particles([[0, 10], [3, 4]], [0.9, 0.1])
    assert POLICIES["mean"](q).tolist() == [0, 1]


@pytest.mark.parametrize(("delta", "best"), [(0.1, 0), (0.15, 0), (0.16, 1), (0.5, 1), (0.9, 2)])
def test_delta_decides_how_much_a_gaussian_std_is_worth(delta, best):
    # The first two bounds cross one std above the mean, where delta is 0.1587.
    q = wq.Gaussian([0, 2, 1], [3, 1, 0])
    assert_array_equal(quick_jit(wq.optimistic_policy)(q, delta), np.eye(3)[best])


def test_optimism_ranks_twenty_particles_by_the_eighteenth():
    best_at_17th, best_at_18th = [4] * 20, [0] * 17 + [5] * 3
    best_at_19th = [0] * 18 + [99] * 2
    q = wq.Particles([best_at_17th, best_at_18th, best_at_19th])
    assert POLICIES["optimistic"](q).tolist() == [0, 1, 0]


@each_policy
@each_family
@pytest.mark.parametrize("spread", [0, 1])
@pytest.mark.parametrize(
    ("centres", "mask", "expected"),
    [
        ([5, 5, 5, 5], [1, 1, 1, 1], [1 / 4] * 4),
        ([5, -50, 5, 5], [1, 1, 1, 1], [1 / 3, 0, 1 / 3, 1 / 3]),
        ([5, 5, 5, 5], [0, 1, 0, 1], [0, 1 / 2, 0, 1 / 2]),
        ([99, -50, -5, -5], [0, 1, 1, 1], [0, 0, 1 / 2, 1 / 2]),
        ([99, -1e6, 5, 5], [0, 1, 0, 0], [0, 1, 0, 0]),
        ([5, -50, 5, -50], [0, 0, 0, 0], [1 / 2, 0, 1 / 2, 0]),
    ],
    ids=["all tie", "some tie", "masked tie", "best masked", "one legal", "empty mask ignored"],
)
def test_the_best_legal_actions_share_evenly(policy, family, spread, centres, mask, expected):
    # With no absolute tolerance, the others must get exactly 0.
    assert_allclose(policy(around(family, centres, spread), np.array(mask)), expected, rtol=1e-6)


@each_policy
@each_family
def test_without_a_mask_every_action_is_legal(policy, family):
    assert_allclose(policy(around(family, [5, -50, 5, 5], 1)), [1 / 3, 0, 1 / 3, 1 / 3], rtol=1e-6)


@each_policy
@each_family
def test_a_single_action_is_certain(policy, family):
    assert policy(around(family, [-3], 1)).tolist() == [1]


@each_family
def test_acting_on_draws_follows_the_posterior_policy(family):
    q = around(family, [0, 0.5, 0.5, 1], 1)
    counts = np.bincount(picks(quick_jit(jax.vmap(q.sample))(keys())), minlength=4)
    chances = np.float64(POLICIES["posterior"](q))
    assert stats.chisquare(counts, DRAWS * chances / chances.sum()).pvalue > 1e-4


# Few and many actions take different paths to the best score.
@pytest.mark.parametrize("actions", [4, 12])
@pytest.mark.parametrize("masked", [False, True])
def test_random_argmax_picks_a_best_legal_action(actions, masked):
    random = np.random.default_rng(0)
    scores = random.choice([-np.inf, -1e6, -1, 0, 1, np.inf], (DRAWS, actions))
    mask = random.random(scores.shape) < (0.5 if masked else 1)
    rows = np.arange(DRAWS)
    mask[rows, random.integers(actions, size=DRAWS)] = True
    picked = picks(scores, mask if masked else None)
    assert mask[rows, picked].all()
    assert_array_equal(scores[rows, picked], np.where(mask, scores, -np.inf).max(axis=1))


@pytest.mark.parametrize(
    ("scores", "mask", "tied"),
    [
        ([0, 0, 0, 0], None, [0, 1, 2, 3]),
        ([1, 2, 0, 2], None, [1, 3]),
        ([3, 1, 2] * 4, None, [0, 3, 6, 9]),
        ([9, 2, 2, 2], [False, True, False, True], [1, 3]),
        ([0, -np.inf, -np.inf, 0], [False, True, True, False], [1, 2]),
        ([2, 1, 2, 2], [False] * 4, [0, 2, 3]),
    ],
)
def test_random_argmax_is_uniform_over_ties(scores, mask, tied):
    picked, counts = np.unique(picks(scores, mask), return_counts=True)
    assert picked.tolist() == tied
    assert stats.chisquare(counts).pvalue > 1e-4


def test_random_argmax_picks_the_same_alone_as_in_a_batch():
    pick = quick_jit(lambda keys, run, scores: wq.random_argmax(keys[run], scores))
    alone = [int(pick(keys(), run, [1, 2, 0, 2])) for run in range(20)]
    assert alone == picks([1, 2, 0, 2])[:20].tolist()


@each_policy
def test_anything_but_one_state_and_its_mask_is_refused(policy):
    with pytest.raises(ValueError, match=r"got shape \[2, 3\]; use jax\.vmap"):
        policy(wq.Gaussian(np.zeros((2, 3)), 1))
    with pytest.raises(ValueError, match=r"of shape \[actions\], got shape \[\]"):
        policy(wq.Particles([0, 1]))
    with pytest.raises(ValueError, match="at least one action"):
        policy(wq.Gaussian([], []))
    with pytest.raises(TypeError, match="expected Gaussian or Particles posteriors, got list"):
        policy([0.0, 1.0])
    with pytest.raises(ValueError, match=r"mask of shape \[2\], got \[1\]"):
        policy(wq.Gaussian([0, 1], 1), np.array([True]))


@pytest.mark.parametrize("delta", [0, 1, -0.1, 90])
def test_a_delta_that_is_no_tail_probability_is_refused(delta):
    with pytest.raises(ValueError, match=rf"delta must lie in \(0, 1\), got {delta}"):
        wq.optimistic_policy(wq.Gaussian([0, 1], 1), delta)


@pytest.mark.parametrize(
    ("scores", "mask", "message"),
    [
        ([[0, 1]], None, r"scores of shape \[actions\], got shape \[1, 2\]"),
        ([], None, "at least one action"),
        ([0, 1], [True], r"mask of shape \[2\], got \[1\]"),
    ],
)
def test_random_argmax_refuses_bad_shapes(scores, mask, message):
    with pytest.raises(ValueError, match=message):
        wq.random_argmax(keys()[0], scores, mask)


@pytest.mark.parametrize("scores", [[1, 2, np.nan], [np.nan, 1, 2], [np.nan] * 3])
def test_even_among_nans_the_pick_is_legal(scores):
    assert set(picks(scores, [False, True, True]).tolist()) <= {1, 2}


@pytest.mark.parametrize("q", [wq.Gaussian(0, 1), wq.Particles([0, 1])])
@pytest.mark.parametrize("level", [90, -0.1, np.nan])
def test_a_level_outside_0_to_1_is_refused(q, level):
    for method in (q.quantile, q.upper_bound):
        with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
            method(level)


def computed_posteriors(family, centres, spreads):
    """Products and sums that XLA may fuse into each of their readers, and round differently."""
    if family == "gaussian":
        return wq.Gaussian(centres * spreads + spreads * spreads, 0 * spreads)
    return wq.Particles(centres[:, None] + spreads[:, None] * np.float32([-1, 0, 1]))


@pytest.mark.parametrize("name", PLAIN)
@each_family
@pytest.mark.parametrize("actions", [3, 13])
@pytest.mark.usefixtures("default_xla")
def test_posteriors_computed_in_the_same_jit_get_a_true_policy(name, family, actions):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(200, actions)).astype("float32")
    spreads = rng.uniform(size=(200, actions)).astype("float32")
    # Rows that are wholly tied, then rows whose particles have tied means, then ordinary ones.
    centres[:100], spreads[:50] = centres[:100, :1], spreads[:50, :1]
    one_state = jax.jit(lambda c, s: PLAIN[name](computed_posteriors(family, c, s)))
    alone = np.array([one_state(*row) for row in zip(centres, spreads, strict=True)])
    for shares in alone, np.asarray(jax.jit(jax.vmap(one_state))(centres, spreads)):
        assert_allclose(shares.sum(axis=1), 1, rtol=1e-5)
        assert_allclose(shares[:50], 1 / actions, rtol=1e-5)
        if name == "mean":
            means = centres * spreads + spreads**2 if family == "gaussian" else centres
            assert_allclose((shares * means).sum(axis=1), means.max(axis=1), atol=1e-5)
