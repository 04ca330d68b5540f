"""This file is a source of environments, as one in wqljax/deep/envs/ would be."""

import contextlib
import dataclasses
import sys

import numpy as np
import pytest

import wqljax as wq
from tests.deep.atari.toy import table_agent
from wqljax.deep import envs
from wqljax.deep.envs.base import FrameStack, HostTask, TimeStep


class TwoSteps:
    """Action 1 pays 1 at the first step and 2 at the second, which ends the episode."""

    def __init__(self, count):
        self.time = np.zeros(count, int)

    def reset(self):
        return np.eye(3, dtype=np.float32)[self.time, None], None

    def send(self, actions):
        self.actions = actions

    def receive(self):
        self.time += 1
        final, reward, ended = self.reset()[0], self.actions * self.time, self.time == 2
        self.time[ended] = 0
        return TimeStep(self.reset()[0], final, reward, ended, reward, ended)


class TwoStepsTask(HostTask):
    def open(self, count, random):
        return contextlib.nullcontext(TwoSteps(count))


def make_task(env, params):
    spec, frames = wq.deep.Spec(observation_shape=(3,), num_actions=2), FrameStack((3,), "f4")
    return TwoStepsTask(name=env, spec=spec, record="{}", frames=frames) if env == "two" else None


@pytest.fixture(autouse=True)
def source(monkeypatch):
    monkeypatch.setitem(sys.modules, "two_steps", sys.modules[__name__])
    monkeypatch.setattr(envs, "SOURCES", ["two_steps", *envs.SOURCES])


def test_a_new_source_trains_saves_and_is_evaluated(tmp_path):
    agent = dataclasses.replace(table_agent(), torso=wq.deep.MLP(()))
    _, results = wq.deep.train(
        agent, "two", steps=800, epoch_steps=800, num_envs=4, best_return=3, checkpoint=tmp_path
    )
    policy = wq.deep.load_policy(tmp_path)
    values = [policy.posteriors(observation).mean for observation in np.eye(3)[:2]]
    # With discount 1/2, the second step's best reward adds 1 to the first step's.
    np.testing.assert_allclose(values, [[1, 2], [0, 2]], atol=0.01)
    assert results.greedy_return.item() == results.best_return == 3
    assert wq.deep.evaluate(policy, "two", episodes=3).tolist() == [3, 3, 3]
    with pytest.raises(ValueError, match="batch_width can only be 1"):
        wq.deep.train(agent, "two", steps=800, batch_width=2)
