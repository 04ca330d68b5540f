import numpy as np

import wqljax as wq
from benchmarks import figure_3
from benchmarks.figure_3 import JOBS, Job
from tests.support import made_up_results


def test_the_first_45_jobs_are_the_papers():
    assert len(set(JOBS)) == len(JOBS) == 55
    games, arms, seeds = map(set, zip(*JOBS[:45], strict=True))
    assert (len(games), arms, seeds) == (3, {"pdqn", "bdqn", "ddqn"}, {0, 1, 2, 3, 4})


def test_a_job_trains_its_own_agent_and_seed_in_its_own_folder(tmp_path, monkeypatch):
    calls = []

    def train(agent, game, **options):
        calls.append((type(agent), agent.epsilon, game.name, options["seeds"], options["steps"]))
        return None, made_up_results([[1.0]])

    monkeypatch.setattr(wq.deep.atari.presets, "train", train)
    for index in (31, 54, 54):
        figure_3.run(JOBS[index], tmp_path, "paper", "ale", None)
    assert calls[:2] == [
        (wq.deep.PDQN, 0, "Enduro-v5", [1], 2_500_000),
        (wq.deep.DoubleDQN, 0.05, "Enduro-v5", [4], 2_500_000),
    ]
    assert (tmp_path / "Enduro-v5" / "ddqn-low" / "4" / "results.nc").exists()


def test_the_report_sets_the_seeds_that_got_so_far_beside_the_authors_scores(tmp_path):
    for seed, name, scores in (
        (0, "results.nc", [60, 300, 700]),
        (3, "so_far.nc", [80, 400, np.nan]),
    ):
        results = made_up_results([scores], seed=[seed]).rename(online_return="greedy_return")
        results["nan_step"] = ("seed", [0])
        results.coords["frame"] = 1_000 * results.step
        wq.save_results(results, Job("Enduro-v5", "pdqn", seed).folder(tmp_path) / name)
    table = figure_3.report(tmp_path)
    assert [row for row in table if "Enduro-v5 | PDQN" in row] == [
        "| Enduro-v5 | PDQN | 1,000,000 | 2 | 70 | 73 |",
        "| Enduro-v5 | PDQN | 2,000,000 | 2 | 350 | 335 |",
        "| Enduro-v5 | PDQN | 3,000,000 | 1 | 700 | 670 |",
        "| Enduro-v5 | PDQN | 10,000,000 | 0 | not run | 977 |",
    ]
    assert (tmp_path / "figure_3.png").exists()
