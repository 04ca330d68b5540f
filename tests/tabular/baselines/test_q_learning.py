"""Q-learning and Bootstrapped Q-learning, which share their update."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import wqljax as wq
from tests.tabular.experience import (
    KEY,
    SPEC,
    assert_acts_with,
    each_step,
    history,
    last_state,
    random_transitions,
)

TRANSITIONS = random_transitions(400)


def who_learned(first, states):
    """[step, table, head or all heads]: the random choices, read off the visit counts."""
    counts = np.concatenate([first.tables.visits[None], states.tables.visits])
    return np.diff(counts.sum(axis=(1, 2)), axis=0).astype(bool)


def numpy_q_learning(q, learned):
    """[S, A, table, head] values after TRANSITIONS."""
    q, visits = q.astype(float), np.zeros(q.shape)
    for (s, a, reward, reached, discount), marks in zip(
        each_step(TRANSITIONS), learned, strict=True
    ):
        for table, head in np.argwhere(np.broadcast_to(marks, q.shape[2:])):
            best = q[reached, :, table, head].argmax()
            target = reward + discount * q[reached, best, -1 - table, head]
            visits[s, a, table, head] += 1
            step = visits[s, a, table, head] ** -0.2
            q[s, a, table, head] += step * (target - q[s, a, table, head])
    return q


def test_single_q_learning_matches_a_plain_loop():
    agent = wq.QLearning(initial_value=3)
    expected = numpy_q_learning(np.full((4, 3, 1, 1), 3), np.ones((400, 1, 1), bool))
    learned = agent.q_values(last_state(agent, TRANSITIONS))
    np.testing.assert_allclose(learned, expected[..., 0, 0], atol=1e-5)


def test_double_heads_share_one_fair_coin_and_match_a_plain_loop():
    agent = wq.BootstrappedQ(q_min=0, q_max=10, num_heads=5)
    first, states = history(agent, TRANSITIONS)
    learned = who_learned(first, states)

    assert (learned.sum(axis=(1, 2)) == 1).all()
    assert stats.binomtest(learned[:, 0].sum(), 400).pvalue > 1e-3
    np.testing.assert_array_equal(first.tables.values[:, :, 0], first.tables.values[:, :, 1])
    expected = numpy_q_learning(first.tables.values, learned)
    np.testing.assert_allclose(states.tables.values[-1], expected, atol=1e-4)
    q = jax.jit(wq.BootstrappedQ.posteriors)(agent, jax.tree.map(lambda x: x[-1], states))
    heads = expected.mean(axis=2)
    np.testing.assert_allclose([q.mean, q.std], [heads.mean(2), heads.std(2)], atol=1e-4)


def test_single_heads_each_learn_from_two_thirds_of_the_steps():
    first, states = history(wq.BootstrappedQ(double=False, num_heads=5), TRANSITIONS)
    learned = who_learned(first, states)

    assert stats.binomtest(learned.sum(), learned.size, 2 / 3).pvalue > 1e-3
    assert stats.pearsonr(learned[:, 0, 0], learned[:, 0, 1]).pvalue > 1e-3
    expected = numpy_q_learning(first.tables.values, learned)
    np.testing.assert_allclose(states.tables.values[-1], expected, atol=1e-4)


def with_values(state, values):
    """`state` with these [A, tables, heads] values in every state."""
    values = np.broadcast_to(np.float32(values), state.tables.values.shape)
    return state._replace(tables=state.tables._replace(values=values))


def test_a_double_learner_breaks_a_tie_at_random_among_the_legal_actions():
    agent = wq.QLearning(double=True)
    state = with_values(agent.init(KEY, SPEC), [[[5], [10]], [[5], [20]], [[9], [90]]])
    step = wq.Transition(0, 0, 0.0, 1, next_mask=np.array([True, True, False]))
    keys = jax.random.split(KEY, 2_000)
    updated = jax.jit(jax.vmap(lambda key: agent.update(key, state, step)))(keys)
    tables = np.asarray(updated.tables.values)[:, 0, 0, :, 0]

    # The first table is valued by either action of the second; the second by the first's 5.
    outcomes, counts = np.unique(np.round(tables, 3), axis=0, return_counts=True)
    np.testing.assert_allclose(outcomes, [[5, 4.5], [9, 10], [18, 10]])
    assert stats.chisquare(counts, [1_000, 500, 500]).pvalue > 1e-3


Q, GAP = np.array([[1.0, 3.0, 3.0], [4.0, 0.0, 1.0]])


@pytest.mark.parametrize(
    ("hyperparameters", "chances"),
    [
        # The 32nd visit: ε = 32^-0.2 = 1/2.
        ({}, [1 / 6, 5 / 12, 5 / 12]),
        ({"exploration_power": 0.4}, [1 / 12, 11 / 24, 11 / 24]),
        ({"epsilon": 0.0}, [0, 0.5, 0.5]),
        ({"exploration": "boltzmann", "q_max": 2}, special.softmax(Q * 3 / 32**0.5)),
        ({"exploration": "boltzmann"}, special.softmax(Q * 1.5 * 20 / 32**0.5)),
        ({"exploration": "cooling", "temperature": 8}, special.softmax(Q * 32**0.5 / 8)),
        ({"exploration": "cooling"}, special.softmax(Q * 32**0.5 / 30)),
    ],
)
def test_it_explores_by_the_mean_of_its_tables_and_the_states_visits(hyperparameters, chances):
    agent = wq.QLearning(double=True, **hyperparameters)
    state = with_values(agent.init(KEY, SPEC), np.stack([Q + GAP, Q - GAP], 1)[..., None])
    assert_acts_with(chances, agent, state._replace(state_visits=np.full(4, 31, np.uint32)))


def test_state_visits_are_counted():
    state = last_state(wq.QLearning(), TRANSITIONS)
    np.testing.assert_array_equal(state.state_visits, np.bincount(TRANSITIONS.observation))


def test_softmax_survives_values_of_a_million_and_a_masked_best():
    agent = wq.QLearning(exploration="boltzmann", q_max=600_000)
    state = with_values(agent.init(KEY, SPEC), [[[1e6]], [[2e6]], [[1e6]]])
    assert_acts_with([0.5, 0, 0.5], agent, state, mask=np.array([True, False, True]))


def test_heads_start_from_independent_normal_draws():
    values = wq.BootstrappedQ(q_min=2, q_max=10, num_heads=200).init(KEY, SPEC).tables.values
    assert stats.kstest(np.ravel(values[:, :, 0]), stats.norm(6, 4).cdf).pvalue > 1e-3


def test_one_head_is_followed_until_the_episode_ends():
    transitions = random_transitions(3_000)
    _, states = history(wq.BootstrappedQ(num_heads=4), transitions)
    ended = transitions.terminated | transitions.truncated
    assert not np.diff(states.head)[~ended[1:]].any()
    for ending in (transitions.terminated, transitions.truncated):
        jumps = np.diff(states.head)[ending[1:]] % 4
        assert stats.chisquare(np.bincount(jumps, minlength=4)).pvalue > 1e-3


@wq.frozen
class FixedHeads(wq.BootstrappedQ):
    """Two heads slightly prefer action 0, and one strongly prefers action 1."""

    def init(self, key, spec):
        return with_values(super().init(key, spec), [[[1, 1, 0]], [[0, 0, 99]]])

    def update(self, key, state, transition):
        return state


@pytest.mark.usefixtures("quick_kernels")
def test_it_acts_by_one_head_and_is_evaluated_by_the_majority():
    agent, arms = FixedHeads(num_heads=3), wq.FiniteMDP.from_arrays(np.ones((1, 2, 1)), [[1, 2]])
    assert_acts_with([0, 1], agent, agent.init(KEY, arms.spec)._replace(head=2))
    assert wq.sweep(agent, arms, steps=1_000, greedy_return=True).greedy_return.item() == 100
