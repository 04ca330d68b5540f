"""`wqljax train`."""

import argparse
import re
from pathlib import Path
from typing import Any

import xarray as xr

from wqljax.cli.assignments import parse_grid, parse_settings, split_settings
from wqljax.cli.outputs import default_folder, run_and_save, stored_results
from wqljax.cli.plot import draw, picture_beside
from wqljax.cli.setting_up import checking_input, use_every_core
from wqljax.cli.tables import print_scores
from wqljax.deep.plan import Plan, plan_training
from wqljax.deep.presets import Preset, preset
from wqljax.deep.prior_pull import PriorPull
from wqljax.deep.training import choose_width, run_training
from wqljax.experiments import checkpoints
from wqljax.experiments.grid import with_settings
from wqljax.experiments.storage import FILE_NAME

_PRESET_FLAGS = ("steps", "epoch_steps", "num_envs", "eval_episodes")


def execute(options: argparse.Namespace) -> None:
    use_every_core()
    chosen = preset(options.env, size=options.size, sticky=options.sticky)
    with checking_input() as warned:
        plan = _plan(options, chosen)
    (name,) = plan.tasks
    folder = Path(options.out or default_folder(name, plan)).expanduser()
    width, file = choose_width(plan, folder, options.batch_width), folder / FILE_NAME
    results = stored_results(file, plan)
    is_resumed = checkpoints.holds_progress(folder)

    print(
        f"{name}: {plan.runs:,} training(s) of {plan.steps:,} steps, in epochs of "
        f"{plan.epoch_steps:,}",
        *filter(None, [chosen.note, *warned]),
        sep="\n",
    )
    if results is None:
        start = "Resuming from" if is_resumed else "The same command resumes from"
        print(f"{start} the checkpoints in {folder}.", flush=True)

        def train() -> xr.Dataset:
            logs = folder / "tensorboard" if options.tensorboard else None
            return run_training(plan, folder, options.checkpoint_seconds, logs, width)[1]

        results = run_and_save(train, file, "Finished" if is_resumed else "Trained")
    else:
        print(f"Already run, by wqljax {results.attrs['wqljax_version']}: showing what is stored.")

    print()
    print_scores(results)
    picture = picture_beside(file, "curves")
    note = draw({"": results}, picture)
    print(f"\nResults: {file}\nPlot:    {picture}{note}")


def _plan(options: argparse.Namespace, chosen: Preset) -> Plan:
    names = [name.lower() for name in options.agent] or ["pdqn"]
    if len(set(names)) < len(names):
        raise ValueError("--agent names the same agent twice")
    grid = {name: list(map(_layers, values)) for name, values in parse_grid(options.grid).items()}
    settings = {name: _layers(value) for name, value in parse_settings(options.set).items()}
    agents = chosen.pick(names)
    shared, own = split_settings(settings, grid, agents, chosen.agents)
    for name, agent in agents.items():
        changes = shared | own[name]
        tunes_pull = any(path.startswith("regularizer.") for path in changes | grid)
        if tunes_pull and getattr(agent, "regularizer", True) is None:
            changes = {"regularizer": PriorPull()} | changes
        agents[name] = with_settings(agent, changes)

    flags = {name: vars(options)[name] for name in _PRESET_FLAGS}
    given = {name: value for name, value in flags.items() if value is not None}
    plan = plan_training(
        agents,
        chosen.env,
        chosen.env_params,
        seeds=options.seeds,
        grid=grid,
        **chosen.with_options(given),
    )
    return plan.without_lone_agent_dim()


def _layers(value: Any) -> Any:
    """64x64 is two layers' sizes, since a comma would part two values."""
    is_sizes = isinstance(value, str) and re.fullmatch(r"\d+(x\d+)+", value)
    return tuple(map(int, value.split("x"))) if is_sizes else value
