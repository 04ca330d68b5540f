import numpy as np
import pytest

import wqljax as wq
from benchmarks.deep import deep_sea_report, greedy_table
from benchmarks.deep_speed import PythonLoop
from tests.deep.probes import CELLS, PROBE, TABLE, true_values
from tests.support import made_up_results


def test_the_deep_sea_report_counts_rewards_through_the_move_costs(tmp_path):
    # Of each epoch's ten episodes, so many are rewarded. All pay the most that moves can cost.
    rewarded = np.array([[0, 1, *[9] * 10], [0, 0, *[10] * 8, 9, 0], [0] * 12])
    results = made_up_results(rewarded / 10 - 0.01)
    results["episodes"] = 0 * results.regret + 10
    table = deep_sea_report({"agent": {10: results}}, tmp_path / "sea.png")
    assert table[-1] == "| agent | 10 | 20, 30, – | 90, 89, 0 | 1 of 3 |"
    assert (tmp_path / "sea.png").exists()


def test_the_greedy_table_gives_each_seeds_best_and_late_evaluations():
    results = made_up_results([[9, 1, 2, 3, 4, 5]]).assign_attrs(steps=6_000)
    table = greedy_table({("task", "pdqn"): results.rename(online_return="greedy_return")})
    assert table[-1] == "| task | pdqn | 6,000 | 10.0 | 9.0 | 3.0 |"


def test_the_python_loop_really_learns():
    agent = wq.deep.PDQN(num_particles=1, discount=0.5, **TABLE)
    state = PythonLoop(agent, PROBE, PROBE.default_params).run(2_000)
    learned = state.params["output"]["kernel"][:, 0] + state.params["output"]["bias"]
    assert CELLS @ learned == pytest.approx(np.array(true_values(0.5)), abs=0.02)
