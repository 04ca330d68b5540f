import json
import os

import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from tests.support import STORED_V1, STORED_V1_RECORDS, made_up_results

pytestmark = pytest.mark.usefixtures("quick_kernels")

RESULTS = made_up_results([[1, 2], [3, np.nan]])


@pytest.mark.parametrize(
    "axes",
    [
        {"grid": {"q_max": [None, 400], "step_size": [0.5, wq.schedules.Polynomial()]}},
        {"settings": [{"delta": 0.3}, {"q_max": 400}, {"exploration": "optimistic"}]},
    ],
    ids=["grid", "settings"],
)
def test_a_sweep_comes_back_identical(axes, tmp_path):
    agents = {"δ = 0.1, $[b]": wq.WQL()}
    results = wq.sweep(agents, wq.mdps.chain(), steps=1_000, seeds=[2**32 - 1], **axes)
    assert wq.save_results(results, tmp_path / "a" / "b") == tmp_path / "a" / "b" / "results.nc"
    xr.testing.assert_identical(wq.load_results(tmp_path / "a" / "b"), results)


def test_a_path_that_ends_in_nc_is_the_file(tmp_path):
    wq.save_results(RESULTS, str(tmp_path / "mine.NC"))
    assert os.listdir(tmp_path) == ["mine.NC"]
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "mine.NC"), RESULTS)


@pytest.mark.parametrize(
    "other",
    [made_up_results([[1, 2], [3, 4]]), RESULTS.assign_attrs(experiment='{"steps": 1}')],
    ids=["other numbers", "other experiment"],
)
def test_results_are_never_overwritten(other, tmp_path):
    file = wq.save_results(RESULTS, tmp_path)
    before = (file.read_bytes(), file.stat().st_mtime_ns)
    assert wq.save_results(RESULTS, tmp_path) == file
    with pytest.raises(FileExistsError, match="holds something else"):
        wq.save_results(other, tmp_path)
    assert (file.read_bytes(), file.stat().st_mtime_ns) == before


def test_a_foreign_file_is_never_overwritten(tmp_path):
    (tmp_path / "results.nc").write_text("notes")
    with pytest.raises(FileExistsError):
        wq.save_results(RESULTS, tmp_path)
    assert (tmp_path / "results.nc").read_text() == "notes"


def test_a_file_that_appears_during_the_write_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: (tmp_path / "results.nc").write_text("first"))
    with pytest.raises(FileExistsError):
        wq.save_results(RESULTS, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"results.nc": "first"}


def failing(*arguments):
    raise OSError("refused")


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises(OSError, match="refused"):
        wq.save_results(RESULTS, tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_drive_without_hard_links_works(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing)
    wq.save_results(RESULTS, tmp_path)
    assert os.listdir(tmp_path) == ["results.nc"]
    xr.testing.assert_identical(wq.load_results(tmp_path), RESULTS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged or is not a netCDF-4 file"),
        (b"seed,return\n0,1\n", "damaged or is not a netCDF-4 file"),
        (RESULTS.to_netcdf(engine="h5netcdf")[:3_000], "damaged or is not a netCDF-4 file"),
        (RESULTS.drop_attrs().to_netcdf(engine="h5netcdf"), "was not written by wqljax"),
        (
            RESULTS.assign_attrs(format_version=99).to_netcdf(engine="h5netcdf"),
            "format version 99.*upgrade wqljax",
        ),
    ],
    ids=["empty", "text", "cut short", "foreign", "later format"],
)
def test_a_file_that_cannot_be_read_says_why(content, message, tmp_path):
    (tmp_path / "results.nc").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        wq.load_results(tmp_path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no results at .*results\.nc"):
        wq.load_results(tmp_path)


def test_only_a_sweeps_dataset_is_saved(tmp_path):
    with pytest.raises(ValueError, match="expected the Dataset that a sweep returns"):
        wq.save_results(RESULTS.regret, tmp_path)


def test_format_version_1_opens_whole():
    """Two arms pay 1 and 4. Each is tried once, in episodes of 5 steps and epochs of 10."""
    results = wq.load_results(STORED_V1)

    assert results.regret.dims == ("agent", "task", "delta", "seed", "epoch")
    assert results.agent.values.tolist() == ["gaussian", "particles"]
    assert results.task.values.tolist() == ["bandit"]
    assert results.delta.values.tolist() == [0.1, 0.2]
    assert results.seed.values.tolist() == [3, 7]
    assert results.step.values.tolist() == [10, 20]
    everywhere = {
        "online_return": [18.5, 20],
        "episodes": [2, 2],
        "regret": [3, 0],
        "greedy_return": [20, 20],
        "q_mean": [1, 4],
        "q_std": [0, 0],
        "uniform_return": [12.5],
        "best_return": [20],
    }
    for name, values in everywhere.items():
        np.testing.assert_allclose(results[name] - values, 0, atol=1e-5)
    particles = results.sel(agent="particles")
    np.testing.assert_allclose(particles.q_particles - [[1], [4]], 0, atol=1e-5)
    assert (particles.q_weights == 0.5).all()
    assert results.q_particles.sel(agent="gaussian").isnull().all()
    assert json.loads(results.attrs["experiment"])["grid"] == {"delta": [0.1, 0.2]}
    assert wq.summarize(results).score.tolist() == pytest.approx([0.9] * 4)


def test_format_version_1_opens_with_names_and_an_illegal_action():
    results = wq.load_results(STORED_V1.with_name("results_v1_names.nc"))

    assert results.action.values.tolist() == ["007", "off", "größe"]
    assert results.action_number.values.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(results.tracked_q_star.sel(tracked_state="NA"), [1, np.nan, 4])
    assert results.q_mean.sel(state="NA", action="größe").item() == 4


def test_format_version_1_opens_whole_with_its_optional_records():
    """Two arms pay 1 and 4 at discount 0. Each is tried once, in epochs of 10 steps."""
    results = wq.load_results(STORED_V1_RECORDS)

    assert results.tracked_mean.dims == ("seed", "epoch", "tracked_state", "action")
    np.testing.assert_allclose(results.average_loss, [[3 / 10, 3 / 20]])
    for name, values in {
        "tracked_mean": [1, 4],
        "tracked_q_star": [1, 4],
        "tracked_std": 0,
    }.items():
        assert (results[name] == values).all()


def test_damage_anywhere_in_the_file_is_named(tmp_path):
    file = wq.save_results(made_up_results([[1.0, 2.0]]), tmp_path)
    whole, random = file.read_bytes(), np.random.default_rng(0)
    places = [*random.choice(len(whole), 200), *range(64), *range(len(whole) - 50, len(whole))]
    flipped = [whole[:at] + bytes([whole[at] ^ 8]) + whole[at + 1 :] for at in places]
    for damaged in (*flipped, whole[:-2_000] + bytes(2_000), whole[:-2_000], b""):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"^\S+results\.nc is damaged[^\n]*$"):
            wq.load_results(tmp_path)


def test_other_tools_read_the_file_and_what_they_write_still_opens(tmp_path):
    file = wq.save_results(made_up_results([[1.0, 2.0]]), tmp_path)
    xr.load_dataset(file).isel(epoch=[1]).to_netcdf(tmp_path / "part.nc", engine="h5netcdf")
    assert wq.load_results(tmp_path / "part.nc").online_return.values.tolist() == [[2.0]]
