"""The paper benchmark in its quick mode, and the rules that make the whole one fair."""

import re

import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from benchmarks import paper
from benchmarks.candidates import VARIANTS, candidates_by_agent
from benchmarks.paper_report import verdict
from wqljax.mdps.tasks.paper import PAPER_TASKS


@pytest.mark.usefixtures("kernels_without_lanes")
def test_the_quick_mode_resumes_after_a_stop_and_draws_both_figures(tmp_path, monkeypatch):
    sweep, calls = wq.sweep, []

    def stopped_once(*arguments, **options):
        calls.append(options["seeds"])
        if len(calls) == 4:
            raise KeyboardInterrupt
        return sweep(*arguments, **options)

    monkeypatch.setattr(wq, "sweep", stopped_once)
    words = ["--quick", "--out", str(tmp_path)]
    assert paper.main(words) == 130
    assert paper.main(words) == 0

    # Seven agents are tuned and reported, and only the sweep that was stopped began twice.
    assert len(calls) == 2 * 7 + 1
    for name in ("figure_1", "figure_1_published", "figure_2"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")

    tuning, reported = (
        wq.load_results(next(tmp_path.glob(f"runs/six_arms-G-WQL-{stage}-*")))
        for stage in ("tuning", "reported")
    )
    winner = tuning.online_return.mean(["seed", "epoch"]).idxmax().item()
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert re.search(r"\| six_arms \| G-WQL \| (.*?) \|", report)[1] == winner
    assert f"| G-WQL | {wq.score(reported.sel(agent=winner)).mean().item():.3f} ±" in report
    assert all(f"| G-WQL {variant} |" in report for variant in VARIANTS)


@pytest.mark.parametrize("task", PAPER_TASKS)
def test_every_agent_has_twelve_different_candidates(task):
    for published, added in candidates_by_agent(task).values():
        assert len({repr(agent) for agent in (published | added).values()}) == 12


def test_reported_seeds_are_enough_and_chose_nothing():
    assert (len(paper.REPORTING.seeds), len(paper.REPORTING.slow_seeds)) == (100, 20)
    assert not {*paper.TUNING.seeds, *paper.TUNING.slow_seeds} & {*paper.REPORTING.seeds}


@pytest.mark.parametrize(
    ("low", "high", "word"),
    [(0.1, 0.2, "ahead"), (-0.2, -0.1, "behind"), (-0.1, 0.2, "level"), (np.nan, np.nan, "level")],
)
def test_a_verdict_needs_an_interval_that_leaves_out_zero(low, high, word):
    assert verdict(xr.Dataset({"low": low, "high": high})) == word
