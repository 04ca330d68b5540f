"""Every seed of every setting of every agent on every task, in one call."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr

from wqljax.checks import check_count
from wqljax.engines.select import Selector
from wqljax.experiments import reuse
from wqljax.experiments.archives import Arrays
from wqljax.experiments.batching import Group
from wqljax.experiments.division import run_jobs
from wqljax.experiments.identity import engine_attribute
from wqljax.experiments.jobs import Job
from wqljax.experiments.pieces import CHECKPOINT_SECONDS, Store, open_store
from wqljax.experiments.reporting import progress_bar
from wqljax.experiments.results import FILE_NAME
from wqljax.experiments.runner import fitting_width, fixed_numerics
from wqljax.experiments.team import teamwork
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.returns import greedy_returns
from wqljax.mdps.simulator import Simulator
from wqljax.mdps.solver import Solution, solve, uniform_return
from wqljax.tabular.loop import Loop, Task
from wqljax.tabular.plan import Plan, plan_sweep
from wqljax.tabular.protocol import Agent
from wqljax.tabular.results import assemble_results
from wqljax.tabular.room import most_at_once

# Greedy policies are evaluated in float64, this many entries at a time.
_MOST_MARKS = 2**23


def sweep(
    agent: Agent | Mapping[str, Agent],
    mdp: FiniteMDP | Mapping[str, FiniteMDP],
    *,
    steps: int,
    epoch_steps: int | None = None,
    seeds: int | Iterable[int] = 1,
    grid: Mapping[str, Iterable[Any]] | None = None,
    settings: Iterable[Mapping[str, Any]] | None = None,
    reset_each_epoch: bool = True,
    greedy_return: bool = False,
    posteriors: bool = False,
    average_loss: bool = False,
    track_states: Iterable[int | str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    batch_width: int | None = None,
    progress: bool | None = None,
    engine: Literal["kernel", "vmap"] | None = None,
) -> xr.Dataset:
    """Run agents on tasks over seeds and settings, on every core or every local accelerator.

    After `jax.distributed.initialize()`, every process makes the same call. They divide the runs,
    and each gets all the results.

    Args:
        agent: an agent, or {label: agent} for an `agent` dim.
        mdp: a task, or {label: mdp} for a `task` dim.
        steps: the length of each run; a whole number of epochs.
        epoch_steps: the steps between reports. By default, the least multiple of the longest
            horizon that is at least 1,000.
        seeds: a count, meaning 0, 1, ..., or the seeds themselves.
        grid: {setting: values}. Every combination runs, and each setting becomes a dim.
        settings: in place of `grid`, a list of {setting: value} along one `setting` dim.
        reset_each_epoch: start a new episode with every epoch. False gives unbroken runs.
        greedy_return: also record the exact return of the greedy policy after each epoch.
        posteriors: also record the final Q-posteriors.
        average_loss: also record the average loss so far. The run must be unbroken, on a task
            with no horizon.
        track_states: also record the Q-posteriors of these states, given by number or name, after
            each epoch.
        checkpoint: a folder that keeps the work done. The same call resumes from it, and one with
            other seeds reuses those that it has.
        checkpoint_seconds: save unfinished runs at the first epoch's end after this long.
        batch_width: how many runs share a thread or device at a time. By default, chosen to fit.
        progress: whether to show a bar. By default, only on a terminal.
        engine: "kernel" generates machine code for a CPU or an NVIDIA GPU, and raises ValueError if
            it cannot. "vmap" leaves the runs to XLA. By default, a kernel wherever one works.

    Returns:
        A Dataset with dims (agent, task, *grid, seed, epoch) that holds `online_return`,
        `episodes` and `regret`, beside each task's `uniform_return` and `best_return`.

    >>> import wqljax as wq
    >>> grid = {"delta": [0.05, 0.1]}
    >>> results = wq.sweep(wq.WQL(q_max=400), wq.mdps.chain(), steps=3_000, seeds=4, grid=grid)
    >>> dict(results.regret.sizes)
    {'delta': 2, 'seed': 4, 'epoch': 3}
    """
    with teamwork() as team:
        plan = plan_sweep(
            agent,
            mdp,
            steps=steps,
            epoch_steps=epoch_steps,
            seeds=seeds,
            grid=grid,
            settings=settings,
            reset_each_epoch=reset_each_epoch,
            greedy_return=greedy_return,
            posteriors=posteriors,
            average_loss=average_loss,
            track_states=track_states,
            engine=engine,
        )
        width = None if batch_width is None else check_count("batch_width", batch_width, 1, 2**20)
        if team.size > 1:
            options = {"batch_width": width, "checkpoint": checkpoint is not None, "engine": engine}
            team.agree(plan.experiment_for_resuming(), **options)
        if checkpoint is None:
            return run_plan(plan, width, progress)

        folder = Path(checkpoint).expanduser()
        with open_store(folder, plan.experiment_for_resuming(), checkpoint_seconds) as store:
            results = reuse.from_leader(_saved_beside(store, plan) if team.leads else None)
            if rest := reuse.remainder(plan, results, folder / FILE_NAME, engine):
                results = reuse.joined(results, run_plan(rest, width, progress, store))
        assert results is not None
        return reuse.only_seeds(results, plan.seeds)


def run_plan(
    plan: Plan,
    batch_width: int | None = None,
    progress: bool | None = None,
    store: Store | None = None,
) -> xr.Dataset:
    tasks = list(plan.tasks.values())
    with teamwork() as team, fixed_numerics():
        room = most_at_once(plan, batch_width)
        solutions = [solve(mdp) for mdp in tasks]
        jobs = jobs_of(plan, solutions)
        # First, so that an agent that the chosen engine cannot run is refused before any work.
        for _, job in jobs:
            _ = job.compiled
        # One width for all, so that the one that the results record repeats them.
        width = batch_width or min(
            team.gather(min(fitting_width(job, room, team.size) for _, job in jobs))
        )
        title = f"{plan.runs:,} runs of {plan.steps:,} steps"
        bar = functools.partial(progress_bar, title, show=team.leads and progress)
        all_arrays = run_jobs(jobs, width, store, bar)
        engines = team.gather([name for _, job in jobs for name in job.engines_so_far])
    _void_diverged_runs(all_arrays, plan.runs)
    outcomes = [(task, job.group, x) for (task, job), x in zip(jobs, all_arrays, strict=True)]
    results = assemble_results(plan, outcomes, list(map(uniform_return, tasks)), solutions, width)
    return results.assign_attrs(engine_attribute(set().union(*engines)))


def _saved_beside(store: Store, plan: Plan) -> xr.Dataset | None:
    """The seeds of this experiment that only the folder's results.nc has, as after `wqljax run`."""
    in_pieces = [piece.seeds for piece in store.pieces]
    wanted = np.setdiff1d(plan.seeds, np.concatenate(in_pieces) if in_pieces else [])
    # A sweep does not write that file, so anything else there is none of its business.
    with contextlib.suppress(FileExistsError, ValueError):
        stored = reuse.stored_results(store.folder / FILE_NAME, plan) if len(wanted) else None
        dims = tuple(dim for dim in (*plan.lead, "seed", "epoch") if dim not in plan.unlabelled)
        if stored is not None and "regret" in stored and stored["regret"].dims == dims:
            found = np.intersect1d(wanted, stored["seed"])
            return reuse.only_seeds(stored, found) if len(found) else None
    return None


