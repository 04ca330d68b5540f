import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import wqljax as wq
from tests.support import VARIANTS, each_of
from tests.tabular.experience import (
    ACTIONS,
    DISCOUNT,
    KEY,
    SPEC,
    STATES,
    Z,
    last_state,
    random_transitions,
    sampled_actions,
)


def learn(agent, transitions):
    return agent.posteriors(last_state(agent, transitions))


def share_among_best(scores):
    return (scores == scores.max()) / np.sum(scores == scores.max())


def gaussian_policy(row, estimator):
    mean, std = row.T
    if estimator != "posterior":
        return share_among_best(mean + Z * std * (estimator == "optimistic"))

    def wins(action):
        others = np.arange(ACTIONS) != action
        draws = mean[action] + std[action] * stats.norm.ppf((np.arange(4_000) + 0.5) / 4_000)
        below = stats.norm.cdf((draws[:, None] - mean[others]) / np.maximum(std[others], 1e-99))
        return integrate.trapezoid(below.prod(axis=1))

    chances = np.array([wins(action) for action in range(ACTIONS)])
    return chances / chances.sum()


def particle_policy(row, estimator):
    if estimator != "posterior":
        # Of 5 particles, the 5th is the first to reach a cumulative weight of 0.9.
        return share_among_best(row.mean(axis=1) if estimator == "mean" else row[:, 4])
    return np.mean([share_among_best(np.array(draw)) for draw in itertools.product(*row)], axis=0)


def numpy_wql(variant, transitions):
    """[S, A, 2] means and stds, or [S, A, 5] particles, from a prior on -5 to 25."""
    is_gaussian = variant["family"] == "gaussian"
    prior = [10, 30 / np.sqrt(12)] if is_gaussian else np.linspace(-5, 25, 5)
    table, visits = np.tile(prior, (STATES, ACTIONS, 1)), np.zeros((STATES, ACTIONS))
    policy = gaussian_policy if is_gaussian else particle_policy
    for state, action, reward, reached, terminated in zip(*transitions[:5], strict=True):
        v_next = policy(table[reached], variant["estimator"]) @ table[reached]
        target = (0 if terminated else DISCOUNT) * v_next + ([reward, 0] if is_gaussian else reward)
        visits[state, action] += 1
        table[state, action] += visits[state, action] ** -0.2 * (target - table[state, action])
    return table


@each_of(VARIANTS)
def test_a_plain_numpy_loop_gives_the_same_posteriors(variant):
    transitions = random_transitions(150)
    size = {"num_particles": 5} if variant["family"] == "particles" else {}
    q = learn(wq.WQL(q_min=-5, q_max=25, **size, **variant), transitions)
    learned = np.stack([q.mean, q.std], -1) if variant["family"] == "gaussian" else q.values
    by_quadrature = (variant["family"], variant["estimator"]) == ("gaussian", "posterior")
    tolerance = 5e-3 if by_quadrature else 2e-5
    np.testing.assert_allclose(learned, numpy_wql(variant, transitions), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("family", "first_bound"), [("gaussian", 10 + Z * 20 / 12**0.5), ("particles", 20 * 17 / 19)]
)
@pytest.mark.backend
def test_the_optimistic_upper_bound_follows_q_learning(family, first_bound):
    transitions = random_transitions(500, seed=1)
    q, visits = np.full((STATES, ACTIONS), first_bound), np.zeros((STATES, ACTIONS))
    for state, action, reward, reached, terminated in zip(*transitions[:5], strict=True):
        visits[state, action] += 1
        target = reward + (0 if terminated else DISCOUNT * q[reached].max())
        q[state, action] += visits[state, action] ** -0.2 * (target - q[state, action])

    learned = learn(wq.WQL(family=family, q_min=0, q_max=20), transitions)
    np.testing.assert_allclose(learned.quantile(0.9), q, atol=1e-4)


@pytest.mark.parametrize("estimator", ["mean", "optimistic", "posterior"])
def test_particles_stay_a_shifted_scaled_copy_of_the_prior(estimator):
    shape = np.array([0.0, 1.0, 2.0, 7.0, 8.0, 20.0])
    prior = wq.Particles(shape, weights=[0.1, 0.3, 0.2, 0.2, 0.15, 0.05])
    agent = wq.WQL(family="particles", estimator=estimator, prior=prior)
    values = np.asarray(learn(agent, random_transitions(100, seed=2)).values)

    shift, scale = values[..., :1], (values[..., -1:] - values[..., :1]) / 20
    assert 0 < np.median(scale) < 0.9
    np.testing.assert_allclose(values, shift + scale * shape, atol=1e-4)


