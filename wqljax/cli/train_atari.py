"""An Atari training, as the flags describe it."""

import argparse
from pathlib import Path
from typing import Any

import xarray as xr

from wqljax.cli.parsing import agents_and_grid, given, parse_settings, refuse
from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.atari.plan import Plan, length_text, plan_training
from wqljax.deep.atari.presets import preset
from wqljax.deep.atari.training import CHECKPOINT_SECONDS, check_start, run_training
from wqljax.deep.envs.atari import FRAMES_PER_STEP, Game
from wqljax.schedules import Linear

_PRESET_FLAGS = ("steps", "epoch_steps", "num_envs", "eval_episodes", "eval_steps")


class AtariJob:
    def __init__(self, options: argparse.Namespace) -> None:
        refuse(options, ("size", "batch_width"), "does not apply to an Atari game")
        game = Game(options.env, **given(options, ("sticky", "emulator")))
        self._preset = (options.preset or "paper").lower()
        chosen, settings = preset(game, self._preset), parse_settings(options.set)
        on_offer = dict(chosen.agents)
        for name in ("pdqn", "gdqn"):
            # Each form has its own estimator and ε.
            form = settings.get(f"{name}.exploration", settings.get("exploration"))
            on_offer[name] = preset(game, self._preset, exploration=form).agents[name]
        agents, grid = agents_and_grid(options, on_offer)
        _refuse_mixed_forms(grid, settings)
        changes = given(options, _PRESET_FLAGS) | _steps_from_frames(options)
        self.plan = plan_training(
            agents, game, seeds=options.seeds, grid=grid, **chosen.with_options(changes)
        ).without_lone_agent_dim()
        seconds = options.checkpoint_seconds
        self._seconds = CHECKPOINT_SECONDS if seconds is None else seconds

    def introduction(self) -> list[str]:
        plan, game = self.plan, self.plan.game
        swept = {name.partition(".")[0] for name in plan.grid.dims}
        sticky = f"sticky actions ({game.sticky:g})" if game.sticky else "no sticky actions"
        longer = f", and more until {plan.eval_steps:,} steps" if plan.eval_steps else ""
        evaluation = f"{plan.eval_episodes:,} whole games{longer}, with ε = {plan.eval_epsilon:g}"
        return [
            f"{game.name}: {plan.runs:,} training(s) of {length_text(plan.steps)}, in epochs of "
            f"{length_text(plan.epoch_steps)}",
            f"Preset {self._preset}: {plan.num_envs:,} {game.emulator} emulator(s), {sticky}",
            *(f"{name}: {_exploring(agent, swept)}" for name, agent in plan.agents.items()),
            f"Evaluation: {evaluation if plan.eval_episodes else 'none'}",
        ]

    def check(self, plan: Plan, folder: Path) -> None:
        check_start(plan, folder, self._seconds)

    def run(self, plan: Plan, folder: Path, logs: Path | None) -> xr.Dataset:
        return run_training(plan, folder, self._seconds, logs, progress=True)[1]


def _steps_from_frames(options: argparse.Namespace) -> dict[str, Any]:
    steps = {}
    for name, frames in given(options, ("frames", "epoch_frames")).items():
        flag, twin = f"--{name.replace('_', '-')}", name.replace("frames", "steps")
        refuse(options, [twin], f"and {flag} say the same thing; give one")
        if frames < 1 or frames % FRAMES_PER_STEP:
            raise ValueError(
                f"{flag} must be a positive multiple of {FRAMES_PER_STEP}, the frames in a step; "
                f"got {frames:,}"
            )
        steps[twin] = frames // FRAMES_PER_STEP
    return steps


def _refuse_mixed_forms(grid: dict[str, Any], settings: dict[str, Any]) -> None:
    named = {name.rpartition(".")[2] for name in grid | settings}
    if "exploration" in grid and not named >= {"estimator", "epsilon"}:
        raise ValueError(
            "each form of exploration has its own estimator and ε, which --grid would not change. "
            "Train each with --set exploration=FORM, or give estimator and epsilon too"
        )


def _exploring(agent: DeepAgent, swept: set[str]) -> str:
    epsilon, form = agent.epsilon, getattr(agent, "exploration", None)
    form = "each" if "exploration" in swept else form
    if "epsilon" in swept:
        chance = "ε from the grid"
    elif isinstance(epsilon, Linear):
        chance = f"ε from {epsilon.start:g} to {epsilon.end:g} over {epsilon.steps:,.0f} steps"
    else:
        chance = f"ε = {epsilon:g}"
    return f"{form} exploration, {chance}" if form else chance
