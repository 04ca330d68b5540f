"""Every gymnax environment traces with its preset. Compiling each would take too long."""

import gymnax
import jax
import numpy as np
import pytest

import wqljax as wq
from wqljax.deep.device_loop import Loop
from wqljax.deep.envs import make_task

# The first must be downloaded, and the others have continuous actions.
LEFT_OUT = ("MNIST", "Pendulum", "MountainCarContinuous", "PointRobot", "Reacher", "Swimmer")


@pytest.mark.parametrize("name", [x for x in gymnax.registered_envs if not x.startswith(LEFT_OUT)])
def test_an_epoch_traces_and_keeps_the_states_form(name):
    preset = wq.deep.preset(name)
    task, agent = make_task(preset.env, preset.env_params), preset.agents["ddqn"]
    loop = Loop(task=task, epoch_steps=8, num_envs=1, eval_episodes=2, eval_epsilon=0.0)
    before = jax.eval_shape(lambda seed: loop.start(agent, seed), np.uint32(0))
    after, metrics = jax.eval_shape(lambda run: loop.advance(None, agent, run, np.int32(0)), before)
    forms = [[(x.shape, x.dtype) for x in jax.tree.leaves(run)] for run in (before, after)]
    assert forms[0] == forms[1]
    assert {value.shape for value in metrics.values()} == {()}


def test_a_wrappers_setting_is_part_of_the_record():
    presets = [wq.deep.preset("CartPole", sticky=chance) for chance in (0, 0.1, 0.2, 0.2)]
    assert len({make_task(preset.env).record for preset in presets}) == 3


def test_rescaling_leaves_a_feature_without_two_bounds_alone():
    spec = wq.deep.Spec(observation_shape=(3,), num_actions=1, low=[2, 0, 5], high=[6, 1e38, 5])
    assert spec.rescaled(np.array([[2, 7, 5], [5, 0, 5]])).tolist() == [[-1, 7, 5], [0.5, 0, 5]]
