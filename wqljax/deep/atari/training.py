"""Atari trainings for every seed and setting, one after another."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from wqljax.analysis.labels import run_label
from wqljax.analysis.statistics import nan_notice
from wqljax.checks import check_number
from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.atari.evaluation import EPISODES, EPSILON, play, uniform_player
from wqljax.deep.atari.loop import Loop, blank_reports, new_run
from wqljax.deep.atari.plan import Member, Plan, plan_training
from wqljax.deep.atari.progress import Progress
from wqljax.deep.atari.room import check_room
from wqljax.deep.atari.run import Run
from wqljax.deep.atari.saving import Saver, has_finished, resumable_failure
from wqljax.deep.envs.atari import FRAMES_PER_STEP, Game, Use, generator
from wqljax.deep.folders import Folder, claim_checkpoints, open_logs
from wqljax.deep.index import Batches, places, with_all_runs
from wqljax.deep.results import Finished, assemble_states, lay_out
from wqljax.experiments import checkpoints
from wqljax.experiments.reporting import TensorBoardLogs
from wqljax.experiments.results import SO_FAR, replace_results
from wqljax.experiments.runner import fixed_numerics
from wqljax.experiments.signals import deferred_signals
from wqljax.experiments.team import is_one_of_several

CHECKPOINT_SECONDS = 600.0
ONE_PROCESS = (
    "an Atari training cannot be divided among the processes of jax.distributed. Start them apart, "
    "each with its own seeds and folder"
)


def train(
    agent: DeepAgent | Mapping[str, DeepAgent],
    game: Game,
    *,
    steps: int,
    epoch_steps: int | None = None,
    seeds: int | Iterable[int] = 1,
    grid: Mapping[str, Iterable[Any]] | None = None,
    num_envs: int = 1,
    eval_episodes: int = EPISODES,
    eval_steps: int = 0,
    eval_epsilon: float = EPSILON,
    checkpoint: Folder | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    tensorboard: Folder | None = None,
    progress: bool | None = None,
) -> tuple[Any, xr.Dataset]:
    """Train deep agents on an Atari game. Rewards are clipped, and a lost life ends the bootstrap.

    Args:
        agent: a deep agent, or {label: agent} for an `agent` dim.
        steps: agent steps in each run, summed over `num_envs`. A step is 4 frames.
        epoch_steps: the steps between evaluations. By default 250,000, or all if they are fewer.
        seeds: a count, meaning 0, 1, ..., or the seeds themselves.
        grid: {setting: values}, as in `wq.sweep`.
        num_envs: emulators in each run. The updates per step stay as set.
        eval_episodes: whole games after each epoch, apart from training; 0 for none.
        eval_steps: go on to more games until an evaluation has lasted this many steps.
        eval_epsilon: the chance of a random action in them.
        checkpoint: a folder for the whole state. The same call resumes from it, and `load_policy`
            reads it. Ctrl-C and SIGTERM save before they stop the program.
        checkpoint_seconds: save this often, and after every evaluation.
        tensorboard: a folder for TensorBoard logs.
        progress: whether to report on stderr. By default, only on a terminal.

    Returns:
        What `wq.deep.train` does. Returns are raw scores, and `frame` stands beside `step`.
    """
    plan = plan_training(
        agent,
        game,
        steps=steps,
        epoch_steps=epoch_steps,
        seeds=seeds,
        grid=grid,
        num_envs=num_envs,
        eval_episodes=eval_episodes,
        eval_steps=eval_steps,
        eval_epsilon=eval_epsilon,
    )
    folder = None if checkpoint is None else Path(checkpoint).expanduser()
    check_start(plan, folder, checkpoint_seconds)
    state, results = run_training(plan, folder, checkpoint_seconds, tensorboard, progress)
    if results["nan_step"].any():
        warnings.warn(nan_notice(results), stacklevel=2)
    return state, results


def check_start(plan: Plan, folder: Path | None, checkpoint_seconds: float) -> None:
    """Raises if `folder` is in use or another experiment's, or if there is no room."""
    if is_one_of_several():
        raise ValueError(ONE_PROCESS)
    check_number("checkpoint_seconds", checkpoint_seconds, 0, math.inf, "[)")
    if folder is not None and (folder / checkpoints.MANIFEST).exists():
        # Before the room, which the training that holds the folder may be taking.
        with checkpoints.lock(folder):
            stored = checkpoints.stored_manifest(folder, plan.experiment(), 1)
            index = with_all_runs(stored["index"]["batches"] if stored else [], plan, 1)
            # The last is the likeliest to be unfinished.
            if all(has_finished(folder, x, plan.epochs) for x in _numbers(plan, index)[::-1]):
                return
    with fixed_numerics():
        check_room(plan, folder)


