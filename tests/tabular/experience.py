"""Transitions to feed an agent, with no task behind them."""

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

    def step(state, inputs):
        state = agent.update(inputs[0], state, inputs[1])
        return state, state

    def run(transitions):
        first, keys = agent.init(KEY, spec), jax.random.split(KEY, len(transitions.reward))
        return first, jax.lax.scan(step, first, (keys, transitions))[1]

    return jax.tree.map(np.asarray, jax.jit(run)(transitions))


def last_state(agent, transitions, spec=SPEC):
    return jax.tree.map(lambda states: states[-1], history(agent, transitions, spec)[1])


def assert_acts_with(chances, agent, state, observation=0, mask=None):
    keys, chances = jax.random.split(KEY, 20_000), np.asarray(chances, float)
    actions = jax.jit(jax.vmap(lambda key: agent.act(key, state, observation, mask)))(keys)
    counts = np.bincount(actions, minlength=len(chances))
    assert not counts[chances == 0].any()
    if np.count_nonzero(chances) > 1:
        assert stats.chisquare(counts[chances > 0], len(keys) * chances[chances > 0]).pvalue > 1e-3
