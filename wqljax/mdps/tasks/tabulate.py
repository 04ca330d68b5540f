"""Build a task from a function that lists each pair's outcomes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from wqljax.mdps.model import FiniteMDP, Outcomes, build_mdp

# Next state, probability, reward.
Outcome = tuple[int, float, float]

# Building a task takes some seconds at this size.
LARGEST_TASK = 250_000


def tabulate(
    origin: str,
    outcomes: Callable[[int, int], Iterable[Outcome]],
    num_states: int,
    num_actions: int,
    discount: float,
    horizon: int | None,
    initial: Any = 0,
    terminal: np.ndarray | None = None,
    *,
    state_names: list[str] | None = None,
    action_names: list[str] | None = None,
) -> FiniteMDP:
    """The task is named after `origin`, the call that builds it. Equal outcomes are merged."""
    terminal = np.zeros(num_states, bool) if terminal is None else terminal
    chances: dict[tuple[int, int, int, float], float] = defaultdict(float)
    for state, action in np.ndindex(num_states, num_actions):
        for target, probability, reward in outcomes(state, action):
            chances[state, action, target, reward] += probability
    columns = np.array(list(chances), dtype=np.float64).T
    states, actions, targets = columns[:3].astype(np.int64)
    probabilities = np.array(list(chances.values()))
    return build_mdp(
        Outcomes(states, actions, targets, probabilities, columns[3], terminal[targets]),
        num_actions=num_actions,
        initial=initial,
        terminal=terminal,
        discount=discount,
        horizon=horizon,
        name=origin.partition("(")[0],
        origin=origin,
        state_names=state_names,
        action_names=action_names,
    )


# MERGED: Text maps, and moves on them.

# Row and column.
Place = tuple[int, int]

WALL = "#"
DIRECTIONS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_STEPS = tuple(DIRECTIONS.values())


def map_lines(rows: Any) -> list[str]:
    """The map's rows in upper case, without indentation and blank lines."""
    lines = rows.splitlines() if isinstance(rows, str) else rows
    lines = list(lines) if isinstance(lines, Iterable) else [lines]
    if not all(isinstance(line, str) for line in lines):
        raise ValueError(f"a map must be a string or a list of strings, got {rows!r}")
    return [line.strip().upper() for line in lines if line.strip()]


def free_cells(lines: list[str], marks: Iterable[str], advice: str = "") -> dict[Place, str]:
    """The mark on each cell that is not a wall, in reading order."""
    count = sum(len(line) - line.count(WALL) for line in lines)
    if count > LARGEST_TASK:
        raise ValueError(f"this map has {count:,} free cells; the limit is {LARGEST_TASK:,}")
    cells, known = {}, dict.fromkeys(marks)
    for row, line in enumerate(lines):
        if len(line) != len(lines[0]):
            raise ValueError(f"map row {row + 1} has {len(line)} cells, but row 1 {len(lines[0])}")
        for column, mark in enumerate(line):
            if mark in known:
                cells[row, column] = mark
            elif mark != WALL:
                listed = f"{', '.join(known)} and {WALL}"
                raise ValueError(f"map row {row + 1} has {mark!r}; use only {listed}{advice}")
    return cells


def moves(place: Place, action: int, slip: float) -> list[tuple[Place, float]]:
    """Where an action aims and where it may slip to, with their chances. Walls are not seen."""
    (row, column), (down, right) = place, _STEPS[action]
    return [
        ((row + down, column + right), 1 - slip),
        ((row + right, column + down), slip / 2),
        ((row - right, column - down), slip / 2),
    ]
