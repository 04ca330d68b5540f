"""Whole trainings on gymnax, for every seed and setting, in one call."""

import functools
import math
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from wqljax.analysis.labels import run_label
from wqljax.analysis.statistics import nan_notice
from wqljax.checks import check_count, check_number
from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.batches import fitting_width, in_plan_order, make_batches
from wqljax.deep.folders import Folder, claim_checkpoints, open_logs
from wqljax.deep.index import Batches
from wqljax.deep.loop import WRAPPER_RULE
from wqljax.deep.plan import Plan, plan_training
from wqljax.deep.results import CURVES, assemble_results, assemble_states
from wqljax.deep.spec import PROMISES
from wqljax.experiments import checkpoints
from wqljax.experiments.archives import Arrays
from wqljax.experiments.long_runs import Course, RunBatch, run_batches
from wqljax.experiments.reporting import TensorBoardLogs, progress_bar
from wqljax.experiments.runner import fixed_numerics
from wqljax.experiments.team import teamwork

CHECKPOINT_SECONDS = 60.0


def train(
    agent: DeepAgent | Mapping[str, DeepAgent],
    env: Any,
    env_params: Any = None,
    *,
    steps: int,
    epoch_steps: int | None = None,
    seeds: int | Iterable[int] = 1,
    grid: Mapping[str, Iterable[Any]] | None = None,
    settings: Iterable[Mapping[str, Any]] | None = None,
    num_envs: int = 1,
    eval_episodes: int = 10,
    eval_epsilon: float = 0.0,
    best_return: float | Mapping[str, float] | None = None,
    track_observations: Any = None,
    checkpoint: Folder | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    tensorboard: Folder | None = None,
    batch_width: int | None = None,
    progress: bool | None = None,
) -> tuple[Any, xr.Dataset]:
    """Train deep agents on a gymnax environment over seeds and settings, on all local devices.

    After `jax.distributed.initialize()`, every process makes the same call. They divide the runs,
    and each gets all the states and results.

    Args:
        agent: a deep agent, or {label: agent} for an `agent` dim.
        env: a gymnax environment with discrete actions; or `lambda key: env`, for one instance per
            seed; or {label: either} for a `task` dim.
        env_params: by default the environment's own. With labels, it may be a dict too.
        steps: environment steps in each run, summed over `num_envs`; a whole number of epochs.
        epoch_steps: the steps between reports and evaluations. By default, up to 20 epochs.
        seeds: a count, meaning 0, 1, ..., or the seeds themselves.
        grid: {setting: values}, as in `wq.sweep`. "regularizer.weight" names an inner setting.
        settings: in place of `grid`, a list of {setting: value} along one `setting` dim.
        num_envs: copies of the environment in each run. The updates per step stay as set.
        eval_episodes: greedy episodes after each epoch, apart from training; 0 for none.
        eval_epsilon: the chance of a random action in them.
        best_return: the best return, if you know it. Without it `wq.score` is NaN.
        track_observations: a stack of observations whose posteriors are recorded each epoch.
        checkpoint: a folder for the whole state. The same call resumes from it, one with other
            seeds reuses those that it has, and `load_policy` reads it.
        checkpoint_seconds: save at the first epoch's end after this long, and at the last.
        tensorboard: a folder for TensorBoard logs.
        batch_width: how many runs are vmapped together on a device. By default, chosen to fit.
        progress: whether to show a bar. By default, only on a terminal.

    Returns:
        The final `AgentState`, whose leading axes are the results' (agent, task, *grid, seed), and
        a Dataset of `online_return`, `episodes`, `greedy_return`, `loss`, `spread` and `nan_step`.
        If the runs' networks differ in shape, the first is a NumPy array with a state for each.
    """
    with teamwork() as team:
        plan = plan_training(
            agent,
            env,
            env_params,
            steps=steps,
            epoch_steps=epoch_steps,
            seeds=seeds,
            grid=grid,
            settings=settings,
            num_envs=num_envs,
            eval_episodes=eval_episodes,
            eval_epsilon=eval_epsilon,
            best_return=best_return,
            track_observations=track_observations,
        )
        width = None if batch_width is None else check_count("batch_width", batch_width, 1, 2**20)
        team.agree(plan.experiment(), batch_width=width, checkpoint=checkpoint is not None)
        state, results = run_training(
            plan, checkpoint, checkpoint_seconds, tensorboard, width, progress
        )
    if results["nan_step"].any():
        warnings.warn(nan_notice(results), stacklevel=2)
    return state, results


def choose_width(plan: Plan, folder: Path | None, wanted: int | None) -> int:
    """Raises if the runs would not fit in memory, or if `folder` is another experiment's."""
    wanted = None if wanted is None else check_count("batch_width", wanted, 1, 2**20)
    # Rounding depends on the width, so a resumed training keeps the one that it began with.
    stored = folder and checkpoints.stored_manifest(folder, plan.experiment(), wanted)
    with teamwork() as team, fixed_numerics():
        return min(team.gather(fitting_width(plan, stored["batch_width"] if stored else wanted)))


def run_training(
    plan: Plan,
    checkpoint: Folder | None,
    checkpoint_seconds: float,
    tensorboard: Folder | None,
    batch_width: int | None,
    progress: bool | None = None,
) -> tuple[Any, xr.Dataset]:
    check_number("checkpoint_seconds", checkpoint_seconds, 0, math.inf, "[)")
    folder = None if checkpoint is None else Path(checkpoint).expanduser()
    width = choose_width(plan, folder, batch_width)
    specs = [task.spec for task in plan.tasks.values()]
    with (
        teamwork() as team,
        fixed_numerics(),
        open_logs(tensorboard) as logs,
        claim_checkpoints(folder, plan, width, plan.variants, specs) as index,
    ):
        title = f"{plan.runs:,} trainings of {plan.steps:,} steps"
        course = Course(
            epochs=plan.epochs,
            kept="agent",
            folder=folder,
            checkpoint_seconds=checkpoint_seconds,
            on_report=functools.partial(_hear, plan, index, logs),
            bar=functools.partial(progress_bar, title, show=team.leads and progress),
        )
        batches = make_batches(plan, index, width)
        numbers = [batch.number for batch in batches]
        outcomes = dict(zip(numbers, run_batches(batches, course), strict=True))
        finished = in_plan_order(plan, index, outcomes)
        return assemble_states(plan, finished), assemble_results(plan, finished, width)


def _hear(
    plan: Plan,
    runs: Batches,
    logs: TensorBoardLogs | None,
    batch: RunBatch,
    epoch: int,
    report: Arrays,
) -> None:
    for row, run in enumerate(runs[batch.number]):
        task = list(plan.tasks.values())[run["task"]]
        if report["stale_final"][row]:
            raise ValueError(f"{task.name} gave two different next observations: {WRAPPER_RULE}")
        if report["misfit"][row]:
            encoding = "raw" if task.spec.discrete else plan.variants[run["agent"]].encoding
            raise ValueError(
                f"with encoding={encoding!r} an observation must hold {PROMISES[encoding]}, and "
                f"one of {task.name}'s did not"
            )
        if logs is not None and not report["nan_step"][row]:
            values = {name: report[name][row] for name in CURVES if name in report}
            step = (epoch + 1) * plan.epoch_steps
            logs.write(run_label(run["labels"]), step, values, step == plan.steps)
