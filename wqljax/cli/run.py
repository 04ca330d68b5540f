"""`wqljax run`."""

import argparse
import dataclasses
import hashlib
import json
import tempfile
import time
import warnings
from pathlib import Path

import jax
import xarray as xr

from wqljax.cli.agents import choose_agents
from wqljax.cli.assignments import parse_grid
from wqljax.cli.catalogue import find_task
from wqljax.cli.plot import draw, picture_beside
from wqljax.cli.tables import print_scores
from wqljax.experiments.devices import use_cpu_devices
from wqljax.experiments.storage import load_results, results_file, save_results
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.paper import PaperTask
from wqljax.tabular.plan import Plan, plan_sweep
from wqljax.tabular.sweep import run_plan


def execute(options: argparse.Namespace) -> None:
    # JAX_NUM_CPU_DEVICES is how a user leaves cores free.
    if jax.config.values["jax_num_cpu_devices"] < 1:
        use_cpu_devices()
    mdp, paper = find_task(options.task, options.discount)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            plan, notes = _plan(options, mdp, paper)
    except TypeError as error:
        # An agent that breaks the protocol is a user's mistake like any other.
        raise ValueError(error) from error
    notes += dict.fromkeys(f"Warning: {warning.message}" for warning in caught)

    identity = hashlib.sha256(plan.experiment().encode()).hexdigest()[:8]
    file = results_file(options.out or Path("results", f"{mdp.name}-{identity}"))
    stored = _stored_results(file, plan)
    _announce(options, plan, mdp, notes)
    if stored is None:
        results = _run_and_save(plan, file)
    else:
        results = stored
        print(f"Already run, by wqljax {stored.attrs['wqljax_version']}: showing what is stored.")
        if any(":" in name for name in options.agent):
            print("If you have edited code that your agent only imports, choose another --out.")

    print()
    print_scores(results)
    picture = picture_beside(file, "curves")
    note = draw({"": results}, picture)
    print(f"\nResults: {file}\nPlot:    {picture}{note}")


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
    if len(agents) == 1:
        # As from Python, one agent makes no dim. Its name stays in the record.
        plan = dataclasses.replace(plan, labelled=())
    return plan, notes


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


def _stored_results(file: Path, plan: Plan) -> xr.Dataset | None:
    """This experiment's results if `file` has them. Raises if it has anything else."""
    if not file.exists():
        return None
    stored = load_results(file)
    old, new = json.loads(stored.attrs.get("experiment", "{}")), json.loads(plan.experiment())
    different = [name for name in new | old if old.get(name) != new.get(name)]
    sizes = {"seed": len(plan.seeds), "epoch": plan.epochs}
    sizes |= {dim: len(labels) for dim, labels in plan.grid.dims.items()}
    sizes |= {"agent": len(plan.agents)}
    if not different and any(stored.sizes.get(dim, 1) != size for dim, size in sizes.items()):
        raise FileExistsError(f"{file} holds only a part of this experiment; choose another --out")
    if different:
        raise FileExistsError(
            f"{file} holds a different experiment (it differs in {', '.join(different)}); "
            "choose another --out"
        )
    return stored


def _run_and_save(plan: Plan, file: Path) -> xr.Dataset:
    # A folder that cannot be written must show before the run, not after it.
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise OSError(f"cannot use {file.parent} as a folder for results: {error}") from None
    began = time.perf_counter()
    results = run_plan(plan)
    seconds = time.perf_counter() - began
    try:
        save_results(results, file)
    except FileExistsError:
        spare = save_results(results, tempfile.mkdtemp(prefix="run-", dir=file.parent))
        raise FileExistsError(f"{file} appeared during the run; results are in {spare}") from None
    # Only after saving, since printing fails if the reader has left.
    print(
        f"{plan.runs * plan.steps:,} steps in {seconds:.1f} s, compilation "
        f"included, on {results.attrs['devices']} {results.attrs['backend'].upper()} device(s)."
    )
    return results
