"""Prediction, SARSA and Expected SARSA."""

import numpy as np
import pytest

import wqljax as wq
from tests.support import random_task
from tests.tabular.experience import (
    KEY,
    SPEC,
    Z,
    assert_acts_with,
    each_step,
    last_state,
    random_transitions,
)

POLICY = np.random.default_rng(0).dirichlet(np.ones(3), 4)
TRANSITIONS = random_transitions(300)._replace(next_action=np.arange(300) % 3)


def optimistic(row):
    bounds = row @ [1, Z]
    return (bounds == bounds.max()) / np.sum(bounds == bounds.max())


@pytest.mark.parametrize(
    ("kind", "hyperparameters", "weigh"),
    [
        (wq.WassersteinSARSA, {}, lambda row, reached, chosen: np.eye(3)[chosen]),
        (wq.WassersteinExpectedSARSA, {}, lambda row, reached, chosen: optimistic(row)),
        (
            wq.WassersteinTD,
            {"policy": POLICY, "step_size_power": 0.2},
            lambda row, reached, chosen: POLICY[reached],
        ),
    ],
)
def test_a_plain_loop_gives_the_same_posteriors(kind, hyperparameters, weigh):
    table, visits = np.tile([5.0, 4.0], (4, 3, 1)), np.zeros((4, 3))
    for step, chosen in zip(each_step(TRANSITIONS), TRANSITIONS.next_action, strict=True):
        s, a, reward, reached, discount = step
        v_next = weigh(table[reached], reached, chosen) @ table[reached]
        visits[s, a] += 1
        table[s, a] += visits[s, a] ** -0.2 * (discount * v_next + [reward, 0] - table[s, a])

    agent = kind(prior=wq.Gaussian(5.0, 4.0), **hyperparameters)
    q = agent.posteriors(last_state(agent, TRANSITIONS))
    np.testing.assert_allclose(np.stack([q.mean, q.std], -1), table, atol=2e-5)


def test_expected_sarsa_is_wql_with_a_coherent_estimator():
    form = {"family": "particles", "exploration": "posterior", "num_particles": 4}
    agents = wq.WassersteinExpectedSARSA(**form), wq.WQL(estimator="posterior", **form)
    ours, wql = (agent.posteriors(last_state(agent, TRANSITIONS)).values for agent in agents)
    np.testing.assert_array_equal(ours, wql)


def test_sarsa_asks_for_the_next_action():
    agent = wq.WassersteinSARSA()
    with pytest.raises(ValueError, match="next_action must be one integer from 0 to 2, got None"):
        agent.update(KEY, agent.init(KEY, SPEC), wq.Transition(0, 0, 0.0, 1))


def prediction_errors(agent, mdp, policy, steps):
    """RMS errors over seeds and pairs after steps / 100 and steps, and the last std."""
    states = np.flatnonzero(~mdp.terminal)
    results = wq.sweep(
        agent, mdp, steps=steps, epoch_steps=steps // 100, seeds=8, track_states=states
    ).isel(epoch=[0, -1])
    errors = results.tracked_mean - wq.evaluate_policy(mdp, policy).q[states]
    early, late = np.sqrt((errors**2).mean(["seed", "tracked_state", "action"])).values
    return early, late, results.tracked_std.isel(epoch=-1).max()


@pytest.mark.parametrize(
    "agent",
    [
        wq.WassersteinTD(policy=POLICY, epsilon=0.2),
        wq.WassersteinTD(policy=[2, 0, 1, 0], epsilon=0.5, family="particles", num_particles=4),
    ],
    ids=["probabilities", "actions"],
)
def test_prediction_converges_to_the_exact_values_of_the_policy(agent):
    early, late, std = prediction_errors(agent, random_task(), agent.policy, 1_000_000)
    # The values are about 4. A hundred times the steps give a tenth of the error.
    assert late < 0.03
    assert 6 < early / late < 16
    assert std < 1e-4


def test_prediction_converges_at_a_discount_of_0_99_where_wqls_step_size_does_not():
    chain, uniform = wq.mdps.chain(), np.full((5, 2), 0.5)
    converging = prediction_errors(wq.WassersteinTD(), chain, uniform, 1_000_000)[1]
    noisy = prediction_errors(wq.WassersteinTD(step_size_power=0.2), chain, uniform, 1_000_000)[1]
    # Rewards have a std of about 2, so no estimator beats 2 / (1 - 0.99) / √1e6 = 0.2 by much.
    assert converging < 0.4
    assert noisy > 5 * converging


@pytest.mark.parametrize(
    ("hyperparameters", "mask", "chances"),
    [
        ({"policy": [[0.2, 0.0, 0.8]] * 4}, None, [0.2, 0, 0.8]),
        ({"policy": [1] * 4, "epsilon": 0.3}, None, [0.1, 0.8, 0.1]),
        ({"policy": [[0.2, 0.2, 0.6]] * 4}, [False, True, True], [0, 0.25, 0.75]),
        ({"policy": [1] * 4}, [True, False, True], [0.5, 0, 0.5]),
    ],
)
def test_prediction_follows_its_policy_among_the_legal_actions(hyperparameters, mask, chances):
    agent = wq.WassersteinTD(**hyperparameters)
    assert_acts_with(chances, agent, agent.init(KEY, SPEC), mask=mask and np.array(mask))


@pytest.mark.parametrize(
    ("policy", "message"),
    [([0, 1], r"actions of shape \[4\]"), ([0, 1, 2, 3], "action 3"), (POLICY / 2, "sum to 1")],
)
def test_a_policy_that_does_not_fit_the_task_is_refused(policy, message):
    with pytest.raises(ValueError, match=message):
        wq.sweep(wq.WassersteinTD(policy=policy), random_task(), steps=1_001)
