"""`wqljax train`."""

import argparse
import dataclasses
import textwrap
from pathlib import Path
from typing import Any

import xarray as xr

from wqljax.cli import session
from wqljax.cli.environments import agents_and_grids, find_preset, hyperparameter_words, is_atari
from wqljax.cli.parsing import (
    given_flags,
    grid_argument,
    parse_hyperparameters,
    refuse_flags,
)
from wqljax.cli.planning import epoch_steps_in_out, save_config
from wqljax.cli.tasks import MODEL_FLAGS
from wqljax.cli.terminal import checking_input
from wqljax.deep import atari
from wqljax.deep.agents.adaptive_pdqn import AdaptivePDQN
from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.atari import training as atari_training
from wqljax.deep.default_agent import choose_default
from wqljax.deep.envs.atari import FRAMES_PER_STEP
from wqljax.deep.experiment import Training
from wqljax.deep.host_training import EmulatorTraining, HostTraining, length_text
from wqljax.deep.training import plan_training
from wqljax.experiments.experiment import CHECKPOINT_SECONDS, RunOptions
from wqljax.experiments.results import FILE_NAME
from wqljax.schedules import Linear

_PRESET_FLAGS = ("steps", "epoch_steps", "num_envs", "eval_episodes", "eval_steps")
_ATARI_FLAGS = ("preset", "emulator", "frames", "epoch_frames", "eval_steps", "keep_replay")


def execute(options: argparse.Namespace) -> None:
    on_atari = is_atari(options.env)
    with session.started(options.distributed, device_per_core=not on_atari) as processes:
        with checking_input() as warned:
            training, lines = _plan_atari(options) if on_atari else _plan(options)
        if isinstance(training, HostTraining) and options.batch_width != 1:
            refuse_flags(options, ["batch_width"], "can only be 1 on Gymnasium")
        training = training.without_lone_agent_dim()
        folder = _given_folder(options) or _default_folder(training)
        seconds = atari_training.CHECKPOINT_SECONDS if on_atari else CHECKPOINT_SECONDS
        seconds = seconds if options.checkpoint_seconds is None else options.checkpoint_seconds
        logs = folder / "tensorboard" if options.tensorboard else None
        how = RunOptions(None, seconds, None, options.batch_width, logs)
        lines += warned + save_config(options, training, how)
        if options.dry_run:
            print(*lines, sep="\n")
            return
        results, _ = complete(options, training, how, folder / FILE_NAME, lines)
    if processes.is_leader:
        session.show_results(results, training, folder / FILE_NAME)


def complete(
    options: argparse.Namespace, training: Training, how: RunOptions, file: Path, lines: list[str]
) -> tuple[xr.Dataset, bool]:
    """Run what `file` lacks, with a checkpoint beside it. Also returns whether anything ran."""
    how = dataclasses.replace(
        how,
        checkpoint=file.parent,
        keep_states=not options.no_keep_states,
        # An Atari run reports its progress even when stderr is a log file.
        progress=True if isinstance(training, EmulatorTraining) else None,
    )
    training = training.resuming(file.parent)
    return session.complete_results(training, how, file, lines, lambda rest, how: rest.run(how)[1])


def _given_folder(options: argparse.Namespace) -> Path | None:
    return Path(options.out).expanduser() if options.out else None


def _default_folder(training: Training) -> Path:
    (name,) = training.tasks
    return session.default_folder(name, training)


def _preset_changes(options: argparse.Namespace) -> dict[str, Any]:
    """The flags that replace a preset's options, and the epoch's length if --out has one."""
    given = given_flags(options, _PRESET_FLAGS) | _steps_from_frames(options)
    stored = None if "epoch_steps" in given else epoch_steps_in_out(options, Training.kind)
    return given | ({"epoch_steps": stored} if stored else {})


def _plan(options: argparse.Namespace) -> tuple[Training, list[str]]:
    """The training that the flags ask for, and lines that introduce it."""
    refuse_flags(
        options, _ATARI_FLAGS, "is for Atari games, whose names end in -v5, like Enduro-v5"
    )
    chosen, changes = find_preset(options), _preset_changes(options)

    def plan(default: str) -> Training:
        agents, grids = agents_and_grids(options, chosen._named_agents, default)
        arguments = chosen._options_for(agents, changes)
        arguments.update(tasks=chosen._tasks, seeds=options.seeds, grid=grid_argument(grids))
        return plan_training(agents, chosen.env, chosen.env_params, **arguments)

    default, notice = "pdqn", ""
    if not options.agent and chosen._untuned_pdqn is not None:
        default, notice = choose_default(plan, _given_folder(options), _default_folder)
    training = plan(default)
    size = (
        f"{next(iter(training.tasks))}: {training.runs:,} training(s) of {training.steps:,} steps, "
        f"in epochs of {training.epoch_steps:,}"
    )
    adaptive = [x for x, agent in training.agents.items() if isinstance(agent, AdaptivePDQN)]
    note = chosen._environment_note if len(adaptive) == len(training.agents) else chosen.note
    notice = notice and f"{notice} Give --agent to choose."
    in_full = [line for name in adaptive for line in _hyperparameter_lines(training, name)]
    return training, [size, *filter(None, [notice, note]), *in_full]


