"""Text maps, and moves on them."""

from collections.abc import Iterable
from typing import Any

from wqljax.mdps.tabulate import LARGEST_TASK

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
