"""A gymnax environment with an action mask.

tests/data/checkpoint_unmasked identifies `Doors` by its text, so that class must never change.
"""

import jax.numpy as jnp
from gymnasium import spaces
from gymnax.environments import environment

import wqljax as wq


class Doors(environment.Environment):
    """Three steps. At step t door t is illegal and pays 10. Any other pays its place, from 0."""

    default_params = environment.EnvParams(max_steps_in_episode=3)

    def __init__(self, start=0):
        self.start = start

    def reset_env(self, key, params):
        return self.seen(jnp.int32(0)), environment.EnvState(time=jnp.int32(0))

    def step_env(self, key, state, action, params):
        door, time = action - self.start, state.time + 1
        reward = jnp.where(door == state.time, 10.0, door)
        return self.seen(time), environment.EnvState(time=time), reward, False, {}

    def seen(self, time):
        return {"clock": (time + 1, time / 4), "action_mask": jnp.arange(3) != time % 3}

    def action_space(self, params):
        return spaces.Discrete(3, start=self.start)

    def observation_space(self, params):
        clock = spaces.Tuple([spaces.Discrete(4, start=1), spaces.Box(0, 1, ())])
        return spaces.Dict(clock=clock, action_mask=spaces.MultiBinary(3))


# The best legal doors pay 2, 2 and 1.
BEST_LEGAL, BEST_ILLEGAL = 5, 30
AGENT = wq.deep.DoubleDQN(
    torso=wq.deep.MLP(()),
    rescale=True,
    discount=0.5,
    epsilon=1.0,
    optimizer="sgd",
    learning_rate=0.05,
    target_period=5,
    batch_size=8,
    learning_starts=6,
    replay_capacity=30,
)


def train(env, **options):
    return wq.deep.train(AGENT, env, epoch_steps=150, eval_episodes=1, batch_width=1, **options)
