"""The names and numbers of tasks' states and actions, as the coordinates of results."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def common_names(names: set[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    return names.pop() if len(names) == 1 else None


def coordinates(
    dim: str,
    names: Sequence[tuple[str, ...] | None],
    numbers: Sequence[Sequence[int]],
    asked_for: Sequence[int | str],
) -> dict[str, Any]:
    """`names` and `numbers` have a row for each task."""
    places = np.array(numbers)
    if not any(names):
        return {dim: places[0]}
    words = np.array([[_word(x, at) for at in row] for x, row in zip(names, numbers, strict=True)])
    same_places = (places == places[0]).all()
    by_number = (dim, places[0]) if same_places else (("task", dim), places)
    by_name = (("task", dim), words)
    if all(names) and (words == words[0]).all():
        return {dim: words[0], f"{dim}_number": by_number}
    if same_places:
        return {dim: places[0], f"{dim}_name": by_name}
    return {dim: list(map(str, asked_for)), f"{dim}_number": by_number, f"{dim}_name": by_name}


def _word(names: tuple[str, ...] | None, number: int) -> str:
    """Empty if the task has no names, or is padded to the size of a larger one."""
    return names[number] if names and number < len(names) else ""
