"""MBIE-EB and PSRL, against the exact solver and SciPy's distributions."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

import wqljax as wq
from tests.tabular.experience import (
    ACTIONS,
    DISCOUNT,
    KEY,
    SPEC,
    STATES,
    history,
    last_state,
    random_transitions,
)
from wqljax.tabular.agents.psrl import gamma_draws

# Few enough that some pairs are untried. The rewards span 3.
TRANSITIONS, SPAN = random_transitions(30, seed=3), 3


def counted(transitions):
    """[S, A, S + 1] counts of outcomes, termination last, and [S, A] sums of rewards."""
    counts, sums = np.zeros((STATES, ACTIONS, STATES + 1)), np.zeros((STATES, ACTIONS))
    reached = np.where(transitions.terminated, STATES, transitions.next_observation)
    np.add.at(counts, (*transitions[:2], reached), 1)
    np.add.at(sums, transitions[:2], transitions.reward)
    return counts, sums


def exact_q(probabilities, rewards):
    below = ((0, 1), (0, 0))
    mdp = wq.FiniteMDP.from_arrays(
        np.pad(probabilities, (*below, (0, 0))),
        np.pad(rewards, below),
        terminal=np.arange(STATES + 1) == STATES,
        discount=DISCOUNT,
    )
    return wq.solve(mdp).q[:STATES]


def exact_mbie(transitions, bonus):
    counts, sums = counted(transitions)
    visits = counts.sum(axis=2)
    # An untried pair pays the highest value at once, and terminates.
    counts[visits == 0, STATES] = 1
    tries = np.maximum(visits, 1)
    rewards = np.where(visits, sums / tries + bonus * SPAN / np.sqrt(tries), 2 / (1 - DISCOUNT))
    return exact_q(counts / tries[..., None], rewards)


@pytest.mark.parametrize(
    "transitions", [TRANSITIONS, random_transitions(1_000)], ids=["30", "1000"]
)
@pytest.mark.parametrize(("tolerance", "error"), [(0, 1e-3), (0.01, 0.01 * SPAN * 0.9 / 0.1)])
def test_mbie_values_are_the_exact_solution_of_its_model(transitions, tolerance, error):
    agent = wq.MBIEEB(bonus=0.7, tolerance=tolerance)
    learned = agent.q_values(last_state(agent, transitions))
    np.testing.assert_allclose(learned, exact_mbie(transitions, 0.7), atol=error, rtol=0)


def test_mbie_plans_at_its_interval():
    _, states = history(wq.MBIEEB(interval=10), TRANSITIONS)
    assert np.flatnonzero(np.diff(states.q, axis=0).any(axis=(1, 2))).tolist() == [8, 18, 28]


def test_planning_remembers_each_states_action_mask():
    spec = wq.TaskSpec(num_states=2, num_actions=2, discount=0.5, reward_range=(0, 8))
    agent = wq.MBIEEB(bonus=0, tolerance=0)
    state = agent.init(KEY, spec)
    state = agent.update(KEY, state, wq.Transition(0, 0, 1.0, 1, next_mask=np.array([False, True])))
    ending = wq.Transition(1, 1, 4.0, 1, terminated=True, next_mask=np.array([False, False]))
    assert agent.q_values(agent.update(KEY, state, ending))[0, 0] == 1 + 0.5 * 4


PSRL = wq.PSRL(concentration=0.8, reward_noise=0.5, tolerance=0)


@functools.cache
def drawn_models():
    """Dense probabilities and rewards of 2,000 models, and the agent's solutions of them."""
    state = jax.tree.map(lambda states: states[-1], history(PSRL, TRANSITIONS)[1])

    def draw(key):
        sampled = PSRL._sample_model(key, state)
        return sampled, PSRL._solve(state, sampled)

    drawn = jax.jit(lambda keys: jax.lax.map(draw, keys))(jax.random.split(KEY, 2_000))
    sampled, solutions = jax.tree.map(np.float64, drawn)
    is_seen, is_from_prior = (
        np.eye(STATES + 1)[np.int32(x)] for x in (state.model.outcomes, sampled.prior_outcomes)
    )
    weights = np.einsum("nkp,kpt->npt", sampled.observed_weights, is_seen)
    weights += np.einsum("nkp,nkpt->npt", sampled.prior_weights, is_from_prior)
    probabilities = (weights / sampled.totals[..., None]).reshape(*solutions.shape, -1)
    return probabilities, sampled.rewards.reshape(solutions.shape), solutions


def test_psrl_solves_its_sampled_models_exactly():
    for probabilities, rewards, q in list(zip(*drawn_models(), strict=True))[:20]:
        np.testing.assert_allclose(q, exact_q(probabilities, rewards), atol=1e-3)


def test_psrl_draws_outcomes_from_the_dirichlet_posterior():
    probabilities, alphas = drawn_models()[0], counted(TRANSITIONS)[0] + 0.8 / (STATES + 1)
    assert (alphas.max(axis=2) < 1).any()
    # Very small probabilities are left out, since stick-breaking stops before it produces them.
    for level in (0.01, 0.1, 0.5, 0.9):
        below = stats.beta.cdf(level, alphas, alphas.sum(axis=2, keepdims=True) - alphas)
        low, high = stats.binom.interval(1 - 1e-5, 2_000, below)
        seen = (probabilities < level).sum(axis=0)
        assert ((low <= seen) & (seen <= high)).all()


def test_psrl_draws_rewards_from_the_gaussian_posterior():
    counts, sums = counted(TRANSITIONS)
    noise = (0.5 * SPAN) ** 2
    precision = 1 / SPAN**2 + counts.sum(axis=2) / noise
    mean = (0.5 / SPAN**2 + sums / noise) / precision
    standardised = (drawn_models()[1] - mean) * np.sqrt(precision)
    assert stats.kstest(standardised.ravel(), "norm").pvalue > 1e-3


def test_gamma_draws_follow_scipys_distribution_at_every_count():
    shapes = np.float32([1, 1.5, 20, 200, 1e4, 1e8])
    drawn = np.reshape(jax.jit(gamma_draws)(KEY, shapes.repeat(20_000)), (len(shapes), -1))
    for shape, row in zip(shapes, np.float64(drawn), strict=True):
        assert stats.kstest(row, stats.gamma(float(shape)).cdf).pvalue > 1e-3


def test_psrl_draws_anew_when_an_episode_ends_or_outlasts_the_interval():
    transitions = random_transitions(200)
    first, states = history(wq.PSRL(interval=6), transitions)
    redrawn = np.diff(states.q, axis=0, prepend=first.q[None]).any(axis=(1, 2))
    expected, steps = [], 0
    for ended in transitions.terminated | transitions.truncated:
        expected.append(ended or steps == 5)
        steps = 0 if expected[-1] else steps + 1
    assert redrawn.tolist() == expected


@pytest.mark.parametrize("agent", [wq.MBIEEB(), wq.PSRL()], ids=["MBIEEB", "PSRL"])
def test_a_model_too_large_is_refused_before_anything_is_built(agent):
    spec = wq.TaskSpec(num_states=100_000, num_actions=4, discount=0.9, reward_range=(0, 1))
    with pytest.raises(ValueError, match="the limit is 33,554,432"):
        agent.init(KEY, spec)
    agent.validate(SPEC)
