"""Cut a training's runs into batches that fit memory, and refuse what cannot fit."""

import math
from typing import Any

import jax
import numpy as np

from wqljax.deep.loop import Loop, Run
from wqljax.deep.plan import Plan
from wqljax.experiments.long_runs import RunBatch, state_shapes
from wqljax.experiments.memory import bytes_of, free_host_memory, size_text

# On a CPU, vmap gains only while the batch's networks stay in the cache.
_CPU_NETWORK_BYTES = 2**18
# The rest is for gradients, activations and a checkpoint on its way out.
_SHARE_OF_MEMORY = 0.6


def make_batches(plan: Plan, width: int) -> list[tuple[int, RunBatch]]:
    """Each batch with its task's number, in the order task, group, setting, seed."""
    batches: list[tuple[int, RunBatch]] = []
    options = ("epoch_steps", "num_envs", "eval_episodes", "eval_epsilon")
    for number, task in enumerate(plan.tasks.values()):
        loop = Loop(task=task, **{name: getattr(plan, name) for name in options})
        for group in plan.groups:
            runs = len(group.positions) * len(plan.seeds)
            for first in range(0, runs, width):
                members = np.minimum(first + np.arange(width), runs - 1)
                rows, seeds = np.divmod(members, len(plan.seeds))
                batch = RunBatch(
                    number=len(batches),
                    program=loop,
                    context=plan.tracked,
                    group=group,
                    rows=rows,
                    seeds=plan.seeds[seeds],
                    real=min(width, runs - first),
                )
                batches.append((number, batch))
    return batches


def fitting_width(plan: Plan, wanted: int | None) -> int:
    """How many runs share a device. Raises if one run, or `wanted` of them, would not fit."""
    kinds = {(task, batch.group.skeleton): batch for task, batch in make_batches(plan, 1)}
    runs = [state_shapes(batch) for batch in kinds.values()]
    largest, devices = max(runs, key=bytes_of), jax.local_devices()
    group_runs = max(len(group.positions) for group in plan.groups) * len(plan.seeds)
    is_cpu = devices[0].platform == "cpu"
    # CPU devices share one memory.
    sharers = min(len(devices), len(make_batches(plan, wanted or 1))) if is_cpu else 1

    kept = plan.runs * max(bytes_of(run.agent) for run in runs)
    if 2 * kept > free_host_memory():
        raise MemoryError(
            f"the final networks and optimisers of {plan.runs:,} runs need {size_text(2 * kept)}, "
            f"and {size_text(free_host_memory())} of memory is free; train fewer at a time"
        )
    free = free_host_memory() if is_cpu else _free_device_memory(devices[0])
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
    sharing = math.ceil(len(devices) / len(kinds))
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


def _free_device_memory(device: Any) -> int:
    statistics = device.memory_stats()
    return statistics["bytes_limit"] - statistics["bytes_in_use"]
