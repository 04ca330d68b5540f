"""Feed an agent made-up transitions, with no task behind them, and inspect what it does."""

import jax
import numpy as np
from scipy import stats

import wqljax as wq

KEY = jax.random.key(0)
STATES, ACTIONS, DISCOUNT = 4, 3, 0.9
SPEC = wq.TaskSpec(num_states=STATES, num_actions=ACTIONS, discount=DISCOUNT, reward_range=(-1, 2))
Z = stats.norm.ppf(0.9)


def random_transitions(count, seed=0):
    random = np.random.default_rng(seed)
    return wq.Transition(
        observation=random.integers(STATES, size=count),
        action=random.integers(ACTIONS, size=count),
        reward=random.uniform(-1, 2, count),
        next_observation=random.integers(STATES, size=count),
        terminated=random.random(count) < 0.1,
        truncated=random.random(count) < 0.1,
    )


def each_step(transitions):
    """State, action, reward, next state and discount."""
    return zip(*transitions[:4], np.where(transitions.terminated, 0, DISCOUNT), strict=True)


def history(agent, transitions, spec=SPEC):
    """The first state, and the states after each transition, stacked."""
    return jax.device_get(_history(agent, transitions, spec))


@jax.jit
def _history(agent, transitions, spec):
    def step(state, inputs):
        state = agent.update(inputs[0], state, inputs[1])
        return state, state

    first, keys = agent.init(KEY, spec), jax.random.split(KEY, len(transitions.reward))
    return first, jax.lax.scan(step, first, (keys, transitions))[1]


def last_state(agent, transitions, spec=SPEC):
    """For an update that uses no randomness. Unlike a scan, it compiles once for any length."""
    state = agent.init(KEY, spec)
    for index in range(len(transitions.reward)):
        step = wq.Transition(*(None if column is None else column[index] for column in transitions))
        state = agent.update(KEY, state, step)
    return state


@jax.jit
def sampled_actions(agent, state, observation=0, mask=None):
    """The actions that 20,000 different keys give."""
    keys = jax.random.split(KEY, 20_000)
    return jax.vmap(lambda key: agent.act(key, state, observation, mask))(keys)


def assert_acts_with(chances, agent, state, observation=0, mask=None):
    actions, chances = sampled_actions(agent, state, observation, mask), np.asarray(chances, float)
    counts = np.bincount(actions, minlength=len(chances))
    assert not counts[chances == 0].any()
    if np.count_nonzero(chances) > 1:
        expected = len(actions) * chances[chances > 0]
        assert stats.chisquare(counts[chances > 0], expected).pvalue > 1e-3
