"""A run of each kind that was stopped after its first epoch. The files never change."""

import shutil

import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from tests.deep import test_stored as gymnax
from tests.deep.atari import test_stored as atari
from tests.deep.atari.toy import Toy
from tests.support import STORED_V1
from tests.tabular.test_checkpoints import stored_sweep
from wqljax.deep.envs.atari import EMULATORS

pytestmark = pytest.mark.filterwarnings("ignore:the runs in .* were made with other")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED_V1.with_name("checkpoint_v3"), tmp_path / "copy")


def test_a_sweep_resumes(stored):
    xr.testing.assert_allclose(stored_sweep(stored / "sweep", 2), stored_sweep(None, 2))


def test_a_gymnax_training_gives_its_policy_and_resumes(stored):
    assert wq.deep.load_policy(stored / "gymnax").step == 20
    expected = wq.load_results(gymnax.RESULTS).tracked_particles
    np.testing.assert_allclose(
        gymnax.train(stored / "gymnax")[1].tracked_particles, expected, atol=1e-4
    )


def test_an_atari_training_gives_its_policy_and_resumes(stored, monkeypatch):
    monkeypatch.setitem(EMULATORS, "toy", Toy)
    so_far, policy = (
        wq.load_results(stored / "atari/so_far.nc"),
        wq.deep.load_policy(stored / "atari"),
    )
    assert (policy.step, policy.state.updates) == (6, 4)
    state, results = atari.train(wq.deep.atari.Game("Toy", emulator="toy"), stored / "atari")
    assert state.updates == 10
    assert results.loss[0, 0] == so_far.loss[0, 0]
