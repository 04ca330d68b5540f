"""A grid world from a text map."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wqljax.checks import check_number
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.tasks.tabulate import (
    DIRECTIONS,
    WALL,
    Outcome,
    free_cells,
    map_lines,
    moves,
    tabulate,
)
from wqljax.mdps.validation import LARGEST_REWARD

_USUAL_REWARDS = {"S": 0.0, "G": 1.0, "H": 0.0, ".": 0.0}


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
    """Walk from a start (S) to a goal (G), round the walls (#) and past the holes (H).

    The states are the cells that are not walls, in reading order, and r1c2 is the name of the first
    row's second. The actions are up, down, left and right. A move into a wall or off the map stays
    where it is.

    Args:
        rows: a list of strings, or one string with a line for each row. A dot is a plain cell.
            Several starts are equally likely.
        slip: the chance of moving at a right angle instead, half of it to each side.
        step_reward: paid on every step, the last one too.
        rewards: what a step that ends on a mark pays besides. G pays 1 and the others 0 unless
            told. Any other character that is named here becomes a mark.
        terminal: the marks that end an episode.

    >>> import wqljax as wq
    >>> cliff = grid_world(["....", "SHHG"], step_reward=-1, rewards={"G": 0, "H": -100})
    >>> wq.solve(cliff).episode_return
    -5.0
    """
    check_number("slip", slip, 0, 1)
    check_number("step_reward", step_reward, -LARGEST_REWARD, LARGEST_REWARD)
    paid = _USUAL_REWARDS | _rewards_by_mark({} if rewards is None else rewards)
    if not isinstance(terminal, str):
        raise ValueError(f"terminal must be a string of marks, such as 'GH', got {terminal!r}")
    ending = terminal.upper()
    for mark in ending:
        if mark not in paid:
            raise ValueError(f"terminal has {mark!r}, which is not a mark: name it in rewards")

    lines = map_lines(rows)
    cells = free_cells(lines, paid, ", or give another mark its reward")
    places = list(cells)
    number = {place: index for index, place in enumerate(places)}
    starts = np.array([mark == "S" for mark in cells.values()])
    if not starts.any():
        raise ValueError("a map needs at least one start, S")

    def outcomes(state: int, action: int) -> Iterator[Outcome]:
        for aim, chance in moves(places[state], action, slip):
            if chance:
                place = aim if aim in cells else places[state]
                yield number[place], chance, step_reward + paid[cells[place]]

    origin = (
        f"grid_world({lines}, slip={float(slip)}, step_reward={float(step_reward)}, "
        f"rewards={dict(sorted(paid.items()))}, terminal={''.join(sorted(set(ending)))!r})"
    )
    return tabulate(
        origin,
        outcomes,
        len(cells),
        len(DIRECTIONS),
        discount,
        horizon,
        initial=starts / starts.sum(),
        terminal=np.array([mark in ending for mark in cells.values()]),
        state_names=[f"r{row + 1}c{column + 1}" for row, column in places],
        action_names=list(DIRECTIONS),
    )


def _rewards_by_mark(rewards: Any) -> dict[str, float]:
    if not isinstance(rewards, Mapping):
        raise ValueError(f"rewards must map marks to numbers, like {{'G': 10}}, got {rewards!r}")
    paid = {}
    for key, reward in rewards.items():
        mark = key.upper() if isinstance(key, str) else ""
        if len(mark) != 1 or mark == WALL or mark.isspace():
            raise ValueError(f"a mark is one character, and not a space or {WALL}; got {key!r}")
        if mark in paid:
            raise ValueError(f"rewards names {mark!r} twice: letter case does not tell marks apart")
        check_number(f"the reward of {mark}", reward, -LARGEST_REWARD, LARGEST_REWARD)
        paid[mark] = float(reward)
    return paid
