"""Compare the 12 variants of WQL and the paper's baselines with a separate implementation.

    python -m benchmarks.reference [--seeds N] [--task NAME...] [--agent NAME...]

reference.csv has the mean online return of a float64 scalar implementation, under the paper's
hyperparameters. A row is met within 4 combined standard errors, or within 1% of the task's best
return if that is wider. The exit status is 1 if any row is missed.
"""

import argparse
import csv
import math
import sys
from pathlib import Path
from typing import NamedTuple

import wqljax as wq
from benchmarks.candidates import paper_agent
from wqljax.mdps.tasks.paper import PAPER_TASKS

VARIANT_COLUMNS = ("family", "exploration", "estimator")


class Comparison(NamedTuple):
    measured: float
    expected: float
    tolerance: float

    @property
    def met(self) -> bool:
        return abs(self.measured - self.expected) <= self.tolerance


def reference_rows() -> list[dict[str, str]]:
    with Path(__file__).with_name("reference.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def describe(row: dict[str, str]) -> str:
    return (
        " ".join(row[name] for name in VARIANT_COLUMNS) if row["agent"] == "wql" else row["agent"]
    )


def compare(row: dict[str, str], seeds: int | None = None) -> Comparison:
    """Run a row's agent on seeds 0, 1, ...: as many as the reference used, unless told."""
    paper, seeds = PAPER_TASKS[row["task"]], seeds or int(row["seeds"])
    agent = paper_agent(
        row["agent"], row["task"], **{name: row[name] for name in VARIANT_COLUMNS if row[name]}
    )
    results = wq.sweep(
        agent, paper.build(), steps=paper.steps, epoch_steps=paper.epoch_steps, seeds=seeds
    )
    means = results["online_return"].values.astype(float).mean(axis=1)
    variance = means.var(ddof=1) / seeds + float(row["sd_over_seeds"]) ** 2 / int(row["seeds"])
    tolerance = max(4 * math.sqrt(variance), 0.01 * float(results["best_return"]))
    return Comparison(means.mean(), float(row["mean_return"]), tolerance)


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare the agents with the reference results.")
    parser.add_argument("--seeds", type=int, help="default: as many as each reference row")
    parser.add_argument("--task", nargs="+", choices=PAPER_TASKS, default=list(PAPER_TASKS))
    names = list(dict.fromkeys(row["agent"] for row in reference_rows()))
    parser.add_argument("--agent", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    wq.use_cpu_devices()

    rows = [row for row in reference_rows() if row["task"] in options.task]
    rows = [row for row in rows if row["agent"] in options.agent]
    print("| task | agent | wqljax | reference | tolerance | met |")
    print("|---|---|--:|--:|--:|---|")
    met = 0
    for row in rows:
        comparison = compare(row, options.seeds)
        met += comparison.met
        decimals = 0 if comparison.expected > 400 else 2
        cells = [row["task"], describe(row)]
        cells += [f"{figure:,.{decimals}f}" for figure in comparison]
        print("|", " | ".join([*cells, "yes" if comparison.met else "NO"]), "|", flush=True)
    print(f"\n{met} of {len(rows)} rows met")
    return int(met < len(rows))


if __name__ == "__main__":
    sys.exit(main())
