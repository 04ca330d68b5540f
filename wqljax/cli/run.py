"""`wqljax run`."""

import argparse

from wqljax.cli.agents import choose_agents
from wqljax.cli.assignments import parse_grid
from wqljax.cli.catalogue import find_task
from wqljax.cli.outputs import default_folder, run_and_save, show_results, stored_results
from wqljax.cli.setting_up import checking_input, use_every_core
from wqljax.experiments.storage import results_file
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.paper import PaperTask
from wqljax.tabular.plan import Plan, plan_sweep
from wqljax.tabular.sweep import run_plan


def execute(options: argparse.Namespace) -> None:
    use_every_core()
    mdp, paper = find_task(options.task, options.discount)
    with checking_input() as warned:
        plan, notes = _plan(options, mdp, paper)

    file = results_file(options.out or default_folder(mdp.name, plan))
    stored = stored_results(file, plan)
    _announce(options, plan, mdp, notes + warned)
    if stored is None:
        results = run_and_save(lambda: run_plan(plan), file, f"{plan.runs * plan.steps:,} steps")
    else:
        results = stored
        print(f"Already run, by wqljax {stored.attrs['wqljax_version']}: showing what is stored.")
        if any(":" in name for name in options.agent):
            print("If you have edited code that your agent only imports, choose another --out.")
    show_results(results, file)


def _plan(options: argparse.Namespace, mdp: FiniteMDP, paper: PaperTask) -> tuple[Plan, list[str]]:
    """The sweep that the flags ask for, and lines that say what they left to the defaults."""
    grid = parse_grid(options.grid)
    agents, notes = choose_agents(options, grid, mdp, paper)
    if options.average_loss:
        mdp = mdp.replace(horizon=None)
        notes.append("Average loss: each run is unbroken, with no time limit")
    plan = plan_sweep(
        agents,
        mdp,
        steps=paper.steps if options.steps is None else options.steps,
        epoch_steps=paper.epoch_steps if options.epoch_steps is None else options.epoch_steps,
        seeds=options.seeds,
        grid=grid,
        settings=None,
        reset_each_epoch=not (options.unbroken or options.average_loss),
        greedy_return=options.greedy_return,
        posteriors=options.posteriors,
        average_loss=options.average_loss,
        track_states=options.track_states,
    )
    return plan.without_lone_agent_dim(), notes


def _announce(options: argparse.Namespace, plan: Plan, mdp: FiniteMDP, notes: list[str]) -> None:
    steps, epochs = (
        " (the paper's)" if given is None else "" for given in (options.steps, options.epoch_steps)
    )
    print(
        f"{mdp.name}: {plan.runs:,} runs of {plan.steps:,} steps{steps}, "
        f"in epochs of {plan.epoch_steps:,}{epochs}",
        *notes,
        sep="\n",
        flush=True,
    )