def test_a_time_limit_bootstraps_and_termination_does_not():
    agent = wq.WQL(prior=wq.Gaussian(10.0, 2.0))
    state = agent.update(KEY, agent.init(KEY, SPEC), wq.Transition(0, 0, 1.0, 1, truncated=True))
    state = agent.update(KEY, state, wq.Transition(0, 1, 1.0, 1, terminated=True))
    q = agent.posteriors(state)[0]
    np.testing.assert_allclose([q.mean, q.std], [[10, 1, 10], [1.8, 0, 2]], rtol=1e-6)


@pytest.mark.parametrize("estimator", ["mean", "optimistic", "posterior"])
def test_illegal_actions_are_not_bootstrapped_from(estimator):
    agent = wq.WQL(prior=wq.Gaussian([1.0, 100.0, 2.0], 0.01), estimator=estimator)
    step = wq.Transition(0, 0, 0.0, 1, next_mask=np.array([True, False, True]))
    learned = agent.q_values(agent.update(KEY, agent.init(KEY, SPEC), step))
    assert learned[0, 0] == pytest.approx(0.9 * 2)


@pytest.mark.parametrize(
    ("hyperparameters", "chances"),
    [
        ({"prior": wq.Gaussian([0.0, 0.0, 1.0], [1.0, 1.0, 0.0])}, [0.5, 0.5, 0]),
        (
            {"prior": wq.Gaussian([0.0, 1.0, -99.0], [3.0, 4.0, 1.0]), "exploration": "posterior"},
            [stats.norm.cdf(-1 / 5), stats.norm.cdf(1 / 5), 0],
        ),
        # Were one index drawn for all actions, the second would always win.
        (
            {
                "prior": wq.Particles([[0.0, 2.0], [1.0, 3.0], [-1.0, -1.0]]),
                "family": "particles",
                "exploration": "posterior",
            },
            [0.25, 0.75, 0],
        ),
    ],
)
def test_actions_follow_the_exploration_policy(hyperparameters, chances):
    agent = wq.WQL(**hyperparameters)
    actions = sampled_actions(agent, agent.init(KEY, SPEC))
    np.testing.assert_allclose(np.bincount(actions, minlength=3) / 20_000, chances, atol=0.015)


@pytest.mark.parametrize(
    ("hyperparameters", "second_step"),
    [
        ({}, 2**-0.2),
        ({"step_size_power": 1}, 1 / 2),
        ({"step_size": wq.schedules.Polynomial(scale=3, offset=2, power=1)}, 3 / 4),
    ],
)
def test_the_step_size_counts_this_visit(hyperparameters, second_step):
    agent = wq.WQL(**hyperparameters)
    state = agent.init(KEY, SPEC)
    for reward in (0.0, 1.0):
        state = agent.update(KEY, state, wq.Transition(0, 0, reward, 0, terminated=True))
    assert agent.q_values(state)[0, 0] == pytest.approx(second_step)


def test_a_constant_step_size_applies_from_the_first_visit():
    agent = wq.WQL(q_min=0, q_max=8, step_size=0.25)
    state = agent.update(KEY, agent.init(KEY, SPEC), wq.Transition(0, 0, 0.0, 0, terminated=True))
    assert agent.q_values(state)[0, 0] == 3


@pytest.mark.backend
def test_visits_are_counted_past_float32s_last_whole_number():
    agent = wq.WQL()
    state = agent.init(KEY, SPEC)
    state = state._replace(visits=jnp.full_like(state.visits, 2**24))
    assert int(agent.update(KEY, state, wq.Transition(0, 0, 0.0, 0)).visits[0, 0]) == 2**24 + 1


def test_a_users_own_loop_can_learn_in_float64():
    with jax.enable_x64(True):
        transitions = random_transitions(150)
        q = learn(wq.WQL(q_min=-5, q_max=25), transitions)
        expected = numpy_wql({"family": "gaussian", "estimator": "optimistic"}, transitions)
        np.testing.assert_allclose(q.mean, expected[..., 0], rtol=1e-12)


