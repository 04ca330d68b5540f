"""What the flags of `wqljax train` mean on gymnax and on Atari alike."""

import argparse
import re
from collections.abc import Iterable
from typing import Any

from wqljax.cli.assignments import parse_grid, parse_settings, split_settings
from wqljax.deep.agent import DeepAgent
from wqljax.deep.presets import pick_agents
from wqljax.deep.prior_pull import PriorPull
from wqljax.experiments.grid import with_settings


def agents_and_grid(
    options: argparse.Namespace, on_offer: dict[str, DeepAgent]
) -> tuple[dict[str, DeepAgent], dict[str, list[Any]]]:
    """What --agent, --set and --grid ask for."""
    names = [name.lower() for name in options.agent] or ["pdqn"]
    if len(set(names)) < len(names):
        raise ValueError("--agent names the same agent twice")
    grid = {name: list(map(_layers, values)) for name, values in parse_grid(options.grid).items()}
    settings = {name: _layers(value) for name, value in parse_settings(options.set).items()}
    agents = pick_agents(on_offer, names)
    shared, own = split_settings(settings, grid, agents, on_offer)
    for name, agent in agents.items():
        changes = shared | own[name]
        tunes_pull = any(path.startswith("regularizer.") for path in changes | grid)
        if tunes_pull and getattr(agent, "regularizer", True) is None:
            changes = {"regularizer": PriorPull()} | changes
        agents[name] = with_settings(agent, changes)
    return agents, grid


def given(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: vars(options)[name] for name in names if vars(options)[name] is not None}


def refuse(options: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    for name in given(options, names):
        raise ValueError(f"--{name.replace('_', '-')} {reason}")


def _layers(value: Any) -> Any:
    """64x64 is two layers' sizes, since a comma would part two values."""
    is_sizes = isinstance(value, str) and re.fullmatch(r"\d+(x\d+)+", value)
    return tuple(map(int, value.split("x"))) if is_sizes else value
