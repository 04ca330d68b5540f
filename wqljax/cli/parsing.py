"""Read the hyperparameters of --set and --grid."""

import argparse
import contextlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from wqljax.experiments.grid import settings_of

_KEYWORDS = {"none": None, "true": True, "false": False}

# For each agent's name, a value or a list of values for each hyperparameter.
ByAgent = dict[str, dict[str, Any]]


def parse_grid(words: list[str], flag: str = "--grid") -> dict[str, list[Any]]:
    """Read NAME=V,V words as {name: values}. `flag` is the name to use in error messages."""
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


def parse_hyperparameters(words: list[str]) -> dict[str, Any]:
    """Read the NAME=V words of --set as {name: value}."""
    axes = parse_grid(words, "--set")
    for name, values in axes.items():
        if len(values) != 1:
            raise ValueError(f"--set {name} needs one value; to try several use --grid")
    return {name: values[0] for name, values in axes.items()}


def split_hyperparameters(
    options: argparse.Namespace,
    agents: dict[str, Any],
    known: Collection[str],
    convert: Callable[[Any], Any] = lambda value: value,
) -> tuple[ByAgent, ByAgent]:
    """What --set and --grid give each agent: the words for every agent, and its own (AGENT.NAME).

    A hyperparameter that is given to every agent is refused if only some of them have it. `known`
    holds the names of all the built-in agents. `convert` is applied to each value.
    """
    settings = {name: convert(x) for name, x in parse_hyperparameters(options.set).items()}
    grid = {name: list(map(convert, x)) for name, x in parse_grid(options.grid).items()}
    changes = _by_agent(settings, agents, known, "VALUE")
    grids = _by_agent(grid, agents, known, "V,V")
    for name in agents:
        for path in changes[name].keys() & grids[name].keys():
            raise ValueError(f"{path!r} is in both --set and --grid")
    return changes, grids


def grid_argument(grids: ByAgent) -> dict[str, Any]:
    """The `grid` of a sweep or a training. It is one for all agents unless their grids differ."""
    first = next(iter(grids.values()))
    return first if all(grid == first for grid in grids.values()) else grids


def given_flags(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of the flags in `names` that the user gave."""
    return {name: vars(options)[name] for name in names if vars(options)[name] is not None}


def refuse_flags(options: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    """Raise an error if the user gave any of the flags in `names`."""
    for name, value in given_flags(options, names).items():
        if value is not False:
            raise ValueError(f"--{name.replace('_', '-')} {reason}")


def _by_agent(
    given: dict[str, Any], agents: dict[str, Any], known: Collection[str], example: str
) -> ByAgent:
    shared, own = dict(given), {name: dict[str, Any]() for name in agents}
    for name in agents:
        prefix = f"{name.replace('-', '_')}."
        for path in [path for path in shared if path.lower().startswith(prefix.lower())]:
            own[name][path[len(prefix) :]] = shared.pop(path)

    for path in shared:
        field = path.partition(".")[0]
        owners = [name for name, agent in agents.items() if field in settings_of(agent)]
        if not owners and "." in path and field.lower() in known:
            raise ValueError(f"{path} is for {field}, which --agent does not name")
        if 0 < len(owners) < len(agents):
            others = ", ".join(name for name in agents if name not in owners)
            raise ValueError(
                f"{field} is a hyperparameter of {owners[0]}, not of {others}; write "
                f"{owners[0]}.{path}={example}"
            )
    return {name: shared | own[name] for name in agents}


def _parse_value(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _KEYWORDS.get(text.lower(), text)
