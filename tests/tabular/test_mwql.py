import numpy as np
import pytest

import wqljax as wq
from tests.tabular.experience import (
    KEY,
    SPEC,
    Z,
    assert_acts_with,
    each_step,
    last_state,
    random_transitions,
)


def numpy_mwql(transitions, bonus_scale, run_length):
    """Means and total stds, and how often the cap applied. The rewards lie in [0, 2]."""
    q_max, a = 20, (2 + 0.9) / (2 * 0.1)
    bonus = bonus_scale * 0.9 * q_max * np.sqrt(a * np.log(4 * 3 * run_length / 0.1)) / Z
    mean, std = np.full((4, 3), float(q_max)), np.full((4, 3), bonus)
    inner, visits, capped = np.zeros((4, 3)), np.zeros((4, 3)), 0
    for s, action, reward, reached, discount in each_step(transitions):
        best = np.argmax(mean[reached] + Z * std[reached])
        next_std = min(std[reached, best], max(q_max - mean[reached, best], 0) / Z)
        capped += next_std < std[reached, best]
        pair = (s, action)
        visits[pair] += 1
        alpha, beta = a / (a - 1 + visits[pair]), 1 / np.sqrt(a - 1 + visits[pair])
        mean[pair] += alpha * (reward + discount * mean[reached, best] - mean[pair])
        inner[pair] += alpha * (discount * next_std - inner[pair])
        std[pair] = inner[pair] + beta * bonus
    return mean, std, capped


@pytest.mark.parametrize("bonus_scale", [1, 0.02])
def test_a_plain_loop_gives_the_same_posteriors(bonus_scale):
    spec = wq.TaskSpec(num_states=4, num_actions=3, discount=0.9, reward_range=(0, 2))
    transitions = random_transitions(600)
    transitions = transitions._replace(reward=abs(transitions.reward))
    agent = wq.MWQL(bonus_scale=bonus_scale, run_length=5_000)
    q = agent.posteriors(last_state(agent, transitions, spec))
    mean, std, capped = numpy_mwql(transitions, bonus_scale, 5_000)
    assert capped == 600 if bonus_scale == 1 else 0 < capped < 300
    np.testing.assert_allclose([q.mean, q.std], [mean, std], rtol=1e-4)


def test_it_tries_every_action_before_it_repeats_one():
    agent = wq.MWQL()
    state = agent.update(KEY, agent.init(KEY, SPEC), wq.Transition(0, 1, 2.0, 0))
    assert_acts_with([0.5, 0, 0.5], agent, state)


@pytest.mark.usefixtures("quick_kernels")
def test_a_sweep_gives_it_the_run_length_unless_it_has_one():
    agents = {"unset": wq.MWQL(), "same": wq.MWQL(run_length=2e3), "long": wq.MWQL(run_length=1e9)}
    std = wq.sweep(agents, wq.mdps.chain(), steps=2_000, posteriors=True).q_std
    np.testing.assert_array_equal(std.sel(agent="unset"), std.sel(agent="same"))
    assert std.sel(agent="long").mean() > 1.2 * std.sel(agent="same").mean()