def _hyperparameter_lines(training: Training, name: str) -> list[str]:
    swept = {path for point in training.grid.points_of(name) for path in point}
    text = f"{name}: {' '.join(hyperparameter_words(training.agents[name], swept))}"
    return textwrap.wrap(
        text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _plan_atari(options: argparse.Namespace) -> tuple[Training, list[str]]:
    refuse_flags(options, ("size", "batch_width", *MODEL_FLAGS), "does not apply to an Atari game")
    if options.param:
        raise ValueError(f"--param is for gymnasium:{options.env}, not for the Atari preset")
    game = atari.Game(options.env, **given_flags(options, ("sticky", "emulator")))
    preset_name = (options.preset or "paper").lower()
    chosen, changes = atari.preset(game, preset_name), parse_hyperparameters(options.set)
    candidates = dict(chosen.agents)
    for name, agent in chosen.agents.items():
        if hasattr(agent, "exploration"):
            # Each kind of exploration has its own estimator and ε.
            kind = changes.get(f"{name}.exploration", changes.get("exploration"))
            candidates[name] = atari.preset(game, preset_name, exploration=kind).agents[name]
    agents, grids = agents_and_grids(options, candidates)
    for own in grids.values():
        _refuse_mixed_explorations(own, changes)
    grid = grid_argument(grids)
    arguments: Any = {
        "eval_episodes": atari_training.EPISODES,
        "eval_epsilon": atari_training.EPSILON,
    }
    arguments |= chosen.with_options(_preset_changes(options))
    arguments |= given_flags(options, ["keep_replay"])
    training: Any = plan_training(agents, game, seeds=options.seeds, grid=grid, **arguments)

    task = training.tasks[game.name]
    sticky = f"sticky actions ({game.sticky:g})" if game.sticky else "no sticky actions"
    longer = f", and more until {training.eval_steps:,} steps" if training.eval_steps else ""
    evaluation = (
        f"{training.eval_episodes:,} whole games{longer}, with ε = {training.eval_epsilon:g}"
    )
    return training, [
        f"{game.name}: {training.runs:,} training(s) of {length_text(task, training.steps)}, in "
        f"epochs of {length_text(task, training.epoch_steps)}",
        f"Preset {preset_name}: {training.num_envs:,} {game.emulator} emulator(s), {sticky}",
        *(f"{name}: {_exploration_text(agent, grids[name])}" for name, agent in agents.items()),
        f"Evaluation: {evaluation if training.eval_episodes else 'none'}",
    ]


def _steps_from_frames(options: argparse.Namespace) -> dict[str, Any]:
    steps = {}
    for name, frames in given_flags(options, ("frames", "epoch_frames")).items():
        flag, in_steps = f"--{name.replace('_', '-')}", name.replace("frames", "steps")
        refuse_flags(options, [in_steps], f"and {flag} say the same thing; give one")
        if frames < 1 or frames % FRAMES_PER_STEP:
            raise ValueError(
                f"{flag} must be a positive multiple of {FRAMES_PER_STEP}, the frames in a step; "
                f"got {frames:,}"
            )
        steps[in_steps] = frames // FRAMES_PER_STEP
    return steps


def _refuse_mixed_explorations(grid: dict[str, Any], changes: dict[str, Any]) -> None:
    named = {name.rpartition(".")[2] for name in grid | changes}
    if "exploration" in grid and not named >= {"estimator", "epsilon"}:
        raise ValueError(
            "each kind of exploration has its own estimator and ε, which --grid would not change. "
            "Train each with --set exploration=KIND, or give estimator and epsilon too"
        )


def _exploration_text(agent: DeepAgent, grid: dict[str, Any]) -> str:
    swept = {name.partition(".")[0] for name in grid}
    epsilon, kind = agent.epsilon, getattr(agent, "exploration", None)
    kind = "each" if "exploration" in swept else kind
    if "epsilon" in swept:
        chance = "ε from the grid"
    elif isinstance(epsilon, Linear):
        chance = f"ε from {epsilon.start:g} to {epsilon.end:g} over {epsilon.steps:,.0f} steps"
    else:
        chance = f"ε = {epsilon:g}"
    is_held = getattr(agent, "sample_per_episode", False) and "sample_per_episode" not in swept
    draws = " with a draw for each episode" if is_held else ""
    return f"{kind} exploration{draws}, {chance}" if kind else chance
