import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import wqljax as wq
from tests.support import quick_jit

barycenter = quick_jit(wq.barycenter)
v_posterior = quick_jit(wq.v_posterior)
target = quick_jit(wq.wtd_target)
# Not `quick_jit`, whose options would override `default_xla` in the tests of rounding.
update = jax.jit(wq.wtd_update)
CASES = 2_000
WEIGHTS = np.array([0.1, 0.2, 0.3, 0.4])
NORMAL_QUANTILES = stats.norm.ppf((np.arange(200) + 0.5) / 200)
each_family = pytest.mark.parametrize("family", ["gaussian", "particles", "weighted"])


def random_parameters(random, family, count):
    """A row of (mean, std), or of four sorted particles, for each posterior."""
    if family == "gaussian":
        return np.stack([random.normal(0, 5, count), random.uniform(0, 5, count)], axis=-1)
    return np.sort(random.normal(0, 5, (count, 4)))


def posterior(family, parameters):
    if family == "gaussian":
        return wq.Gaussian(*parameters.T)
    return wq.Particles(parameters, WEIGHTS if family == "weighted" else None)


def parameters_of(q):
    return np.stack([q.mean, q.std], -1) if isinstance(q, wq.Gaussian) else np.asarray(q.values)


def quantile_function(family, parameters):
    """Values on a grid of levels so even that W2² is a mean of squared gaps."""
    if family == "gaussian":
        return parameters[..., :1] + parameters[..., 1:] * NORMAL_QUANTILES
    return np.repeat(parameters, [1, 2, 3, 4] if family == "weighted" else 1, axis=-1)


def nearest(family, size, quantile_functions, weights):
    """The parameters that a numerical search finds nearest to all, in weighted W2²."""

    def objective(parameters):
        gaps = quantile_function(family, parameters) - quantile_functions
        return np.dot(weights, np.mean(gaps**2, axis=-1))

    return optimize.minimize(objective, np.ones(size), jac="3-point", tol=1e-8).x


def random_steps(random):
    """Rewards, discounts and step sizes, with the ends of [0, 1] among them."""
    return random.normal(0, 5, CASES), *np.clip(random.uniform(-0.1, 1.1, (2, CASES)), 0, 1)


def test_a_gaussian_barycenter_averages_stds_not_variances():
    centre = barycenter(wq.Gaussian([0, 8], [1, 9]), np.array([0.75, 0.25]))
    assert (centre.mean, centre.std) == (2, 3)


def test_a_particle_barycenter_averages_rank_by_rank_and_keeps_the_weights():
    q = wq.Particles([[0, 4, 8], [4, 4, 24]], [0.5, 0.125, 0.375])
    centre = barycenter(q, np.array([0.75, 0.25]))
    assert centre.values.tolist() == [1, 4, 12]
    assert centre.weights.tolist() == [0.5, 0.125, 0.375]


def test_a_barycenter_consumes_only_the_leading_axis():
    centre = barycenter(wq.Gaussian([[0, 4], [8, 0]], [[4, 0], [0, 8]]), np.array([0.75, 0.25]))
    assert (centre.mean.tolist(), centre.std.tolist()) == ([2, 3], [3, 2])


@each_family
def test_the_v_posterior_minimises_the_expected_distance_under_the_policy(family):
    random = np.random.default_rng(0)
    for _ in range(5):
        q, policy = random_parameters(random, family, 3), random.dirichlet(np.ones(3))
        expected = nearest(family, q.shape[1], quantile_function(family, q), policy)
        found = v_posterior(posterior(family, q), policy)
        assert_allclose(parameters_of(found), expected, atol=1e-5)


@each_family
def test_wtd_minimises_the_weighted_distance_to_the_old_posterior_and_the_target(family):
    random = np.random.default_rng(1)
    for _ in range(5):
        q, v = random_parameters(random, family, 2)
        reward, discount, step = random.normal(), random.random(), random.random()
        ends = [quantile_function(family, q), reward + discount * quantile_function(family, v)]
        found = update(posterior(family, q), posterior(family, v), reward, discount, step)
        expected = nearest(family, len(q), np.array(ends), [1 - step, step])
        assert_allclose(parameters_of(found), expected, atol=1e-5)


def test_the_target_is_shifted_by_the_reward_and_shrunk_by_the_discount():
    discounts = np.array([0.5, 0, 1])
    gaussian = target(wq.Gaussian(4, 6), 1.0, discounts)
    assert (gaussian.mean.tolist(), gaussian.std.tolist()) == ([3, 1, 5], [3, 0, 6])
    particles = target(wq.Particles([-2, 0, 4], [0.5, 0.25, 0.25]), 1.0, discounts)
    assert particles.values.tolist() == [[0, 1, 3], [1, 1, 1], [-1, 1, 5]]
    assert particles.weights.tolist() == [[0.5, 0.25, 0.25]] * 3


