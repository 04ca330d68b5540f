"""Real sweeps with a checkpoint. tests/experiments/test_resuming.py has the folder's own rules."""

import importlib
import json
import shutil
import signal

import pytest
import xarray as xr

import wqljax as wq
from tests.support import ROOT, STORED_V1
from wqljax.experiments.checkpoint import Store
from wqljax.experiments.compiled_job import CompiledBatch

pytestmark = pytest.mark.usefixtures("quick_kernels")

STORED = STORED_V1.with_name("sweep_checkpoint_v1")


def stored_sweep(checkpoint, seeds, agent=None):
    options = {"steps": 400, "epoch_steps": 100, "seeds": seeds, "checkpoint_seconds": 0}
    return wq.sweep(agent or wq.WQL(), wq.mdps.chain(), checkpoint=checkpoint, **options)


@pytest.fixture
def saves(monkeypatch):
    """The runs and the epochs of each save."""
    seen, save = [], Store.write_shard

    def watched(self, job, runs, epochs, snapshot):
        seen.append((len(runs), epochs))
        return save(self, job, runs, epochs, snapshot)

    monkeypatch.setattr(Store, "write_shard", watched)
    return seen


def test_a_sweep_that_is_stopped_at_every_epoch_ends_as_an_uninterrupted_one(tmp_path, monkeypatch):
    def sweep(**options):
        tasks = {str(slip): wq.mdps.chain(slip=slip).replace(horizon=None) for slip in (0.1, 0.2)}
        records = {"posteriors": True, "average_loss": True, "track_states": [1]}
        options |= {"seeds": [4, 2], "grid": {"delta": [0.1, 0.3]}, "reset_each_epoch": False}
        return wq.sweep(wq.WQL(), tasks, steps=200, epoch_steps=100, **records, **options)

    def advance_and_press_ctrl_c(*arguments):
        signal.raise_signal(signal.SIGINT)
        return advance(*arguments)

    uninterrupted, advance = sweep(), CompiledBatch.advance
    monkeypatch.setattr(CompiledBatch, "advance", advance_and_press_ctrl_c)
    # Two tasks, for two epochs.
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            sweep(checkpoint=tmp_path)
    xr.testing.assert_identical(sweep(checkpoint=tmp_path), uninterrupted)


@pytest.mark.filterwarnings("ignore:the runs in .* were made with other")
def test_checkpoint_version_1_resumes(tmp_path, saves):
    folder = shutil.copytree(STORED, tmp_path / "run")
    resumed = stored_sweep(folder, 2)
    assert saves == [(1, 3), (1, 4)]
    xr.testing.assert_allclose(resumed, stored_sweep(None, 2))
    # An older release would take today's shards for damaged ones, and delete them.
    assert not (folder / "sweep.json").exists()
    xr.testing.assert_identical(stored_sweep(folder, 2), resumed)


@pytest.mark.filterwarnings("ignore:the runs in .* were made with other")
def test_a_checkpoint_from_before_a_hyperparameter_existed_resumes_with_its_default(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    manifest = json.loads((folder / "sweep.json").read_text())
    del manifest["experiment"]["agents"]["WQL"]["settings"]["delta"]
    (folder / "sweep.json").write_text(json.dumps(manifest))
    with pytest.raises(FileExistsError, match=r"delta was 0\.1 and is now 0\.2"):
        stored_sweep(folder, 2, wq.WQL(delta=0.2))
    xr.testing.assert_allclose(stored_sweep(folder, 2), stored_sweep(None, 2))


def test_damaged_results_beside_a_checkpoint_are_named_and_not_reused(tmp_path):
    file = wq.save_results(expected := stored_sweep(None, 2), tmp_path)
    regret = expected.regret.values.tobytes()
    file.write_bytes(file.read_bytes().replace(regret, bytes(len(regret))))
    with pytest.warns(UserWarning, match=r"results\.nc is damaged"):
        xr.testing.assert_identical(stored_sweep(tmp_path, 2), expected)


def test_saved_results_count_as_done_and_give_way_to_more_seeds(tmp_path, saves):
    wq.save_results(stored_sweep(None, [1]), tmp_path)
    more = stored_sweep(tmp_path, 2)
    assert saves == [(1, epochs) for epochs in (1, 2, 3, 4)]
    xr.testing.assert_identical(more, stored_sweep(None, 2))

    wq.save_results(more, tmp_path)
    assert json.loads(wq.load_results(tmp_path).attrs["experiment"])["seeds"] == 2
    for other in (more.isel(seed=[0]), stored_sweep(None, [1, 2, 3])):
        with pytest.raises(FileExistsError, match="holds something else"):
            wq.save_results(other, tmp_path)
    xr.testing.assert_identical(wq.load_results(tmp_path), more)


def test_some_seeds_of_saved_results_record_only_those_seeds(tmp_path, saves):
    wq.save_results(stored_sweep(None, 2), tmp_path)
    assert json.loads(stored_sweep(tmp_path, 1).attrs["experiment"])["seeds"] == 1
    assert not saves


def test_an_edit_to_an_agent_is_refused_and_one_beside_it_is_not(tmp_path, monkeypatch, saves):
    def agent_from(text):
        (tmp_path / "edited_agent.py").write_text(text)
        return importlib.reload(importlib.import_module("edited_agent")).QLearning()

    monkeypatch.syspath_prepend(tmp_path)
    source, folder = (ROOT / "examples" / "q_learning.py").read_text(), tmp_path / "run"
    first = stored_sweep(folder, 1, agent_from(source))
    saves.clear()
    assert stored_sweep(folder, 1, agent_from(f"{source}\nSEEDS = 9\n")).equals(first)
    assert not saves
    with pytest.raises(FileExistsError, match=r"the code of agents\.QLearning was edited"):
        stored_sweep(folder, 1, agent_from(source.replace(".reward", ".reward * 2")))
