"""A training that grows, or that a callback watches, equals a plain one made in one go."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from tests.deep.atari.test_resuming import Killed, die, interrupt
from tests.deep.test_stored import AGENT, CHECKPOINT, SEA
from wqljax.deep.device_training import DeviceBatch

pytestmark = pytest.mark.filterwarnings("error:.*(run|start) again")

OTHER = dataclasses.replace(AGENT, learning_rate=0.25)


def train(agent=AGENT, env=SEA, **options):
    cells = wq.deep.deep_sea_cells(2)
    usual = {"steps": 60, "epoch_steps": 20, "track_observations": cells, "batch_width": 1}
    return wq.deep.train(agent, env, **usual | {"checkpoint_seconds": 0} | options)


def assert_same(found, expected):
    xr.testing.assert_identical(found[1], expected[1])
    assert_same_states(found[0], expected[0])


def assert_same_states(*states):
    np.testing.assert_equal(*jax.device_get(list(map(jax.tree.leaves, states))))


# The first call, the second, the epochs that it adds, and where the first one's run is in it.
DIRECTIONS = {
    "steps": ({"steps": 20}, {}, 2, {}),
    "grid": (
        {"grid": {"learning_rate": [0.5]}},
        {"grid": {"learning_rate": [0.25, 0.5]}},
        3,
        {"learning_rate": 0.5},
    ),
    "settings": (
        {"settings": [{"learning_rate": 0.5}]},
        {"settings": [{"learning_rate": 0.25}, {"learning_rate": 0.5}]},
        3,
        {"learning_rate": 0.5},
    ),
    "agents": ({}, {"agent": {"new": OTHER, "old": AGENT}}, 3, {"agent": "old"}),
    "tasks": ({"env": {"old": SEA}}, {"env": {"new": SEA, "old": SEA}}, 3, {"task": "old"}),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_growing_runs_only_what_is_missing_even_with_a_kill(direction, tmp_path, monkeypatch):
    first, second, added, where = DIRECTIONS[direction]
    expected = train(**second)
    train(**first, checkpoint=tmp_path)
    calls = interrupt(monkeypatch, DeviceBatch, "advance", 2, die)
    with pytest.raises(Killed):
        train(**second, checkpoint=tmp_path)
    assert_same(train(**second, epoch_steps=None, checkpoint=tmp_path), expected)
    # The kill lost an epoch.
    assert len(calls) == added + 1
    params = jax.tree.map(lambda x: x[1, 0] if where else x[0], expected[0].params)
    assert_same_states(wq.deep.load_policy(tmp_path, **where).state.params, params)


def test_every_run_of_every_call_has_its_policy(tmp_path):
    train(steps=20, checkpoint=tmp_path)
    train(steps=40, grid={"learning_rate": [0.5]}, checkpoint=tmp_path)
    for where, rate, step in (({}, AGENT.learning_rate, 20), ({"learning_rate": 0.5}, 0.5, 40)):
        policy = wq.deep.load_policy(tmp_path, **where)
        assert (policy.agent.learning_rate, policy.step) == (rate, step)
    train({"other": OTHER}, checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"give agent=, one of \['PDQN', 'other'\]"):
        wq.deep.load_policy(tmp_path)
    assert [wq.deep.load_policy(tmp_path, agent=x).step for x in ("PDQN", "other")] == [20, 60]


def test_fewer_steps_give_the_stored_curves_and_no_later_states(tmp_path):
    train(checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="past 40 steps.* states are None"):
        states, results = train(steps=40, checkpoint=tmp_path)
    assert states is None
    xr.testing.assert_identical(results, train(steps=40)[1])
    assert wq.deep.load_policy(tmp_path).step == 60


def test_without_states_the_policy_stays_and_more_steps_start_again(tmp_path):
    train(steps=40, keep_states=False, checkpoint=tmp_path)
    assert wq.deep.load_policy(tmp_path).step == 40
    with pytest.warns(UserWarning, match="lacks the final states"):
        assert_same(train(checkpoint=tmp_path), train())


def test_a_checkpoint_of_version_1_grows(tmp_path):
    folder, grid = shutil.copytree(CHECKPOINT, tmp_path / "run"), [0.5, AGENT.learning_rate]
    found = train(grid={"learning_rate": grid}, checkpoint=folder)[1].tracked_particles
    np.testing.assert_allclose(found[1], train()[1].tracked_particles, atol=1e-4)
    assert wq.deep.load_policy(folder, learning_rate=grid[1]).step == 60


def test_a_callback_sees_all_runs_stops_them_and_the_folder_resumes(tmp_path):
    options, seen = {"seeds": 3, "checkpoint": tmp_path, "checkpoint_seconds": 1e9}, []
    states, stopped = train(**options, callback=lambda results: results.sizes["epoch"] == 2)
    shorter = train(seeds=3, steps=40)
    xr.testing.assert_equal(stopped, shorter[1])
    assert_same_states(states, shorter[0])
    assert (stopped.attrs["steps"], stopped.attrs["planned_steps"]) == (40, 60)
    assert wq.deep.load_policy(tmp_path, seed=2).step == 40
    assert_same(train(**options, callback=seen.append), train(seeds=3))
    assert [results.sizes["epoch"] for results in seen] == [3]


def test_a_metric_is_recorded_as_a_training_grows(tmp_path):
    metrics = {"updates": lambda agent, state: jax.numpy.array([state.updates, agent.discount])}
    before, _ = train(steps=20, metrics=metrics, checkpoint=tmp_path)
    after, results = train(steps=40, metrics=metrics, checkpoint=tmp_path)
    assert 0 < before.updates < after.updates
    expected = [[x.updates.item(), AGENT.discount] for x in (before, after)]
    np.testing.assert_allclose(results.updates.sel(seed=0), expected)


def test_the_stored_epoch_comes_before_a_presets(tmp_path):
    train(steps=20, checkpoint=tmp_path)
    options = {"epoch_steps": 60, "track_observations": wq.deep.deep_sea_cells(2)}
    preset = dataclasses.replace(wq.deep.preset("DeepSea", size=2), env=SEA, options=options)
    _, results = preset.train(AGENT, steps=60, checkpoint=tmp_path)
    assert results.step.values.tolist() == [20, 40, 60]
