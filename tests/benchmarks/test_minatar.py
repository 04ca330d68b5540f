import dataclasses

import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from benchmarks import minatar


@pytest.mark.parametrize("name", minatar.STEPS_PER_UPDATE)
def test_double_dqn_has_the_agents_options_and_the_presets_epsilon(name):
    agent, baseline = minatar.pair(wq.deep.preset("Breakout-MinAtar"), name).values()
    assert type(agent).__name__.lower() == name.replace("_", "")
    for field in {x.name for x in dataclasses.fields(baseline)} - {"epsilon"}:
        assert getattr(baseline, field) == getattr(agent, field)
    assert baseline.epsilon == wq.schedules.Linear(start=1, end=0.05, steps=100_000)


def test_the_report_scales_the_last_five_evaluations_from_random_play_to_dqn():
    def results(uniform, ours, theirs):
        returns = np.array([ours, theirs], float)[..., None] + [100, -2, -1, 0, 1, 2]
        variables = {"greedy_return": (("agent", "seed", "epoch"), returns)}
        labels = {"agent": ["pdqn", "ddqn"], "seed": [0, 1]}
        return xr.Dataset(variables | {"uniform_return": uniform}, labels)

    # PDQN's scores are 0.5, 1, 2 and 3, and Double DQN's 0, 0.25, 0.2 and 0.1.
    runs = {"Breakout": results(2, [6, 10], [2, 4]), "Freeway": results(0, [100, 150], [10, 5])}
    _, breakout, _, iqm, chance = minatar.report(runs)
    assert breakout == "| Breakout | 2.0 | 6.0, 10.0 | 2.0, 4.0 |"
    assert [cell.split()[0] for cell in iqm.split("|")[3:5]] == ["1.50", "0.15"]
    assert "pdqn beats one of ddqn: 1.00" in chance
