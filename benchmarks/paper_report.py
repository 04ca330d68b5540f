"""The figures and tables of the paper benchmark."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import xarray as xr

import wqljax as wq
from benchmarks.candidates import VARIANTS

_FAMILIES = ("G-WQL", "P-WQL")
_PROTOCOLS = {"tuned": "every agent tuned", "published": "the paper's hyperparameters"}


class Outcome(NamedTuple):
    """One agent on one task. The keys and the last two fields are labels of candidates."""

    tuning_scores: dict[str, float]
    reported: dict[str, xr.Dataset]
    tuned: str
    # The best of the candidates that the paper ran, if it ran any.
    published: str | None


Outcomes = dict[str, dict[str, Outcome]]
# By agent, then by task.
Runs = dict[str, dict[str, xr.Dataset]]


def write_report(outcomes: Outcomes, folder: Path) -> str:
    """Save the figures and report.md. Returns the report without its list of all candidates."""
    sections = []
    for protocol, title in _PROTOCOLS.items():
        runs = _runs(outcomes, protocol)
        curves = {name: list(by_task.values()) for name, by_task in runs.items()}
        _save(curves, folder / ("figure_1" if protocol == "tuned" else "figure_1_published"))
        sections += [
            (f"Scores: {title}", _scores(runs, list(outcomes))),
            (f"WQL minus each baseline: {title}", _differences(runs, list(outcomes))),
            (f"Over all tasks: {title}", _overall(runs, list(outcomes))),
            (f"Chosen hyperparameters: {title}", _chosen(outcomes, protocol)),
        ]
    variants = _variants(outcomes)
    _save(
        {variant: variants[f"G-WQL {variant}"]["six_arms"] for variant in VARIANTS},
        folder / "figure_2",
    )
    sections += [
        ("Scores of the variants, with the paper's prior", _scores(variants, list(outcomes)))
    ]

    report = "".join(f"## {title}\n\n{table}\n" for title, table in sections)
    appendix = f"## Every candidate, on the tuning seeds\n\n{_candidates(outcomes)}"
    (folder / "report.md").write_text(report + appendix, encoding="utf-8")
    return report


def verdict(difference: xr.Dataset) -> str:
    """Return "ahead" or "behind" if the confidence interval excludes 0, and otherwise "level"."""
    return "ahead" if difference["low"] > 0 else "behind" if difference["high"] < 0 else "level"


def _runs(outcomes: Outcomes, protocol: str) -> Runs:
    runs: Runs = {}
    for task, by_agent in outcomes.items():
        for name, outcome in by_agent.items():
            if label := getattr(outcome, protocol):
                runs.setdefault(name, {})[task] = outcome.reported[label]
    return runs


def _variants(outcomes: Outcomes) -> Runs:
    return {
        f"{family} {variant}": {
            task: by_agent[family].reported[variant] for task, by_agent in outcomes.items()
        }
        for family in _FAMILIES
        for variant in VARIANTS
        if all(variant in by_agent[family].reported for by_agent in outcomes.values())
    }


def _save(curves: dict, stem: Path) -> None:
    for ending in (".png", ".pdf"):
        wq.plot_curves(curves, stem.with_suffix(ending))


def _scores(runs: Runs, tasks: list[str]) -> str:
    def cell(results: xr.Dataset) -> str:
        row = wq.summarize(results).iloc[0]
        return f"{row['score']:.3f} ± {row['score_high'] - row['score']:.3f}"

    rows = [
        [name, *(cell(by_task[task]) if task in by_task else "" for task in tasks)]
        for name, by_task in runs.items()
    ]
    return _table(["agent", *tasks], rows)


def _differences(runs: Runs, tasks: list[str]) -> str:
    """A table of the differences in score, paired by seed."""

    def cell(ours: xr.Dataset, theirs: xr.Dataset) -> str:
        difference = wq.bootstrap(wq.score(ours) - wq.score(theirs))
        return f"{verdict(difference)}: {_interval(difference, '+.3f')}"

    rows = [
        [
            f"{family} minus {name}",
            *(cell(runs[family][task], theirs[task]) if task in theirs else "" for task in tasks),
        ]
        for family in _FAMILIES
        for name, theirs in runs.items()
        if name not in _FAMILIES
    ]
    return _table(["", *tasks], rows)


def _overall(runs: Runs, tasks: list[str]) -> str:
    scores = {
        name: {task: wq.score(by_task[task]) for task in tasks}
        for name, by_task in runs.items()
        if len(by_task) == len(tasks)
    }
    rows = []
    for name, own in scores.items():
        wins = wq.probability_of_improvement(scores["G-WQL"], own)
        cells = [_interval(wq.aggregate(own, statistic)) for statistic in ("mean", "iqm")]
        rows.append([name, *cells, "" if name == "G-WQL" else _interval(wins, ".2f")])
    return _table(["agent", "mean score", "IQM", "probability that G-WQL is better"], rows)


def _chosen(outcomes: Outcomes, protocol: str) -> str:
    rows = [
        [task, name, label, str(outcome.reported[label].sizes["seed"])]
        for task, by_agent in outcomes.items()
        for name, outcome in by_agent.items()
        if (label := getattr(outcome, protocol))
    ]
    return _table(["task", "agent", "hyperparameters", "seeds"], rows)


def _candidates(outcomes: Outcomes) -> str:
    rows = [
        [task, name, label, f"{score:.3f}"]
        for task, by_agent in outcomes.items()
        for name, outcome in by_agent.items()
        for label, score in outcome.tuning_scores.items()
    ]
    return _table(["task", "agent", "hyperparameters", "score"], rows)


def _interval(estimate: xr.Dataset, spec: str = ".3f") -> str:
    middle, low, high = (format(float(estimate[end]), spec) for end in ("estimate", "low", "high"))
    return f"{middle} ({low} to {high})"


def _table(headers: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [headers, ["---"] * len(headers), *rows])
