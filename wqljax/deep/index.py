"""Which runs are in which batch. A checkpoint stores this, and adds to it for new seeds."""

from collections.abc import Iterator
from typing import Any

from wqljax.experiments.batching import Group
from wqljax.experiments.layout import Layout

# For each run: its `labels` in the results, and the numbers of its `agent` and `task`.
Batches = list[list[dict[str, Any]]]
# A task's number, a position among agents x grid points, and a seed.
RunKey = tuple[int, int, int]


def with_all_runs(earlier: Batches, plan: Layout, width: int) -> Batches:
    """Those batches as they are, then the plan's other runs, by task, group, setting and seed."""
    known, batches = places(earlier), list(earlier)
    for _, _, keys in each_group(plan):
        runs = [
            {"labels": plan.labels(task, position, seed), "agent": position, "task": task}
            for task, position, seed in keys
            if (task, position, seed) not in known
        ]
        batches += [runs[first : first + width] for first in range(0, len(runs), width)]
    return batches


def places(batches: Batches) -> dict[RunKey, tuple[int, int]]:
    """Each run's batch, and its row there."""
    return {
        (run["task"], run["agent"], run["labels"]["seed"]): (number, row)
        for number, runs in enumerate(batches)
        for row, run in enumerate(runs)
    }


def each_group(plan: Layout) -> Iterator[tuple[int, Group, list[RunKey]]]:
    """Each task's number with each group, and their runs by setting and seed."""
    for task in range(len(plan.tasks)):
        for group in plan.groups:
            positions, seeds = group.positions.tolist(), plan.seeds.tolist()
            yield task, group, [(task, at, seed) for at in positions for seed in seeds]