def jobs_of(plan: Plan, solutions: list[Solution]) -> list[tuple[int, Job]]:
    """Each with its task's number."""
    selector = Selector(plan.engine)
    return [
        (number, _job(plan, mdp, solution, group, selector))
        for number, (mdp, solution) in enumerate(zip(plan.tasks.values(), solutions, strict=True))
        for group in plan.groups
    ]


def _job(plan: Plan, mdp: FiniteMDP, solution: Solution, group: Group, selector: Selector) -> Job:
    regrets = np.where(mdp.available, solution.v[:, None] - solution.q, 0)
    task = Task(Simulator.of(mdp), regrets.astype(np.float32).ravel())
    if plan.average_loss:
        task = task._replace(values=np.float32(solution.v), discount=np.float32(mdp.discount))
    records = (plan.greedy_return, plan.posteriors, plan.tracked_in(mdp))
    return Job(
        program=Loop(plan.reset_each_epoch, *records),
        start_context=(mdp.spec, task),
        context=task,
        group=group,
        seeds=plan.seeds,
        epochs=plan.epochs,
        epoch_steps=plan.epoch_steps,
        selector=selector,
        digest=functools.partial(_digest, mdp),
        any_width=all(type(x).__module__.startswith("wqljax.") for x in plan.agents.values()),
    )


def _digest(mdp: FiniteMDP, reports: Arrays) -> Arrays:
    if reports.pop("illegal_actions").any():
        if not mdp.available.all():
            raise ValueError(
                f"an agent chose an action that its state in {mdp.name} does not offer; act must "
                "pick among those that `mask` marks, as wq.random_argmax(key, scores, mask) does"
            )
        raise ValueError(
            f"an agent chose an action that {mdp.name} does not have; "
            f"its actions are 0 to {mdp.num_actions - 1}"
        )
    if "is_greedy" in reports:
        marks = reports.pop("is_greedy")
        parts = np.array_split(marks, min(len(marks), 1 + marks.size // _MOST_MARKS))
        reports["greedy_return"] = np.concatenate([greedy_returns(mdp, part) for part in parts])
    return reports


def _void_diverged_runs(all_arrays: list[Arrays], runs: int) -> None:
    """An agent of NaNs sticks to one action, and may top a grid search by luck."""
    for arrays in all_arrays:
        for name in arrays.keys() & {"online_return", "regret", "greedy_return", "loss"}:
            arrays[name][arrays["diverged"]] = np.nan
    count = sum(int(arrays["diverged"].sum()) for arrays in all_arrays)
    if count:
        warnings.warn(
            f"{count:,} of {runs:,} runs ended with NaN in their q_values, so their returns and "
            "regret are NaN. results.regret.isnull().any('epoch') shows which",
            stacklevel=4,
        )
