import numpy as np
import pytest

import wqljax as wq
from tests.tabular.experience import KEY, each_step, history, random_transitions


def numpy_delayed_q(transitions, m, epsilon1):
    """Strehl, Li and Littman's form, with time stamps. Each step's values, and the stops."""
    q, learns = np.full((4, 3), 20.0), np.ones((4, 3), bool)
    began, targets, changed = np.zeros((4, 3)), {}, 0
    tables, stops = [], 0
    for time, (s, a, reward, reached, discount) in enumerate(each_step(transitions), 1):
        learns[s, a] |= began[s, a] <= changed
        if learns[s, a]:
            if (s, a) not in targets:
                began[s, a], targets[s, a] = time, []
            targets[s, a].append(reward + discount * q[reached].max())
            if len(targets[s, a]) == m:
                average = np.mean(targets.pop((s, a)))
                if q[s, a] - average >= 2 * epsilon1:
                    q[s, a], changed = average + epsilon1, time
                elif began[s, a] > changed:
                    learns[s, a], stops = False, stops + 1
        tables.append(q.copy())
    return tables, stops


@pytest.mark.parametrize(("m", "epsilon1"), [(1, None), (4, 0.5)])
def test_a_plain_loop_gives_the_same_values_at_every_step(m, epsilon1):
    transitions = random_transitions(3_000)
    expected, stops = numpy_delayed_q(transitions, m, epsilon1 or 0.1)
    _, states = history(wq.DelayedQ(m=m, epsilon1=epsilon1), transitions)
    assert stops > 20
    np.testing.assert_allclose(states.table[..., 0], expected, atol=1e-4)


def test_a_small_gap_is_seen_below_values_of_a_million():
    spec = wq.TaskSpec(num_states=1, num_actions=1, discount=0.5, reward_range=(0, 2**19))
    agent = wq.DelayedQ(m=100, epsilon1=0.125)
    state = agent.init(KEY, spec)
    for _ in range(100):
        state = agent.update(KEY, state, wq.Transition(0, 0, 2.0**19 - 0.375, 0))
    assert agent.q_values(state).item() == 2**20 - 0.25


def test_it_starts_above_every_value_when_rewards_are_negative():
    spec = wq.TaskSpec(num_states=1, num_actions=1, discount=0.9, reward_range=(-9, -1))
    for agent in (wq.DelayedQ(), wq.MBIEEB(), wq.MWQL()):
        # One step to termination is worth -1, far above -1 / (1 - discount).
        assert agent.q_values(agent.init(KEY, spec)).item() == 0
