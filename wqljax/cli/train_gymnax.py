"""A gymnax training, as the flags describe it."""

import argparse
from pathlib import Path

import xarray as xr

from wqljax.cli.parsing import agents_and_grid, given, refuse
from wqljax.deep.plan import Plan, plan_training
from wqljax.deep.presets import preset
from wqljax.deep.training import CHECKPOINT_SECONDS, choose_width, run_training

_PRESET_FLAGS = ("steps", "epoch_steps", "num_envs", "eval_episodes")
_ATARI_FLAGS = ("preset", "emulator", "frames", "epoch_frames", "eval_steps")


class GymnaxJob:
    def __init__(self, options: argparse.Namespace) -> None:
        refuse(options, _ATARI_FLAGS, "is for Atari games, whose names end in -v5, like Enduro-v5")
        chosen = preset(options.env, size=options.size, sticky=options.sticky)
        agents, grid = agents_and_grid(options, chosen.agents)
        self._options, self._note = options, chosen.note
        self.plan = plan_training(
            agents,
            chosen.env,
            chosen.env_params,
            seeds=options.seeds,
            grid=grid,
            **chosen.with_options(given(options, _PRESET_FLAGS)),
        ).without_lone_agent_dim()

    def introduction(self) -> list[str]:
        plan = self.plan
        size = (
            f"{plan.runs:,} training(s) of {plan.steps:,} steps, in epochs of {plan.epoch_steps:,}"
        )
        return [f"{next(iter(plan.tasks))}: {size}", *filter(None, [self._note])]

    def check(self, plan: Plan, folder: Path) -> None:
        choose_width(plan, folder, self._options.batch_width)

    def run(self, plan: Plan, folder: Path, logs: Path | None) -> xr.Dataset:
        seconds, width = self._options.checkpoint_seconds, self._options.batch_width
        seconds = CHECKPOINT_SECONDS if seconds is None else seconds
        return run_training(plan, folder, seconds, logs, width)[1]
