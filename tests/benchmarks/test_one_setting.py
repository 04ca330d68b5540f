"""The benchmark of fixed hyperparameters on all tasks, and the tasks that it draws."""

import re

import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from benchmarks import one_setting
from benchmarks.task_families import FAMILIES
from wqljax.experiments.grid import with_settings
from wqljax.mdps.solver import uniform_return
from wqljax.registry import TABULAR_AGENTS


def test_every_other_agent_has_candidates_and_planning_wql_has_none():
    # An agent that is newly registered runs with its defaults until it is given candidates.
    assert set(one_setting.CANDIDATES) <= set(TABULAR_AGENTS) - {"planning_wql"}
    assert len(one_setting.CANDIDATES) >= 14
    for name, candidates in one_setting.CANDIDATES.items():
        agents = [with_settings(TABULAR_AGENTS[name](), settings) for settings in candidates]
        assert len(set(agents)) == len(candidates) > 2


def test_the_nine_tasks_have_their_stated_lengths():
    trials = one_setting.nine_tasks()
    assert [trial.steps // 100_000 for trial in trials.values()] == [1, 1, 1, 5, 2, 1, 1, 2, 1]
    horizons = [trial.instances[0].horizon for trial in trials.values()]
    assert horizons == [100, 100, 100, 5_000, 20, 100, 100, 100, 200]
    assert len({mdp._describe()["sha256"] for mdp in trials["garnet"].instances}) == 10


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_distinct_tasks_with_something_to_learn(name):
    first, again, other = (FAMILIES[name](np.random.RandomState(seed)) for seed in (100, 100, 101))
    assert first._describe() == again._describe() != other._describe()
    assert wq.solve(first).episode_return > uniform_return(first)


def test_the_last_tenth_is_scored_apart():
    returns = xr.DataArray([[2.0] * 18 + [4.0, 6.0]], dims=("seed", "epoch"))
    results = xr.Dataset({"online_return": returns, "uniform_return": 2.0, "best_return": 6.0})
    assert one_setting.whole_and_last_tenth(results) == pytest.approx(np.array([[0.075], [0.75]]))


def test_the_quick_mode_chooses_on_some_seeds_and_reports_on_others(tmp_path, capsys):
    one_setting.main(["--quick", "--agent", "mbie_eb", "planning_wql", "--out", str(tmp_path)])
    whole, last, settings = re.findall(r"\| planning_wql \| (.*) \|", capsys.readouterr().out)
    assert min(float(row.split("|")[0]) for row in (whole, last)) > 0.9
    assert settings.startswith("defaults | 64")
    seeds = [tuple(wq.load_results(file).seed.values) for file in tmp_path.glob("mbie_eb*")]
    choosing, reported = sorted(set(seeds), key=len)
    assert (seeds.count(choosing), seeds.count(reported)) == (
        len(one_setting.CANDIDATES["mbie_eb"]),
        1,
    )
    assert not set(choosing) & set(reported)
