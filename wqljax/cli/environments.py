"""The environment and the deep agents that `wqljax train` and `wqljax evaluate` are asked for."""

import argparse
import dataclasses
import inspect
import re
from typing import Any

from wqljax.checks import check_choice
from wqljax.cli import tasks
from wqljax.cli.agents import import_agent, import_from_here
from wqljax.cli.parsing import ByAgent, given_flags, refuse_flags, split_hyperparameters
from wqljax.configs.environments import with_changes
from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.agents.regularizer import PriorPull
from wqljax.deep.preset_agents import agent_like
from wqljax.deep.presets import Preset, preset
from wqljax.deep.priorities import PrioritizedReplay
from wqljax.environments.gymnax import gymnax_id
from wqljax.experiments.grid import with_settings
from wqljax.schedules import Linear

# Setting one of their fields turns these on.
_OPTIONAL_PARTS = {"regularizer": PriorPull, "prioritized_replay": PrioritizedReplay}
_SCHEDULED = ("learning_rate", "epsilon")


def is_atari(word: str) -> bool:
    """Gym's older names count too, so that the error for one can suggest the name to use."""
    pattern = r"^ale/|-v5$|(noframeskip|deterministic)-v"
    return ":" not in word and bool(re.search(pattern, word, re.IGNORECASE))


def find_preset(options: argparse.Namespace) -> Preset:
    """The preset for the environment that `options.env` and its flags describe."""
    word, own = options.env, given_flags(options, ("size", "sticky"))
    if tasks.is_finite_task(word):
        return preset(tasks.find_task(argparse.Namespace(task=word, **vars(options)))[0], **own)
    refuse_flags(options, tasks.MODEL_FLAGS, f"is for a built-in task or a file, not for {word}")
    parameters = tasks.parse_parameters(options.param, flagged=())
    if gymnax_id(word):
        chosen = preset(word, **own)
        if not parameters:
            return chosen
        if chosen.env_params is None:
            raise ValueError(f"{word} takes no --param; give its size as --size")
        return dataclasses.replace(chosen, env_params=with_changes(chosen.env_params, parameters))
    import_from_here()
    function = tasks.users_function(word.removeprefix("gymnasium:"))
    try:
        if function is None:
            return preset(word, parameters or None, **own)
        return preset(*tasks.made_by(function, parameters, word), **own)
    except TypeError as error:
        raise ValueError(f"cannot make {word}: {error}") from error


def find_agent(name: str, available: dict[str, DeepAgent]) -> DeepAgent:
    """The preset's agent of this name, or the user's agent or class at MODULE:NAME."""
    if ":" not in name:
        check_choice("agent", name, available)
        return available[name]
    found = import_agent(name)
    if not (
        isinstance(found, DeepAgent) or (inspect.isclass(found) and issubclass(found, DeepAgent))
    ):
        raise ValueError(f"{name} is not a subclass of wq.deep.DeepAgent")
    try:
        return agent_like(available, found) if inspect.isclass(found) else found
    except TypeError as error:
        raise ValueError(f"cannot make {name}: {error}") from error


def agents_and_grids(
    options: argparse.Namespace, available: dict[str, DeepAgent]
) -> tuple[dict[str, DeepAgent], ByAgent]:
    """The agents that --agent names, with --set applied, and the grid of each."""
    names = [name if ":" in name else name.lower() for name in options.agent] or ["pdqn"]
    if len(set(names)) < len(names):
        raise ValueError("--agent names the same agent twice")
    agents = {name: find_agent(name, available) for name in names}
    settings, grids = split_hyperparameters(options, agents, available, _parse_layers)
    for name, agent in agents.items():
        changes, grid = settings[name], grids[name]
        for field, make in _OPTIONAL_PARTS.items():
            switches = {True: make(), False: None}
            if field in changes:
                changes[field] = switches.get(changes[field], changes[field])
            if field in grid:
                grid[field] = [switches.get(x, x) for x in grid[field]]
        try:
            agents[name] = with_settings(agent, _implied(agent, changes, grid) | changes)
        except TypeError as error:
            raise ValueError(error) from error
    return agents, grids


def _implied(agent: DeepAgent, changes: dict[str, Any], grid: dict[str, Any]) -> dict[str, Any]:
    """The parts and schedules whose fields are given, though the preset's agent lacks them."""
    paths, implied = changes | grid, dict[str, Any]()
    for field in {path.partition(".")[0] for path in paths if "." in path}:
        value = getattr(agent, field, ...)
        if field in _OPTIONAL_PARTS and value is None:
            implied[field] = _OPTIONAL_PARTS[field]()
        if field in _SCHEDULED and isinstance(value, float):
            if not paths.keys() >= {f"{field}.end", f"{field}.steps"}:
                raise ValueError(
                    f"{field} is constant in this preset. For a linear schedule, give "
                    f"{field}.end and {field}.steps, and {field}.start unless it is {value:g}"
                )
            implied[field] = Linear(start=value, end=value)
    return implied


def _parse_layers(value: Any) -> Any:
    """Read 64x64 as the layer sizes (64, 64). A comma would separate two values of a grid."""
    is_sizes = isinstance(value, str) and re.fullmatch(r"\d+(x\d+)+", value)
    return tuple(map(int, value.split("x"))) if is_sizes else value
