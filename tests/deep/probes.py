"""Tiny gymnax environments whose true values are known."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

import wqljax as wq

# Each cell's rewards for the two actions, its successor, and whether leaving it terminates.
#   0     one step: the value is the reward
#   1, 2  two steps: the value of 1 is the discounted reward of the better action in 2
#   3, 4  the step from 4 to 2 is truncated, so its target must bootstrap from 2
#   5, 6  the step from 6 is both terminal and truncated, and counts as terminal
_REWARDS = np.array([[1, -1], [0, 0], [0, 1], [0, 0], [0.5, 0.5], [0, 0], [0.5, 0.5]], np.float32)
_NEXT = np.array([2, 2, 0, 4, 2, 6, 2])
_TERMINATES = np.array([1, 0, 1, 0, 0, 0, 1], bool)
_STARTS = np.array([0, 1, 3, 5])
CELLS = np.eye(7, dtype=np.float32)


def true_values(g):
    return [[1, -1], [g, g], [0, 1], [g * (0.5 + g)] * 2, [0.5 + g] * 2, [g / 2] * 2, [0.5] * 2]


@struct.dataclass
class State(environment.EnvState):
    cell: int


class Probe(environment.Environment):
    """A reset never leads to cell 2, so bootstrapping from the next episode's start would show."""

    default_params = environment.EnvParams(max_steps_in_episode=2)

    def reset_env(self, key, params):
        cell = jnp.asarray(_STARTS)[jax.random.bits(key) % 4]
        return self.seen(cell), State(time=0, cell=cell)

    def step_env(self, key, state, action, params):
        cell, rewards, ends = (jnp.asarray(x)[state.cell] for x in (_NEXT, _REWARDS, _TERMINATES))
        return self.seen(cell), State(time=state.time + 1, cell=cell), rewards[action], ends, {}

    def seen(self, cell):
        return jax.nn.one_hot(cell, 7)

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1, (7,))


class NumberedProbe(Probe):
    def seen(self, cell):
        return cell

    def observation_space(self, params):
        return spaces.Discrete(7)


PROBE = Probe()
# A linear network on one-hot cells is a table. Random actions visit every state-action pair.
TABLE = {
    "torso": wq.deep.MLP(()),
    "epsilon": 1.0,
    "optimizer": "sgd",
    "learning_rate": 0.2,
    "target_period": 5,
    "learning_starts": 20,
    "replay_capacity": 300,
}


def pick(state, *index):
    return jax.tree.map(lambda x: x[index], state)
