"""One deterministic task as a table, a JAX simulator and a Gymnasium environment; and coins."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import wqljax as wq

# State 5 is terminal. The others have two or three legal actions.
NEXT = np.array([[1, 2, 0], [0, 3, 2], [4, 2, 1], [3, 5, 0], [5, 1, 4], [5, 5, 5]])
REWARDS = np.array([[0, 1, -1], [2, 0, 1], [0, 1, -2], [1, 4, 0], [-1, 0, 2], [0, 0, 0]]) / 4
LEGAL = np.array([[1, 1, 0], [1, 1, 1], [0, 1, 1], [1, 1, 0], [1, 0, 1], [0, 0, 0]], bool)
SETTINGS = {"discount": 0.9, "horizon": 6, "reward_range": (-0.5, 1)}


def table(**changes):
    legal, terminal = LEGAL.copy(), np.arange(6) == 5
    legal[5] = True
    options = {"available": legal, "terminal": terminal} | SETTINGS | changes
    return wq.FiniteMDP.from_arrays(np.eye(6)[NEXT], REWARDS, **options)


class Simulator:
    num_states, num_actions = 6, 3

    def reset(self, key):
        return {"at": 0}, 0

    def step(self, key, state, action):
        at = jnp.asarray(NEXT)[state["at"], action]
        return {"at": at}, at, jnp.asarray(REWARDS)[state["at"], action], at == 5

    def action_mask(self, state):
        return jnp.asarray(LEGAL)[state["at"]]


class Env(gymnasium.Env):
    """Its observations start at 10, and its actions at -1."""

    def __init__(self):
        self.observation_space = gymnasium.spaces.Discrete(6, start=10)
        self.action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return 10, {"action_mask": LEGAL[0]}

    def step(self, action):
        assert LEGAL[self.at, action + 1]
        reward, self.at = REWARDS[self.at, action + 1], NEXT[self.at, action + 1]
        return 10 + self.at, reward, self.at == 5, False, {"action_mask": LEGAL[self.at]}


class Coins:
    """Three tosses an episode, each of which pays 1 with probability `chance` + 0.5 * action."""

    num_states, num_actions = 4, 2

    def __init__(self, chance=0.25):
        self.chance = chance

    def reset(self, key):
        return 0, 0

    def step(self, key, tosses, action):
        reward = jax.random.bernoulli(key, self.chance + 0.5 * action)
        return tosses + 1, tosses + 1, reward, tosses == 2
