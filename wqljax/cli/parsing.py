"""Read the NAME=VALUE words of --set and --grid."""

import argparse
import contextlib
import re
from collections.abc import Collection, Iterable
from typing import Any

from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.agents.regularizer import PriorPull
from wqljax.deep.presets import pick_agents
from wqljax.experiments.grid import settings_of, with_settings

_KEYWORDS = {"none": None, "true": True, "false": False}


def parse_grid(words: list[str], flag: str = "--grid") -> dict[str, list[Any]]:
    axes = {}
    for word in words:
        name, equals, values = word.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name:
            raise ValueError(f"{flag} expects NAME=VALUE, with no spaces, got {word!r}")
        if name in axes:
            raise ValueError(f"{flag} names {name!r} twice")
        axes[name] = [_parse_value(text.strip()) for text in values.split(",") if text.strip()]
    return axes


def parse_settings(words: list[str]) -> dict[str, Any]:
    axes = parse_grid(words, "--set")
    for name, values in axes.items():
        if len(values) != 1:
            raise ValueError(f"--set {name} needs one value; to try several use --grid")
    return {name: values[0] for name, values in axes.items()}


def split_settings(
    settings: dict[str, Any], grid: dict[str, Any], agents: dict[str, Any], known: Collection[str]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Those for every agent, and those written AGENT.NAME. One that an agent lacks is refused."""
    shared, own = dict(settings), {name: dict[str, Any]() for name in agents}
    for name in agents:
        prefix = f"{name.replace('-', '_')}."
        for path in [path for path in shared if path.lower().startswith(prefix.lower())]:
            own[name][path[len(prefix) :]] = shared.pop(path)
        for path in grid:
            if path.lower().startswith(prefix.lower()):
                raise ValueError(f"--grid {path}: a grid is for every agent, so run {name} alone")
        for setting in (shared | own[name]).keys() & grid.keys():
            raise ValueError(f"{setting!r} is in both --set and --grid")

    for path in shared | grid:
        setting = path.partition(".")[0]
        owners = [name for name, agent in agents.items() if setting in settings_of(agent)]
        if not owners and "." in path and setting.lower() in known:
            raise ValueError(f"{path} is for {setting}, which --agent does not name")
        if 0 < len(owners) < len(agents):
            others = ", ".join(name for name in agents if name not in owners)
            way = f"run {owners[0]} alone" if path in grid else f"write {owners[0]}.{path}=VALUE"
            raise ValueError(f"{setting!r} is a setting of {owners[0]}, not of {others}; {way}")
    return shared, own


def _parse_value(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _KEYWORDS.get(text.lower(), text)


# MERGED: What the flags of `wqljax train` mean on gymnax and on Atari alike.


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
