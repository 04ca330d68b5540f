"""A game whose every number is known, in place of an emulator."""

import flax.linen as nn
import jax
import numpy as np

import wqljax as wq
from wqljax.deep.envs.atari import Step

LENGTH, LIFE_LOST_AT, PAY = 6, 2, 5


class Toy:
    """Six steps, and one of two lives is lost in the second. Action 1 pays 5, and 0 nothing.

    Every pixel of a frame is the number of steps played.
    """

    pads_with_zeros = False
    num_actions = 2

    def __init__(self, game, seeds, sticky, max_steps, colour):
        self.time, self.max_steps = np.zeros(len(seeds), int), max_steps

    @staticmethod
    def games():
        return ["Toy-v5"]

    def reset(self):
        return stacks_at(self.time), self.lives()

    def send(self, actions):
        self.actions = actions

    def receive(self):
        arrived = self.time + 1
        game_over = arrived == LENGTH
        timed_out = ~game_over & (arrived == self.max_steps)
        self.time = np.where(game_over | timed_out, 0, arrived)
        seen, reward = (stacks_at(self.time), stacks_at(arrived)), PAY * self.actions
        return Step(*seen, reward, self.lives(), game_over, timed_out)

    def lives(self):
        return 2 - (self.time >= LIFE_LOST_AT)

    def close(self):
        pass


def stacks_at(times):
    frames = np.maximum(np.add.outer(times, [-3, -2, -1, 0]), 0).astype(np.uint8)
    return np.broadcast_to(frames[..., None, None], (*frames.shape, 84, 84)).copy()


class Clock(nn.Module):
    """The newest frame's time, one-hot, which makes the heads tables."""

    def __call__(self, observations):
        return jax.nn.one_hot(observations[:, 0, 0, -1].astype(int), LENGTH + 1)


def table_agent(**changes):
    settings = {"discount": 0.5, "learning_rate": 0.5, "epsilon": 1.0, "target_period": 10}
    sizes = {"batch_size": 8, "learning_starts": 8, "steps_per_update": 2, "replay_capacity": 40}
    return wq.deep.DoubleDQN(torso=Clock(), optimizer="sgd", **settings | sizes | changes)