def test_the_step_size_is_the_weight_of_the_target():
    steps = np.array([0, 0.25, 1])
    gaussian = update(wq.Gaussian(8, 4), wq.Gaussian(2, 16), 3.0, 0.5, steps)
    assert (gaussian.mean.tolist(), gaussian.std.tolist()) == ([8, 7, 4], [4, 5, 8])
    particles = update(wq.Particles([0, 8]), wq.Particles([2, 2]), 3.0, 0.5, steps)
    assert particles.values.tolist() == [[0, 8], [1, 7], [4, 4]]


@pytest.mark.usefixtures("default_xla")
def test_a_full_step_leaves_no_trace_of_a_huge_prior():
    new = update(wq.Gaussian(1e9, 1e9), wq.Gaussian(1, 1), 0.25, 0.5, 1.0)
    assert (new.mean, new.std) == (0.75, 0.5)


@pytest.mark.parametrize(
    "point",
    [lambda x: wq.Gaussian(x, 0), lambda x: wq.Particles(x[:, None])],
    ids=["std 0", "one particle"],
)
@pytest.mark.usefixtures("default_xla")
def test_wtd_on_point_masses_is_ordinary_td(point):
    random = np.random.default_rng(2)
    q, v = random.normal(0, 5, (2, CASES))
    reward, discount, step = random_steps(random)
    new = update(point(q), point(v), reward, discount, step)
    assert_allclose(new.mean, q + step * (reward + discount * v - q), atol=1e-5)
    assert_array_equal(new.std, 0)


@pytest.mark.usefixtures("default_xla")
def test_wtd_keeps_particles_sorted_even_when_one_rounding_apart():
    random = np.random.default_rng(3)
    starts = random.normal(0, 100, (2, CASES, 1)).astype(np.float32)
    q, v = starts + np.abs(np.spacing(starts)) * np.cumsum(
        random.integers(3, size=(2, CASES, 9)), -1
    )
    new = update(wq.Particles(q), wq.Particles(v), *random_steps(random))
    assert np.diff(np.asarray(new.values)).min() >= 0


@pytest.mark.usefixtures("default_xla")
def test_wtd_keeps_stds_non_negative_at_every_scale():
    random = np.random.default_rng(4)
    q, v = 10 ** random.uniform(-30, 6, (2, CASES)) * (random.random((2, CASES)) < 0.7)
    new = update(wq.Gaussian(0, q), wq.Gaussian(0, v), *random_steps(random))
    assert np.asarray(new.std).min() >= 0


@each_family
@pytest.mark.parametrize("scale", [1e-3, 7.0, 1e6])
@pytest.mark.usefixtures("default_xla")
def test_wtd_commutes_with_scaling_the_rewards(family, scale):
    random = np.random.default_rng(5)
    q, v = (random_parameters(random, family, CASES) for _ in range(2))
    reward, discount, step = random_steps(random)

    def updated(unit):
        pair = posterior(family, unit * q), posterior(family, unit * v)
        return parameters_of(update(*pair, unit * reward, discount, step))

    assert_allclose(updated(scale) / scale, updated(1), atol=1e-5)


def test_the_target_stops_no_gradient():
    gradient = quick_jit(
        jax.grad(lambda *args: sum(jax.tree.leaves(wq.wtd_target(*args))).sum(), (0, 1, 2))
    )
    v, reward, discount = gradient(wq.Gaussian(4, 6), 1.0, 0.5)
    assert (v.mean, v.std, reward, discount) == (0.5, 0.5, 1, 4 + 6)
    v, reward, discount = gradient(wq.Particles([1, 2, 4]), 1.0, 0.5)
    assert (v.values.tolist(), reward, discount) == ([0.5] * 3, 3, 1 + 2 + 4)


@pytest.mark.parametrize("q", [("Gaussian", 0, 1), ("Particles", [0, 1])], ids=lambda q: q[0])
@pytest.mark.parametrize(
    ("value", "shown"), [(-0.1, "-0.1"), (1.5, "1.5"), (np.nan, "nan"), (np.array([0.5, 2]), "2")]
)
def test_a_discount_or_step_outside_the_unit_interval_is_refused(q, value, shown):
    q = getattr(wq, q[0])(*q[1:])
    complaint = rf" must lie in \[0, 1\], got {shown}$"
    with pytest.raises(ValueError, match="discount" + complaint):
        wq.wtd_target(q, 0, value)
    with pytest.raises(ValueError, match="discount" + complaint):
        wq.wtd_update(q, q, 0, value, 0.5)
    with pytest.raises(ValueError, match="step_size" + complaint):
        wq.wtd_update(q, q, 0, 0.5, value)


