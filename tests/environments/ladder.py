"""A small Gymnasium environment whose every transition is known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Ladder(gym.Env):
    """An episode starts on rung 0 or 1, climbs a rung a step, and ends on rung 2.

    The actions are 5 and 6. Action 6 pays `pay` times the rung that it reaches. With `masked`, it
    is illegal on rung 1, and only it is legal on rung 2. With `reuses`, every observation is
    written into one array.
    """

    def __init__(self, terminates=True, masked=False, reuses=False, pay=1.0):
        self.terminates, self.masked, self.reuses, self.pay = terminates, masked, reuses, pay
        self.observation_space = spaces.Box(0, 1, (3,), np.float32)
        self.action_space = spaces.Discrete(2, start=5)
        self.buffer, self.visits = np.zeros(3, np.float32), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rung = int(self.np_random.integers(2))
        return self.seen()

    def step(self, action):
        assert action in (5, 6)
        assert not self.masked or MASKS[self.rung][action - 5]
        self.rung += 1
        self.visits.append(self.rung)
        (observation, info), is_over = self.seen(), self.rung == 2
        reward = self.pay * self.rung * (action - 5)
        return (
            observation,
            reward,
            is_over and self.terminates,
            is_over and not self.terminates,
            info,
        )

    def seen(self):
        self.buffer[:] = np.eye(3)[self.rung]
        info = {"action_mask": np.int8(MASKS[self.rung])} if self.masked else {}
        return self.buffer if self.reuses else self.buffer.copy(), info


MASKS = [[1, 1], [1, 0], [0, 1]]


class Altered(gym.Wrapper):
    """`change` gets what `step` returned, as a list, from the third step on."""

    def __init__(self, env, change):
        super().__init__(env)
        self.change, self.steps = change, 0

    def step(self, action):
        outcome, self.steps = self.env.step(action), self.steps + 1
        return self.change(list(outcome)) if self.steps >= 3 else outcome


def make_ladder(pay=1.0):
    return Ladder(pay=pay)
