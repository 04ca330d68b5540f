"""Redraw the paper's Figures 1 and 2, with every agent tuned alike.

    python -m benchmarks.paper [--quick] [--out DIR]

Each agent's best candidate is chosen on tuning seeds, and reported on held-out seeds. Every sweep
is kept in DIR, so the same command resumes after an interruption.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import xarray as xr

import wqljax as wq
from benchmarks.candidates import Candidates, candidates_by_agent, is_slow
from benchmarks.paper_report import Outcome, write_report
from benchmarks.stored import stored_sweep
from wqljax.mdps.tasks.paper import PAPER_TASKS


class Stage(NamedTuple):
    name: str
    seeds: range
    slow_seeds: range


TUNING = Stage("tuning", range(100, 120), range(100, 104))
REPORTING = Stage("reported", range(100), range(20))
_QUICK_TASK, _QUICK_EPOCHS = "six_arms", 10


class Benchmark(NamedTuple):
    folder: Path
    quick: bool

    def outcomes(self) -> dict[str, dict[str, Outcome]]:
        """By task, then by agent."""
        return {
            task: {
                name: self._tuned(task, name, one)
                for name, one in candidates_by_agent(task).items()
            }
            for task in ([_QUICK_TASK] if self.quick else PAPER_TASKS)
        }

    def _tuned(self, task: str, name: str, search_space: Candidates) -> Outcome:
        published, added = search_space
        if self.quick:
            # Compilation is most of a quick run, so few variants are kept.
            added = dict(list(added.items())[-1:])
            published = published if name == "G-WQL" else dict(list(published.items())[:1])
        candidates = published | added
        tuning = self._run(task, name, candidates, TUNING)
        scores = {label: float(wq.score(tuning[label]).mean(skipna=False)) for label in candidates}
        tuned = max(candidates, key=scores.__getitem__)
        reported = self._run(task, name, published | {tuned: candidates[tuned]}, REPORTING)
        as_published = max(published, key=scores.__getitem__, default=None)
        return Outcome(scores, reported, tuned, as_published)

    def _run(
        self, task: str, name: str, agents: dict[str, wq.Agent], stage: Stage
    ) -> dict[str, xr.Dataset]:
        paper, by_label = PAPER_TASKS[task], dict[str, xr.Dataset]()
        for slow, seeds in ((False, stage.seeds), (True, stage.slow_seeds)):
            group = {label: one for label, one in agents.items() if is_slow(one, task) == slow}
            if not group:
                continue
            # One width in both stages lets them share compiled code.
            width = 2 if slow or self.quick else 10
            results = stored_sweep(
                self.folder / "runs",
                f"{task}-{name}-{stage.name}{'-slow' * slow}",
                group,
                paper.build(),
                steps=_QUICK_EPOCHS * paper.epoch_steps if self.quick else paper.steps,
                epoch_steps=paper.epoch_steps,
                seeds=stage.slow_seeds if self.quick else seeds,
                batch_width=width if jax.default_backend() == "cpu" else None,
            )
            by_label |= {label: results.sel(agent=label, drop=True) for label in group}
        return by_label


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Redraw the paper's Figures 1 and 2.")
    parser.add_argument("--quick", action="store_true", help="one task, short runs, few candidates")
    parser.add_argument("--out", type=Path, help="default: results/paper, or results/paper-quick")
    options = parser.parse_args(words)
    folder = options.out or Path("results", "paper-quick" if options.quick else "paper")
    began = time.perf_counter()
    try:
        outcomes = Benchmark(folder, options.quick).outcomes()
    except KeyboardInterrupt:
        print("Stopped. Run the same command to resume.", file=sys.stderr)
        return 130
    print(f"\n{write_report(outcomes, folder)}")
    print(f"Figures and report.md are in {folder}, after {time.perf_counter() - began:.0f} s.")
    return 0


if __name__ == "__main__":
    wq.use_cpu_devices()
    sys.exit(main())
