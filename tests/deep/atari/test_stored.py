"""What a release has stored stays readable. The files never change."""

import shutil

import numpy as np
import pytest

import wqljax as wq
from tests.deep.atari.toy import stacks_at
from tests.support import STORED_V1

CHECKPOINT = STORED_V1.with_name("checkpoint_v1_atari")


def train(toy, checkpoint):
    """Two epochs of 6 steps. The stored folder was killed just after the first."""
    small = {"batch_size": 2, "learning_starts": 2, "replay_capacity": 8, "optimizer": "sgd"}
    agent = wq.deep.PDQN(torso=wq.deep.MLP((1,)), num_particles=2, **small)
    return wq.deep.atari.train(agent, toy, steps=12, epoch_steps=6, checkpoint=checkpoint)


def test_checkpoint_version_1_gives_its_results_and_policy_and_resumes(toy, tmp_path):
    folder = shutil.copytree(CHECKPOINT, tmp_path / "run")
    so_far, policy = wq.load_results(folder / "so_far.nc"), wq.deep.load_policy(folder)
    assert so_far.frame.values.tolist() == [24, 48]
    assert (policy.step, policy.state.updates) == (6, 4)
    q = policy.posteriors(np.moveaxis(stacks_at(0), 0, -1))
    assert float(q.std.mean()) == pytest.approx(0.5, abs=0.05)
    state, results = train(toy, folder)
    assert state.updates == 10
    assert results.episodes.values.tolist() == [[1, 1]]
    assert results.loss[0, 0] == so_far.loss[0, 0]
    assert np.isfinite(results.loss).all()
