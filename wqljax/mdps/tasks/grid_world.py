"""A grid world from a text map, and the parsing of such maps, which Taxi shares."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wqljax.checks import check_number
from wqljax.mdps.dynamics import MAX_STATES, Outcome, tabulate
from wqljax.mdps.model import FiniteMDP, build_mdp
from wqljax.mdps.validation import LARGEST_REWARD

# Row and column.
Position = tuple[int, int]

_WALL = "#"
_DIRECTIONS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_STEPS = tuple(_DIRECTIONS.values())
_DEFAULT_REWARDS = {"S": 0.0, "G": 1.0, "H": 0.0, ".": 0.0}


def grid_world(
    rows: str | Sequence[str],
    *,
    slip: float = 0.0,
    step_reward: float = 0.0,
    rewards: Mapping[str, float] | None = None,
    terminal: str = "GH",
    discount: float = 0.99,
    horizon: int | None = 100,
) -> FiniteMDP:
    """Walk from a start (S) to a goal (G), around the walls (#) and past the holes (H).

    Each character of the map is a cell's mark. The states are the cells that are not walls, in
    reading order. The state in row 1, column 2 is named r1c2. The actions are up, down, left and
    right. A move into a wall or off the map leaves the agent where it is.

    Args:
        rows: a list of strings, or one string with a line for each row. A dot is a plain cell.
            Several starts are equally likely.
        slip: the probability of moving at a right angle instead, half of it to each side.
        step_reward: the reward of every step, including the last.
        rewards: the extra reward of a step that ends on each mark. By default G pays 1 and the
            others 0. Any other character that is named here becomes a mark.
        terminal: the marks that end an episode.

    >>> import wqljax as wq
    >>> cliff = grid_world(["....", "SHHG"], step_reward=-1, rewards={"G": 0, "H": -100})
    >>> wq.solve(cliff).episode_return
    -5.0
    """
    check_number("slip", slip, 0, 1)
    check_number("step_reward", step_reward, -LARGEST_REWARD, LARGEST_REWARD)
    reward_of = _DEFAULT_REWARDS | _rewards_by_mark({} if rewards is None else rewards)
    if not isinstance(terminal, str):
        raise ValueError(f"terminal must be a string of marks, such as 'GH', got {terminal!r}")
    terminal_marks = terminal.upper()
    for mark in terminal_marks:
        if mark not in reward_of:
            raise ValueError(f"terminal has {mark!r}, which is not a mark: name it in rewards")

    lines = map_lines(rows)
    cells = free_cells(lines, reward_of, ", or give another mark its reward")
    positions = list(cells)
    number = {position: index for index, position in enumerate(positions)}
    starts = np.array([mark == "S" for mark in cells.values()])
    if not starts.any():
        raise ValueError("a map needs at least one start, S")

    def outcomes(state: int, action: int) -> Iterator[Outcome]:
        for target, probability in moves(positions[state], action, slip):
            if probability:
                position = target if target in cells else positions[state]
                yield number[position], probability, step_reward + reward_of[cells[position]]

    origin = (
        f"grid_world({lines}, slip={float(slip)}, step_reward={float(step_reward)}, "
        f"rewards={dict(sorted(reward_of.items()))}, "
        f"terminal={''.join(sorted(set(terminal_marks)))!r})"
    )
    dynamics = tabulate(
        outcomes,
        len(cells),
        len(_DIRECTIONS),
        initial=starts / starts.sum(),
        terminal=np.array([mark in terminal_marks for mark in cells.values()]),
        state_names=[f"r{row + 1}c{column + 1}" for row, column in positions],
        action_names=list(_DIRECTIONS),
    )
    return build_mdp(dynamics, origin, discount, horizon)


def map_lines(rows: Any) -> list[str]:
    """The map's rows in upper case, without indentation and blank lines."""
    lines = rows.splitlines() if isinstance(rows, str) else rows
    lines = list(lines) if isinstance(lines, Iterable) else [lines]
    if not all(isinstance(line, str) for line in lines):
        raise ValueError(f"a map must be a string or a list of strings, got {rows!r}")
    return [line.strip().upper() for line in lines if line.strip()]


def free_cells(lines: list[str], marks: Iterable[str], advice: str = "") -> dict[Position, str]:
    """The mark on each cell that is not a wall, in reading order."""
    count = sum(len(line) - line.count(_WALL) for line in lines)
    if count > MAX_STATES:
        raise ValueError(f"this map has {count:,} free cells; the limit is {MAX_STATES:,}")
    cells, known = {}, dict.fromkeys(marks)
    for row, line in enumerate(lines):
        if len(line) != len(lines[0]):
            raise ValueError(f"map row {row + 1} has {len(line)} cells, but row 1 {len(lines[0])}")
        for column, mark in enumerate(line):
            if mark in known:
                cells[row, column] = mark
            elif mark != _WALL:
                listed = f"{', '.join(known)} and {_WALL}"
                raise ValueError(f"map row {row + 1} has {mark!r}; use only {listed}{advice}")
    return cells


def moves(position: Position, action: int, slip: float) -> list[tuple[Position, float]]:
    """An action's target and its two slips, with their probabilities. Walls are ignored."""
    (row, column), (down, right) = position, _STEPS[action]
    return [
        ((row + down, column + right), 1 - slip),
        ((row + right, column + down), slip / 2),
        ((row - right, column - down), slip / 2),
    ]


def _rewards_by_mark(rewards: Any) -> dict[str, float]:
    if not isinstance(rewards, Mapping):
        raise ValueError(f"rewards must map marks to numbers, like {{'G': 10}}, got {rewards!r}")
    reward_of = {}
    for key, reward in rewards.items():
        mark = key.upper() if isinstance(key, str) else ""
        if len(mark) != 1 or mark == _WALL or mark.isspace():
            raise ValueError(f"a mark is one character, and not a space or {_WALL}; got {key!r}")
        if mark in reward_of:
            raise ValueError(f"rewards names {mark!r} twice: letter case does not tell marks apart")
        check_number(f"the reward of {mark}", reward, -LARGEST_REWARD, LARGEST_REWARD)
        reward_of[mark] = float(reward)
    return reward_of
