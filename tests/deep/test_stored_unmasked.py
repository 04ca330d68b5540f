"""Folders from the release that ignored action masks, `start` and the bounds of a Dict's parts."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import wqljax as wq
from tests.deep.doors import AGENT, BEST_ILLEGAL, Doors, train
from tests.support import STORED_V1
from wqljax.deep.envs.gymnax import as_trained, make_task
from wqljax.deep.training import plan_training

STORED = STORED_V1.with_name("checkpoint_unmasked")
# One instance, so that its trainings share compiled code.
DOORS = Doors()


@pytest.mark.filterwarnings("ignore:the runs in .* other versions")
def test_a_run_that_began_unmasked_resumes_grows_and_is_evaluated_so(tmp_path):
    folder = shutil.copytree(STORED / "from_0", tmp_path / "run")
    expected = wq.load_results(STORED / "uninterrupted.nc")
    began = "began without the action mask and without the observation's bounds"
    with pytest.warns(UserWarning, match=began):
        train(DOORS, steps=300, checkpoint=folder)
    with pytest.warns(UserWarning, match=began):
        _, results = train({"renamed": DOORS}, steps=600, seeds=2, checkpoint=folder)
    for name in ("online_return", "greedy_return", "loss", "uniform_return"):
        np.testing.assert_allclose(results[name].squeeze("task"), expected[name], rtol=1e-4)

    policy = wq.deep.load_policy(folder, seed=1)
    with pytest.warns(UserWarning, match="trained without the action mask"):
        assert wq.deep.evaluate(policy, DOORS, episodes=1) == BEST_ILLEGAL
    with pytest.warns(UserWarning, match="ignores the one in the observation"):
        assert policy(DOORS.seen(jnp.int32(0))) == 0


def test_unmasked_results_are_not_merged_with_masked_ones():
    old = wq.load_results(STORED / "uninterrupted.nc")
    described = plan_training(AGENT, DOORS, steps=600, epoch_steps=150, eval_episodes=1)
    new = old.sel(seed=[1]).assign_attrs(experiment=json.dumps(described.description()))
    with pytest.raises(ValueError, match=r"'Doors' stands for two tasks.*masked"):
        wq.merge([old.sel(seed=[0]), new])


def test_a_run_on_the_wrong_actions_is_not_resumed(tmp_path):
    folder = shutil.copytree(STORED / "from_minus_1", tmp_path / "run")
    wrong = "on the wrong actions, 0 to 2 in place of -1 to 1"
    with pytest.raises(FileExistsError, match=wrong):
        train(Doors(-1), steps=300, checkpoint=folder)
    with pytest.warns(UserWarning, match=wrong):
        task = as_trained(make_task(Doors(-1)), wq.deep.load_policy(folder).state.spec)
    assert task.source.action_start == 0
