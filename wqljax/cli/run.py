"""`wqljax run`."""

import argparse
import dataclasses
import hashlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import xarray as xr

from wqljax.checks import check_choice
from wqljax.cli.assignments import parse_grid, parse_settings
from wqljax.cli.catalogue import find_agent, find_task
from wqljax.cli.plot import draw, picture_beside
from wqljax.cli.tables import print_scores
from wqljax.experiments.devices import use_cpu_devices
from wqljax.experiments.grid import settings_of, with_settings
from wqljax.experiments.storage import load_results, results_file, save_results
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.paper import PaperTask
from wqljax.tabular.plan import Plan, plan_sweep
from wqljax.tabular.protocol import Agent
from wqljax.tabular.sweep import run_plan


def execute(options: argparse.Namespace) -> None:
    # JAX_NUM_CPU_DEVICES is how a user leaves cores free.
    if jax.config.values["jax_num_cpu_devices"] < 1:
        use_cpu_devices()
    mdp, paper = find_task(options.task, options.discount)
    try:
        plan, prior = _plan(options, mdp, paper)
    except TypeError as error:
        # An agent that breaks the protocol is a user's mistake like any other.
        raise ValueError(error) from error

    identity = hashlib.sha256(plan.experiment().encode()).hexdigest()[:8]
    file = results_file(options.out or Path("results", f"{mdp.name}-{identity}"))
    stored = _stored_results(file, plan)
    _announce(options, plan, mdp, prior)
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
    has_returns = results["online_return"].notnull().all("seed").any()
    note = draw({"": results}, picture, "online_return" if has_returns else "regret")
    print(f"\nResults: {file}\nPlot:    {picture}{note}")


def _plan(options: argparse.Namespace, mdp: FiniteMDP, paper: PaperTask) -> tuple[Plan, str]:
    """The sweep that the flags ask for, and where its prior comes from."""
    settings, grid = parse_settings(options.set), parse_grid(options.grid)
    for name in settings.keys() & grid.keys():
        raise ValueError(f"{name!r} is in both --set and --grid")
    names = options.agent or ["wql"]
    if len(set(names)) < len(names):
        raise ValueError("--agent names the same agent twice")

    # The paper's ranges were picked for its discount.
    kind = options.prior or ("paper" if mdp.discount == paper.build().discount else "derived")
    check_choice("prior", kind, ["paper", "derived"])
    ends = {"q_min": paper.q_min, "q_max": paper.q_max} if kind == "paper" else {}
    # A swept end stays open: the paper's value, never used, could clash with the other end.
    ends = {end: value for end, value in ends.items() if end not in grid}

    found = {name: find_agent(name) for name in names}
    takers = [name for name, agent in found.items() if _takes_a_range(agent)]
    if options.prior and not takers:
        raise ValueError("--prior is for agents with q_min and q_max, and none is chosen")
    agents = {
        name: with_settings(agent, (ends if name in takers else {}) | settings)
        for name, agent in found.items()
    }
    plan = plan_sweep(
        agents,
        mdp,
        steps=paper.steps if options.steps is None else options.steps,
        epoch_steps=paper.epoch_steps if options.epoch_steps is None else options.epoch_steps,
        seeds=options.seeds,
        grid=grid,
        settings=None,
        reset_each_epoch=not options.unbroken,
        greedy_return=options.greedy_return,
        posteriors=options.posteriors,
    )
    if len(agents) == 1:
        # As from Python, one agent makes no dim. Its name stays in the record.
        plan = dataclasses.replace(plan, labelled=())
    return plan, _describe_prior(ends, settings, grid) if takers else ""


def _takes_a_range(agent: Agent) -> bool:
    """Whether the agent has a prior range that nobody has set."""
    own = settings_of(agent)
    return all(own.get(end, 0) is None for end in ("q_min", "q_max")) and own.get("prior") is None


def _describe_prior(ends: dict[str, float], settings: dict[str, Any], grid: dict[str, Any]) -> str:
    if len(ends) == 2 and not ends.keys() & settings.keys():
        return f"{ends['q_min']:,g} to {ends['q_max']:,g} (the paper's)"

    def describe(end: str) -> str:
        value = (ends | settings).get(end)
        if end in grid:
            return "from the grid"
        if value is None:
            return "derived from the rewards"
        return f"{value:,g}" if end in settings else f"{value:,g} (the paper's)"

    low, high = describe("q_min"), describe("q_max")
    return low if low == high else f"q_min {low}, q_max {high}"


def _announce(options: argparse.Namespace, plan: Plan, mdp: FiniteMDP, prior: str) -> None:
    steps, epochs = (
        " (the paper's)" if given is None else "" for given in (options.steps, options.epoch_steps)
    )
    print(
        f"{mdp.name}: {plan.runs:,} runs of {plan.steps:,} steps{steps}, "
        f"in epochs of {plan.epoch_steps:,}{epochs}",
        *([f"Prior: {prior}"] if prior else []),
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
