"""Feed an agent made-up transitions, with no task behind them, and inspect what it does."""

import functools

import jax
import numpy as np
from scipy import stats

import wqljax as wq

KEY = jax.random.key(0)
STATES, ACTIONS, DISCOUNT = 4, 3, 0.9
SPEC = wq.TaskSpec(num_states=STATES, num_actions=ACTIONS, discount=DISCOUNT, reward_range=(-1, 2))
Z = stats.norm.ppf(0.9)

# For code that runs briefly: these options make XLA compile about three times as fast.
quick_jit = functools.partial(
    jax.jit,
    compiler_options={
        "xla_backend_optimization_level": 0,
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
    },
)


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


def states_after(agent, transitions, spec):
    """Yield the agent's first state, and then its state after each transition.

    Unlike a scan, plain calls share one compiled update among all lengths and hyperparameters.
    """
    yield (state := agent.init(KEY, spec))
    for index in range(len(transitions.reward)):
        step = wq.Transition(*(None if column is None else column[index] for column in transitions))
        yield (state := agent.update(_step_keys()[index], state, step))


def history(agent, transitions, spec=SPEC):
    """The first state, and the states after each transition, stacked."""
    first, *later = jax.device_get(list(states_after(agent, transitions, spec)))
    return first, jax.tree.map(lambda *arrays: np.stack(arrays), *later)


def last_state(agent, transitions, spec=SPEC):
    *_, last = states_after(agent, transitions, spec)
    return last


def sampled_actions(agent, state, observation=0, mask=None):
    """The actions that 20,000 different keys give."""
    return np.asarray(_sampled_actions(agent, state, observation, mask))


@functools.cache
def _step_keys():
    data = np.asarray(jax.random.key_data(jax.random.split(KEY, 3_000)))
    return [jax.random.wrap_key_data(row) for row in data]


@quick_jit
def _sampled_actions(agent, state, observation, mask):
    keys = jax.random.split(KEY, 20_000)
    return jax.vmap(lambda key: agent.act(key, state, observation, mask))(keys)


def assert_acts_with(chances, agent, state, observation=0, mask=None):
    actions, chances = sampled_actions(agent, state, observation, mask), np.asarray(chances, float)
    counts = np.bincount(actions, minlength=len(chances))
    assert not counts[chances == 0].any()
    if np.count_nonzero(chances) > 1:
        expected = len(actions) * chances[chances > 0]
        assert stats.chisquare(counts[chances > 0], expected).pvalue > 1e-3