@pytest.mark.parametrize("family", ["gaussian", "particles"])
@pytest.mark.parametrize("delta", [1e-6, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("rewards", [(0, 1), (-100, -1), (-3, 6_000), (0, 0), (5, 5)])
def test_the_derived_prior_starts_above_every_attainable_value(family, delta, rewards):
    spec = wq.TaskSpec(num_states=1, num_actions=1, discount=0.99, reward_range=rewards)
    agent = wq.WQL(family=family, delta=delta)
    bound = agent.posteriors(agent.init(KEY, spec)).upper_bound(delta)
    # If all rewards are negative, the best return comes from terminating after one step.
    assert float(bound[0, 0]) >= max(rewards[1] * 100, rewards[1])


def test_the_derived_prior_counts_a_terminal_reward_once():
    agent = wq.WQL()
    bound = agent.posteriors(agent.init(KEY, wq.mdps.taxi().spec)).quantile(0.9)
    np.testing.assert_allclose(bound, 15, rtol=1e-5)


@pytest.mark.parametrize(
    ("hyperparameters", "message"),
    [
        ({"q_min": 2, "q_max": 1}, r"q_min \(2\) is above q_max \(1\)"),
        ({"q_max": np.nan}, "q_max must be one finite number"),
        ({"delta": 0}, r"delta must lie in \(0, 1\)"),
        ({"delta": 1}, r"delta must lie in \(0, 1\)"),
        ({"family": "gausian"}, "did you mean 'gaussian'"),
        ({"exploration": "mean"}, "Choose from: optimistic, posterior"),
        ({"num_particles": 0}, "num_particles must be at least 1"),
        ({"step_size": 1.5}, "step_size must lie in"),
        ({"step_size": lambda visits: 1 / visits}, "bare function"),
        ({"step_size": 0.1, "step_size_power": 1}, "not both"),
        ({"prior": wq.Gaussian(0, 1), "q_max": 1}, "not both"),
        ({"prior": wq.Particles([0, 1])}, "set family to match"),
    ],
)
def test_bad_hyperparameters_are_named(hyperparameters, message):
    with pytest.raises(ValueError, match=message):
        wq.WQL(**hyperparameters)


@pytest.mark.parametrize(
    ("hyperparameters", "message"),
    [
        ({"prior": wq.Gaussian(np.zeros(4), 1)}, r"\[4\] does not broadcast"),
        ({"q_min": 21}, "with q_max derived from the task"),
    ],
)
def test_a_prior_that_does_not_fit_the_task_is_named(hyperparameters, message):
    with pytest.raises(ValueError, match=message):
        wq.WQL(**hyperparameters).init(KEY, SPEC)


def test_a_state_or_action_out_of_range_is_refused_rather_than_clamped():
    agent = wq.WQL()
    state = agent.init(KEY, SPEC)
    with pytest.raises(ValueError, match="observation must be one integer from 0 to 3"):
        agent.act(KEY, state, 4)
    with pytest.raises(ValueError, match="action must be one integer from 0 to 2"):
        agent.update(KEY, state, wq.Transition(0, -1, 0.0, 0))


@pytest.mark.filterwarnings("ignore:delta has no effect")
def test_the_derived_prior_of_a_variant_without_optimism_ignores_delta():
    agents = [wq.WQL(exploration="posterior", estimator="mean", delta=d) for d in (0.01, 0.4)]
    np.testing.assert_array_equal(*(agent.q_values(agent.init(KEY, SPEC)) for agent in agents))


@pytest.mark.parametrize(
    "hyperparameters",
    [{"num_particles": 5}, {"delta": 0.3, "exploration": "posterior", "estimator": "mean"}],
)
def test_a_hyperparameter_that_the_variant_does_not_use_is_named(hyperparameters):
    with pytest.warns(UserWarning, match=f"{next(iter(hyperparameters))} has no effect") as caught:
        wq.WQL(**hyperparameters)
    assert caught[0].filename == __file__


def test_a_subclass_with_other_defaults_is_checked_against_wqls_own():
    @wq.frozen
    class Mine(wq.WQL):
        on_policy = True
        step_size_power: float = 0.5
        num_particles: int = wq.static(default=5)

    agent = Mine(family="particles", step_size=1.0, step_size_power=0.2)
    state = agent.update(KEY, agent.init(KEY, SPEC), wq.Transition(0, 0, 2.0, 1, terminated=True))
    assert agent.q_values(state)[0, 0] == 2
    with pytest.raises(ValueError, match="num_particles is 5, but the prior has 7"):
        Mine(family="particles", prior=wq.Particles.prior(0, 1, 7))
