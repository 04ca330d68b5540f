"""`wqljax evaluate`."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import xarray as xr

from wqljax.cli.tables import print_table, with_margin
from wqljax.deep.environment import make_task
from wqljax.deep.policy import evaluate, load_policy
from wqljax.deep.presets import DEEP_SEA, Preset, preset
from wqljax.experiments import checkpoints
from wqljax.experiments.labels import run_label
from wqljax.experiments.statistics import mean_and_interval


def execute(options: argparse.Namespace) -> None:
    folder = Path(options.folder).expanduser()
    manifest = checkpoints.read_manifest(folder)
    experiment = manifest["experiment"]
    tasks = [_preset_of(label, record) for label, record in experiment["tasks"].items()]
    how = {"episodes": options.episodes, "epsilon": options.epsilon, "seed": options.seed}

    rows, means = [], defaultdict[tuple[str, int], list[float]](list)
    for batch, runs in enumerate(manifest["index"]["batches"]):
        for run in runs:
            labels = {"agent": next(iter(experiment["agents"]))} | run["labels"]
            if not checkpoints.saved_epochs(folder, batch):
                rows.append([run_label(labels), "0", "no checkpoint yet"])
                continue
            policy, task = load_policy(folder, **run["labels"]), tasks[run["task"]]
            returns = evaluate(policy, task.env, task.env_params, **how)
            rows.append([run_label(labels), f"{policy.step:,}", _interval(returns)])
            del labels["seed"]
            means[run_label(labels), policy.step].append(float(returns.mean()))
    for (label, step), values in means.items():
        if len(values) > 1:
            rows.append([f"{label}, mean of {len(values)} seeds", f"{step:,}", _interval(values)])

    chance = f", ε = {options.epsilon:g}" if options.epsilon else ""
    print(f"{', '.join(experiment['tasks'])}: {options.episodes:,} greedy episodes a run{chance}\n")
    print_table(["run", "steps trained", "return"], rows)
    print("\n± is the 95% interval: over a run's episodes, or for a mean, over the seeds.")
    if any(row[2] == "n/a" for row in rows):
        print("n/a: the network's values are NaN.")


def _preset_of(label: str, record: dict[str, Any]) -> Preset:
    """The environment that was trained on, if the command line can make it."""
    try:
        size = record["env"].get("size") if label == DEEP_SEA else None
        found = preset(label, size=size, sticky=record["env"].get("sticky_action_prob", 0))
    except ValueError:
        found = None
    if found is not None:
        again = json.loads(make_task(found.env, found.env_params).record)
        if all(record[part] == again[part] for part in again):
            return found
    raise ValueError(
        f"this {label} was set up in Python, and the command line cannot make it again; use "
        "wq.deep.evaluate(wq.deep.load_policy(folder), env, env_params)"
    )


def _interval(values: Any) -> str:
    mean, _, high = map(float, mean_and_interval(xr.DataArray(values, dims="seed"), 0.95))
    return with_margin(mean, high - mean, 3)
