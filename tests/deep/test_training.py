"""One agent, epoch length and batch width throughout, so that the loop compiles once a device."""

import dataclasses
import json
import shutil
import struct

import filelock
import gymnax
import jax
import numpy as np
import pytest
from gymnax.wrappers.purerl import GymnaxWrapper
from tensorboardX.proto.event_pb2 import Event

import wqljax as wq
from tests.deep.probes import CELLS, PROBE, TABLE, pick, true_values
from tests.support import xla_defaults
from wqljax.deep.device_training import DeviceBatch
from wqljax.deep.training import plan_training

deep = wq.deep
AGENT = deep.PDQN(num_particles=3, steps_per_update=2, encoding="binary", **TABLE)
GRID = {"discount": [0.5, 0.9], "learning_rate": [0.0, 0.3]}


def train(agent=AGENT, env=PROBE, **options):
    fixed = {"steps": 12_000, "epoch_steps": 3_000, "num_envs": 4, "batch_width": 2}
    fixed |= {"seeds": [7, 3], "best_return": 0.75, "track_observations": CELLS}
    return deep.train(agent, env, **fixed | options)


def assert_same(first, second):
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(state)) for state, _ in (first, second))
    )
    assert first[1].identical(second[1])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Compiled as for a user, because the tests of repeatability compare their bits with it."""
    folder = tmp_path_factory.mktemp("trained")
    with xla_defaults():
        return (*train(grid=GRID, checkpoint=folder), folder)


def test_the_states_leading_axes_are_the_results(trained):
    state, results, _ = trained
    assert results.loss.dims == ("discount", "learning_rate", "seed", "epoch")
    # Four environments make two updates a step, from the step that reaches learning_starts.
    np.testing.assert_array_equal(state.updates, np.full((2, 2, 2), (12_000 - 16) / 2))
    q = AGENT.posteriors(pick(state, 1, 1, 0), CELLS[1])
    np.testing.assert_allclose(q.mean, true_values(0.9)[1], atol=0.02)
    last = results.sel(discount=0.9, learning_rate=0.3, seed=7, tracked_state=1, epoch=3)
    np.testing.assert_allclose(q.values, last.tracked_particles, atol=1e-6)
    with pytest.raises(ValueError, match="expected one run's state"):
        AGENT.posteriors(state, CELLS[1])


@pytest.mark.usefixtures("default_xla")
def test_a_run_depends_on_its_own_seed_and_settings_and_compiles_nothing_new(trained, compilations):
    agent = dataclasses.replace(AGENT, discount=0.9, learning_rate=0.3)
    _, alone = train(agent, seeds=[5, 7, 3], steps=6_000)
    assert not [seen for seen in compilations if "advance" in seen["fun_name"]]
    among = trained[1].sel(discount=0.9, learning_rate=0.3, drop=True).isel(epoch=[0, 1])
    assert alone.sel(seed=[7, 3]).equals(among)
    assert len(np.unique(alone.loss)) == 6
    assert train(agent, seeds=[3], steps=6_000)[1].equals(among.sel(seed=[3]))


def test_the_sweeps_statistics_storage_and_plots_serve_a_training(trained, tmp_path):
    results = wq.load_results(wq.save_results(trained[1], tmp_path))
    assert results.identical(trained[1])
    row, runs = wq.summarize(results).loc[0.5, 0.3], results.sel(discount=0.5, learning_rate=0.3)
    greedy, uniform = runs.greedy_return.values, float(results.uniform_return)
    assert row.final_return == pytest.approx(greedy[:, -1].mean())
    assert row.peak_return == pytest.approx(greedy.max(1).mean())
    assert row.score == pytest.approx(
        (runs.online_return.values.mean() - uniform) / (0.75 - uniform)
    )
    planted = results.assign(greedy_return=results.greedy_return + 9 * (results.discount > 0.7))
    assert wq.select_best(planted, by="final_return").discount == 0.9
    line = wq.plot_curves(runs, variable="spread").axes[0].lines[0]
    np.testing.assert_allclose(line.get_ydata(), runs.spread.mean("seed"), rtol=1e-5)
    assert wq.plot_heatmap(results, variable="peak_return").axes[0].get_xlabel() == "learning_rate"
    line = wq.plot_posteriors(runs, state=4).axes[0].lines[0]
    np.testing.assert_allclose(line.get_ydata(), runs.tracked_mean[0, :, 4, 0])


@pytest.mark.usefixtures("default_xla")
def test_a_nan_is_reported_with_its_seed_and_step_and_spoils_no_neighbour(trained):
    with pytest.warns(UserWarning, match=r"1 of 2 runs.*learning_rate=1e\+30, seed=7 at step 20"):
        _, results = train(grid={"discount": [0.5], "learning_rate": [1e30, 0.3]}, seeds=[7])
    assert results.nan_step.values.ravel().tolist() == [20, 0]
    assert results.online_return.isel(learning_rate=0).isnull().all()
    sound = {"discount": 0.5, "learning_rate": 0.3, "seed": 7}
    assert results.sel(sound).equals(trained[1].sel(sound))


def logged(folder):
    """The steps of each run's losses in TensorBoard's files: length, checksum, event, checksum."""
    steps = {}
    for file in sorted(folder.glob("*/events*")):
        rest = file.read_bytes()
        while rest:
            (length,) = struct.unpack("<Q", rest[:8])
            event, rest = Event.FromString(rest[12 : 12 + length]), rest[16 + length :]
            if any(value.tag == "loss" for value in event.summary.value):
                steps.setdefault(file.parent.name, set()).add(event.step)
    return steps


@pytest.fixture
def advanced(monkeypatch):
    """The variants, seeds and epoch of each epoch of a batch. Its `failing` one raises, once."""

    class Record(list):
        failing = None

    record, advance = Record(), DeviceBatch.advance

    def watched(batch, *arguments):
        positions, seeds = (x.tolist() for x in batch._job.identify(batch._runs))
        record.append((positions, seeds, batch._epochs))
        if (positions, batch._epochs) == record.failing:
            record.failing = None
            raise OSError("no power")
        return advance(batch, *arguments)

    monkeypatch.setattr(DeviceBatch, "advance", watched)
    return record


@pytest.mark.usefixtures("default_xla")
def test_a_failed_training_resumes_to_the_identical_result(trained, tmp_path, advanced):
    advanced.failing = ([2, 2], 2)
    where = {"checkpoint": tmp_path, "checkpoint_seconds": 0, "tensorboard": tmp_path / "logs"}
    with pytest.raises(OSError, match="no power"):
        train(grid=GRID, **where)
    assert deep.load_policy(tmp_path, discount=0.9, learning_rate=0).step == 6_000
    # What a kill in the middle of a save leaves behind.
    (tmp_path / "pieces" / f".{'0' * 32}.npz.0123abcd").write_bytes(b"PK")
    assert_same(train(grid=GRID, batch_width=None, **where), trained[:2])
    assert len(advanced) == 4 * 4 + 1
    runs = logged(tmp_path / "logs")
    assert len(runs) == 8
    assert runs["discount=0.9, learning_rate=0, seed=3"] == {3_000, 6_000, 9_000, 12_000}


@pytest.mark.usefixtures("default_xla")
def test_other_seeds_reuse_the_runs_that_are_saved(trained, tmp_path, advanced):
    folder = shutil.copytree(trained[2], tmp_path / "copy")
    more = train(grid=GRID, seeds=[5, 3], checkpoint=folder, batch_width=None)
    assert [seeds for _, seeds, _ in advanced] == [[5, 5], [5, 5]] * 4
    assert_same(more, train(grid=GRID, seeds=[5, 3]))
    policy = deep.load_policy(folder, discount=0.9, learning_rate=0.3, seed=5)
    np.testing.assert_equal(*jax.device_get([policy.state.params, pick(more[0], 1, 1, 0).params]))
    manifest = json.loads((folder / "checkpoint.json").read_text())
    assert (manifest["format_version"], manifest["experiment"]["seeds"]) == (4, [7, 3, 5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"agent": dataclasses.replace(AGENT, q_max=2)},
            "agents.PDQN.q_max was 1.0 and is now 2.0",
        ),
        ({"epoch_steps": 12_000}, "epoch_steps was .* and is now 12000"),
        ({"env_params": PROBE.default_params.replace(max_steps_in_episode=3)}, "in_episode was 2"),
        ({"batch_width": 4}, "batch_width was 2"),
    ],
)
def test_a_checkpoint_from_other_settings_is_refused(trained, change, message):
    with pytest.raises(FileExistsError, match=message):
        train(**{"grid": GRID, "checkpoint": trained[2]} | change)


def test_a_folder_in_use_damaged_or_from_a_later_release_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained[2], tmp_path / "copy")
    lock = filelock.FileLock(folder / "checkpoint.lock")
    with lock, pytest.raises(FileExistsError, match="another sweep or training"):
        train(grid=GRID, checkpoint=folder)
    shard, *others = sorted(folder.glob("pieces/*"))
    whole = shard.read_bytes()
    at = whole.index(b"agent.params.output.bias.npy") + 180
    for damaged in (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole[:at]):
        shard.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{shard.name} is damaged") as raised:
            train(grid=GRID, checkpoint=folder)
        assert "\n" not in str(raised.value)
        assert sorted(folder.glob("pieces/*")) == [shard, *others]
    (folder / "checkpoint.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="upgrade wqljax"):
        deep.load_policy(folder)


def test_a_saved_policy_acts_and_is_evaluated(trained):
    state, _, folder = trained
    policy = deep.load_policy(folder, discount=0.9, learning_rate=0.3, seed=3)
    np.testing.assert_equal(*jax.device_get([policy.state.params, pick(state, 1, 1, 1).params]))
    assert [policy(CELLS[0]), policy(CELLS[2])] == [0, 1]
    assert set(deep.evaluate(policy, PROBE).tolist()) == {0.5, 1}
    assert deep.evaluate(policy, PROBE, epsilon=1.0).min() == -1
    with pytest.raises(ValueError, match=r"give discount=, one of \[0.5, 0.9\]"):
        deep.load_policy(folder)
    with pytest.raises(ValueError, match=r"observation of shape \[7\], got \[7, 7\]"):
        policy(CELLS)


def test_shapes_that_differ_give_a_state_for_each_run():
    agents = {"../wide": dataclasses.replace(AGENT, num_particles=4), "narrow": AGENT}
    states, results = train(agents, {"probe": PROBE}, steps=3_000)
    assert states.shape == results.nan_step.shape == (2, 1, 2)
    assert [state.params["output"]["bias"].shape for state in states[:, 0, 1]] == [(4, 2), (3, 2)]
    assert results.tracked_particles.sel(agent="narrow", particle=3).isnull().all()


class Halved(GymnaxWrapper):
    """It forgets `final_observation`."""

    def step(self, *arguments):
        observation, *rest = self._env.step(*arguments)
        return observation / 2, *rest


class WithoutInfo(GymnaxWrapper):
    def step(self, *arguments):
        return *self._env.step(*arguments)[:-1], {}


def test_only_training_needs_the_final_observation(trained):
    policy = deep.load_policy(trained[2], discount=0.9, learning_rate=0.3)
    assert set(deep.evaluate(policy, WithoutInfo(PROBE)).tolist()) == {0.5, 1}
    with pytest.raises(ValueError, match=r"gave no info\['final_observation'\]"):
        train(env=WithoutInfo(PROBE))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (gymnax.make("CartPole-v1")[0], "only 0s and 1s, and one of CartPole-v1's did not"),
        (Halved(PROBE), "must change info"),
    ],
)
def test_bad_observations_stop_the_training_and_leave_its_folder_free(
    trained, env, message, tmp_path
):
    with pytest.raises(ValueError, match=message):
        deep.train(AGENT, env, steps=20, eval_episodes=0, checkpoint=tmp_path)
    assert train(steps=3_000, checkpoint=tmp_path)[1].loss.notnull().all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"env": gymnax.make("Pendulum-v1")[0]}, ValueError, "need discrete actions"),
        ({"env": "Breakout-MinAtar"}, ValueError, "gymnax.make"),
        ({"env": lambda key: [PROBE][int(jax.random.bits(key)) * 0]}, TypeError, "is traced"),
        ({"agent": wq.WQL()}, TypeError, "expected a deep agent"),
        ({"grid": {"replay_capacity": [10**13]}}, MemoryError, "takes 110,000.0 GB"),
        ({"num_envs": 3}, ValueError, "must be a multiple of the other"),
        ({"steps": 4_000}, ValueError, "use 3000 or 6000 steps"),
        ({"seeds": 10**6}, ValueError, "the limit is 100,000"),
        ({"track_observations": CELLS[0]}, ValueError, "must stack observations"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(change, error, message, tmp_path):
    with pytest.raises(error, match=message):
        train(checkpoint=tmp_path, **change)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("steps", "epoch_steps"), [(100_000, 5_000), (3_000, 500), (202, 202)])
def test_a_default_epoch_is_long_enough_to_end_an_episode(steps, epoch_steps):
    assert plan_training(AGENT, *gymnax.make("CartPole-v1"), steps=steps).epoch_steps == epoch_steps