def run_training(
    plan: Plan,
    folder: Path | None,
    checkpoint_seconds: float,
    tensorboard: Folder | None,
    progress: bool | None,
) -> tuple[Any, xr.Dataset]:
    members = plan.members()
    # Each run's reports and the step of its first NaN, as they stand.
    standing = [(blank_reports(plan), 0) for _ in members]
    with fixed_numerics(), contextlib.ExitStack() as stack:
        logs = stack.enter_context(open_logs(tensorboard))
        claim = claim_checkpoints(folder, plan, 1, plan.variants, [plan.game.spec])
        numbers = _numbers(plan, stack.enter_context(claim))

        def finish(member: Member) -> Any:
            run, label = new_run(plan, member), run_label(_labels(plan, member))
            saver = None
            if folder is not None:
                saver = Saver(folder, numbers[member.number], run, checkpoint_seconds)
                saver.restore()
            log = functools.partial(_log, logs, plan, label, run)
            # A kill may have come between a save and its log, so every epoch is logged again.
            for epoch in range(run.counts.epochs):
                log(epoch)

            def on_epoch(epoch: int) -> None:
                standing[member.number] = (run.reports, run.counts.nan_step)
                log(epoch)
                if folder is not None:
                    with resumable_failure(f"write {folder / SO_FAR}", run.counts.steps):
                        replace_results(_results(plan, standing, math.nan), folder / SO_FAR)

            with deferred_signals() as stop, Progress(label, run, plan.steps, progress) as shown:
                Loop(
                    plan=plan,
                    run=run,
                    saver=saver,
                    progress=shown,
                    stop_if_asked=stop,
                    on_epoch=on_epoch,
                ).finish()
            standing[member.number] = (run.reports, run.counts.nan_step)
            return jax.tree.map(lambda x: np.asarray(x)[None], run.state)

        finished: list[Finished] = [(0, member.group, finish(member), {}) for member in members]
        results = _results(plan, standing, _uniform_return(plan))
        if folder is not None:
            (folder / SO_FAR).unlink(missing_ok=True)
        return assemble_states(plan, finished), results


def _labels(plan: Plan, member: Member) -> dict[str, Any]:
    return plan.labels(0, member.position, member.seed)


def _numbers(plan: Plan, index: Batches) -> list[int]:
    """Of the members in a checkpoint, where each run is a batch of its own."""
    where = places(index)
    return [where[0, member.position, member.seed][0] for member in plan.members()]


def _log(logs: TensorBoardLogs | None, plan: Plan, label: str, run: Run, epoch: int) -> None:
    # An epoch that a NaN cut short has no report.
    if logs is not None and not np.isnan(run.reports["spread"][epoch]):
        step = (epoch + 1) * plan.epoch_steps
        values = {name: values[epoch] for name, values in run.reports.items()}
        logs.write(label, step, values | {"frames": FRAMES_PER_STEP * step}, step == plan.steps)


def _results(
    plan: Plan, standing: list[tuple[dict[str, np.ndarray], int]], uniform: float
) -> xr.Dataset:
    finished: list[Finished] = []
    for member, (reports, nan_step) in zip(plan.members(), standing, strict=True):
        # From the first epoch that has no report.
        nan_steps = np.where(np.isnan(reports["spread"]), nan_step, 0).astype(np.int32)
        arrays = {name: x[None] for name, x in (reports | {"nan_step": nan_steps}).items()}
        finished.append((0, member.group, None, arrays))
    results = lay_out(plan, finished, 1, [uniform], plan.eval_episodes, [math.nan])
    return results.assign_coords(frame=FRAMES_PER_STEP * results["step"])


def _uniform_return(plan: Plan) -> float:
    if not plan.eval_episodes:
        return math.nan
    random = generator(0, Use.UNIFORM, 0)
    return play(plan.game, uniform_player(plan.game, random), random, plan.eval_episodes).mean()