def test_the_ends_of_the_unit_interval_are_accepted():
    q, v = wq.Gaussian(8, 4), wq.Gaussian(2, 16)
    assert wq.wtd_update(q, v, 3, discount=0, step_size=1).mean == 3
    assert wq.wtd_update(q, v, 3, discount=1, step_size=0).mean == 8


@pytest.mark.parametrize("function", [wq.barycenter, wq.v_posterior])
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], r"one weight per posterior along the leading axis of \[2\], got .* \[1\]"),
        ([0.5, 0.25], r"must sum to 1, got a sum of 0\.75"),
        ([1.5, -0.5], r"must not be negative or NaN, got -0\.5"),
    ],
)
def test_bad_barycenter_weights_are_refused_by_name(function, weights, message):
    with pytest.raises(ValueError, match=message):
        function(wq.Gaussian([0, 8], [1, 9]), weights)


def test_a_v_posterior_of_several_states_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"got shape \[2, 2\]; use jax\.vmap"):
        wq.v_posterior(wq.Gaussian(np.zeros((2, 2)), 1), [0.5, 0.5])


def test_particles_that_do_not_share_weights_raise_or_under_jit_give_nan():
    q = wq.Particles([[0, 1], [2, 3]], [[0.5, 0.5], [0.25, 0.75]])
    with pytest.raises(ValueError, match="must share their weights"):
        wq.barycenter(q, [0.5, 0.5])
    with pytest.raises(ValueError, match="must share their weights"):
        wq.wtd_update(wq.Particles([0, 1]), q[1], 0, 0.5, 0.5)
    assert np.isnan(barycenter(q, np.array([0.5, 0.5])).values).all()
    assert np.isnan(update(q[1], wq.Particles([0, 1]), 0, 0.5, 0.5).values).all()


def test_equal_weights_are_shared_whether_given_or_implied():
    new = wq.wtd_update(wq.Particles([0, 4]), wq.Particles([4, 8], [0.5, 0.5]), 0, 1, 0.5)
    assert new.values.tolist() == [2, 6]


def test_an_update_from_another_family_or_particle_count_is_refused():
    with pytest.raises(TypeError, match="got Particles and Gaussian"):
        wq.wtd_update(wq.Particles([0, 1]), wq.Gaussian(0, 1), 0, 0.5, 0.5)
    with pytest.raises(ValueError, match="q has 2 particles and v_next has 1"):
        wq.wtd_update(wq.Particles([0, 1]), wq.Particles([0]), 0, 0.5, 0.5)


def test_a_list_of_posteriors_is_told_how_to_become_one():
    with pytest.raises(TypeError, match="along its leading axis"):
        wq.barycenter([wq.Gaussian(0, 1)] * 2, [0.5, 0.5])


def test_mwtd_adds_the_weighted_bonus_to_the_wtd_update_rank_by_rank():
    old, v_next = wq.Particles([0.0, 4.0, 8.0]), wq.Particles([2.0, 2.0, 6.0])
    inner, total = wq.mwtd_update(old, v_next, 1.0, 0.5, 0.25, wq.Particles([-4.0, 1.0, 3.0]), 0.5)
    assert inner.values.tolist() == [0.5, 3.5, 7]
    assert total.values.tolist() == [-1.5, 4, 8.5]


def test_mwtd_with_no_weight_on_the_bonus_is_wtd():
    old, v_next = wq.Gaussian(1.0, 2.0), wq.Gaussian(4.0, 8.0)
    for q in quick_jit(wq.mwtd_update)(old, v_next, 1.0, 0.5, 0.5, wq.Gaussian(0.0, 9.0), 0.0):
        assert (q.mean, q.std) == (2, 3)


@pytest.mark.parametrize(
    ("bonus", "weight", "error", "message"),
    [
        (wq.Gaussian(1.0, 1.0), 1.0, ValueError, "bonus must have mean 0"),
        (wq.Gaussian(0.0, 1.0), -1.0, ValueError, "bonus_weight must not be negative"),
        (wq.Particles([-1.0, 1.0]), 1.0, TypeError, "got Gaussian and Particles"),
    ],
)
def test_a_wrong_bonus_is_refused(bonus, weight, error, message):
    with pytest.raises(error, match=message):
        wq.mwtd_update(wq.Gaussian(0.0, 1.0), wq.Gaussian(0.0, 1.0), 0.0, 0.5, 0.5, bonus, weight)
