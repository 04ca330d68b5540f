"""`wqljax run`."""

import argparse
import contextlib
import functools
import math
from pathlib import Path

import numpy as np
import xarray as xr

from wqljax.checks import check_number
from wqljax.cli import outputs
from wqljax.cli.agents import choose_agents
from wqljax.cli.cluster import as_a_team
from wqljax.cli.learned_policy import check_exportable, export_learned_policy
from wqljax.cli.lengths import choose_lengths
from wqljax.cli.parsing import parse_grid
from wqljax.cli.setting_up import (
    checking_input,
    keep_compiled_code,
    printing_warnings,
    use_every_core,
)
from wqljax.cli.tasks import crowded_scores, find_state, find_task, notable_states, sizes
from wqljax.cli.words import plain
from wqljax.experiments import pieces, reuse
from wqljax.experiments.results import FILE_NAME, results_file
from wqljax.experiments.team import Team
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.tasks.paper import PaperTask
from wqljax.tabular.plan import Plan, plan_sweep
from wqljax.tabular.room import most_at_once
from wqljax.tabular.sweep import run_plan


def execute(options: argparse.Namespace) -> None:
    use_every_core()
    keep_compiled_code()
    with as_a_team(options.distributed) as team, printing_warnings():
        check_number("checkpoint_seconds", options.checkpoint_seconds, 0, math.inf, "[)")
        mdp, paper = find_task(options)
        with checking_input() as warned:
            plan, notes = _plan(options, mdp, paper)
        if options.export_policy is not None:
            check_exportable(plan, options.export_policy)
        team.agree(plan.experiment_for_resuming(), engine=options.engine)

        file = results_file(options.out or outputs.default_folder(mdp.name, plan))
        results = outputs.earlier_results(file, plan, team)
        _announce(options, plan, mdp, paper, notes + warned)
        rest = reuse.remainder(plan, results, file, options.engine)
        outputs.say_what_is_reused(results, plan, rest)
        if rest is not None:
            results = _run(rest, results, file, options.checkpoint_seconds, team)
        elif any(":" in name for name in options.agent):
            print("If you have edited code that your agent only imports, choose another --out.")
        assert results is not None
        _tidy(file, plan, results["seed"].values)
    if team.leads:
        outputs.show_results(results, plan, file)
        if options.export_policy is not None:
            export_learned_policy(results, mdp, options.export_policy)


def _run(
    plan: Plan, earlier: xr.Dataset | None, file: Path, seconds: float, team: Team
) -> xr.Dataset:
    most_at_once(plan)
    outputs.check_writable(file.parent)
    folder, experiment = _checkpoint_of(file), plan.experiment_for_resuming()
    try:
        with pieces.open_store(folder, experiment, seconds) as store:
            work = f"{plan.runs * plan.steps:,} steps"
            if any(team.gather(bool(store.pieces))):
                print(f"Resuming from the checkpoint in {folder}.", flush=True)
                work = "Finished"
            run = functools.partial(run_plan, plan, store=store)
            return outputs.run_and_save(run, earlier, file, work)
    except BaseException:
        # A checkpoint that holds nothing goes, unless another process may yet save into it.
        if team.size == 1:
            _tidy(file, plan, plan.seeds[:0])
        raise


def _tidy(file: Path, plan: Plan, saved_seeds: np.ndarray) -> None:
    """Leave no second copy of what `file` holds."""
    folder = _checkpoint_of(file)
    pieces.discard(folder, plan.experiment_for_resuming(), saved_seeds)
    if folder != file.parent:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _checkpoint_of(file: Path) -> Path:
    return file.parent if file.name == FILE_NAME else file.with_name(f"{file.stem}-checkpoint")


def _plan(
    options: argparse.Namespace, mdp: FiniteMDP, paper: PaperTask | None
) -> tuple[Plan, list[str]]:
    """The sweep that the flags ask for, and lines that say what they left to the defaults."""
    grid = parse_grid(options.grid)
    agents, notes = choose_agents(options, grid, mdp, paper)
    steps, epoch_steps = choose_lengths(mdp, paper, options.steps, options.epoch_steps)
    tracked = [find_state(mdp, word, "tracked state") for word in options.track_states or []]
    if options.average_loss:
        mdp = mdp.replace(horizon=None)
        notes.append("Average loss: each run is unbroken, with no time limit")
    else:
        notes += crowded_scores(mdp)
    plan = plan_sweep(
        agents,
        mdp,
        steps=steps,
        epoch_steps=epoch_steps,
        seeds=options.seeds,
        grid=grid,
        settings=None,
        reset_each_epoch=not (options.unbroken or options.average_loss),
        greedy_return=options.greedy_return,
        posteriors=options.posteriors or options.export_policy is not None,
        average_loss=options.average_loss,
        track_states=tracked,
        engine=options.engine,
    )
    return plan.without_lone_agent_dim(), notes


def _announce(
    options: argparse.Namespace,
    plan: Plan,
    mdp: FiniteMDP,
    paper: PaperTask | None,
    notes: list[str],
) -> None:
    steps, epochs = (
        " (the paper's)" if paper and given is None else ""
        for given in (options.steps, options.epoch_steps)
    )
    print(
        f"{plain(mdp.name)}: {plan.runs:,} runs of {plan.steps:,} steps{steps}, "
        f"in epochs of {plan.epoch_steps:,}{epochs}",
        *([] if paper else [f"Task: {sizes(mdp)}", *notable_states(mdp)]),
        *map(plain, notes),
        sep="\n",
        flush=True,
    )
