"""Cut a training's runs into batches that fit memory, and refuse what cannot fit."""

import itertools
import math
import operator
from typing import Any

import jax
import numpy as np

from wqljax.deep.index import Batches, each_group, places
from wqljax.deep.loop import Loop, Run
from wqljax.deep.plan import Plan
from wqljax.deep.results import Finished
from wqljax.experiments.archives import Arrays
from wqljax.experiments.long_runs import RunBatch, state_shapes
from wqljax.experiments.resources import bytes_of, free_device_memory, free_host_memory, size_text

# On a CPU, vmap gains only while the batch's networks stay in the cache.
_CPU_NETWORK_BYTES = 2**18
# The rest is for gradients, activations and a checkpoint on its way out.
_SHARE_OF_MEMORY = 0.6


def make_batches(plan: Plan, index: Batches, width: int) -> list[RunBatch]:
    """Those batches of the index that have any of the plan's seeds."""
    homes = {at: group for group in plan.groups for at in group.positions.tolist()}
    loops, wanted, batches = _loops(plan), set(plan.seeds.tolist()), []
    for number, runs in enumerate(index):
        padded = runs + runs[-1:] * (width - len(runs))
        group, seeds = homes[runs[0]["agent"]], [run["labels"]["seed"] for run in padded]
        if not wanted.isdisjoint(seeds):
            batch = RunBatch(
                number=number,
                program=loops[runs[0]["task"]],
                context=plan.tracked,
                group=group,
                rows=group.positions.searchsorted([run["agent"] for run in padded]),
                seeds=np.array(seeds),
                real=len(runs),
            )
            batches.append(batch)
    return batches


def in_plan_order(
    plan: Plan, index: Batches, outcomes: dict[int, tuple[Any, Arrays]]
) -> list[Finished]:
    """The plan's runs by task, group, setting and seed, from the outcomes of numbered batches."""
    where, finished = places(index), []
    for task, group, keys in each_group(plan):
        found = [where[key] for key in keys]
        # Runs that follow each other in a batch stay together, as a view of it.
        breaks = [at for at, x in enumerate(found) if not at or found[at - 1] != (x[0], x[1] - 1)]
        for first, end in itertools.pairwise([*breaks, len(found)]):
            number, row = found[first]
            rows = operator.itemgetter(slice(row, row + end - first))
            states, reports = jax.tree.map(rows, outcomes[number])
            finished.append((task, group, states, reports))
    return finished


def fitting_width(plan: Plan, wanted: int | None) -> int:
    """How many runs share a device. Raises if one run, or `wanted` of them, would not fit."""
    one_run: Any = {"context": plan.tracked, "rows": np.arange(1), "seeds": plan.seeds[:1]}
    kinds = [
        RunBatch(number=0, program=loop, group=group, real=1, **one_run)
        for loop in _loops(plan)
        for group in plan.groups
    ]
    runs = [state_shapes(batch) for batch in kinds]
    largest, devices = max(runs, key=bytes_of), jax.local_devices()
    group_runs = max(len(group.positions) for group in plan.groups) * len(plan.seeds)
    is_cpu = devices[0].platform == "cpu"
    # CPU devices share one memory.
    count = sum(math.ceil(len(x.group.positions) * len(plan.seeds) / (wanted or 1)) for x in kinds)
    sharers = min(len(devices), count) if is_cpu else 1

    kept = plan.runs * max(bytes_of(run.agent) for run in runs)
    if 2 * kept > free_host_memory():
        raise MemoryError(
            f"the final networks and optimisers of {plan.runs:,} runs need {size_text(2 * kept)}, "
            f"and {size_text(free_host_memory())} of memory is free; train fewer at a time"
        )
    free = free_host_memory() if is_cpu else free_device_memory()
    most = int(_SHARE_OF_MEMORY * free / sharers / bytes_of(largest))
    needed = wanted or 1
    if needed > most:
        raise MemoryError(_too_large(largest, needed * sharers, free))
    if largest.replay.transitions.action.shape[1] >= 2**31:
        raise ValueError(f"replay_capacity must be below {2**31:,}")
    if wanted:
        return wanted
    if is_cpu:
        network = max(bytes_of(run.agent.params) for run in runs)
        most = min(most, max(1, _CPU_NETWORK_BYTES // network))
    # The fewest rounds that keep every device busy, with the least padding.
    sharing = math.ceil(jax.device_count() / len(kinds))
    rounds = math.ceil(group_runs / (most * sharing))
    return math.ceil(group_runs / (rounds * sharing))


def _too_large(run: Run, at_once: int, free: int) -> str:
    capacity = run.replay.transitions.action.shape[1]
    return (
        f"a replay of {capacity:,} transitions takes {size_text(bytes_of(run.replay))}, and the "
        f"networks {size_text(bytes_of(run.agent))}. {at_once:,} at once would take over "
        f"{_SHARE_OF_MEMORY:.0%} of the {size_text(free)} of free memory. Lower replay_capacity or "
        "batch_width, or set encoding to binary or one_hot if the observations allow it"
    )


def _loops(plan: Plan) -> list[Loop]:
    names = ("epoch_steps", "num_envs", "eval_episodes", "eval_epsilon")
    options = {name: getattr(plan, name) for name in names}
    return [Loop(task=task, **options) for task in plan.tasks.values()]
