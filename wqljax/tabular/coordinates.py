"""The names of states and actions, as coordinates of a sweep's results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from wqljax.tabular.plan import Plan


def with_names(results: xr.Dataset, plan: Plan) -> xr.Dataset:
    """Label each dim by name if all tasks agree on its names, and otherwise by number.

    Whichever does not label it stands beside it, as `action_number` or `action_name`.
    """
    tasks = list(plan.tasks.values())
    states, actions = [x.state_names for x in tasks], [x.action_names for x in tasks]
    coords: dict[str, Any] = {}
    for dim, names in (("state", states), ("action", actions)):
        if dim in results.dims:
            numbers = range(results.sizes[dim])
            coords |= _coordinates(dim, names, [numbers] * len(tasks), numbers)
    if plan.track_states:
        tracked = [plan.tracked_in(mdp) for mdp in tasks]
        coords |= _coordinates("tracked_state", states, tracked, plan.track_states)
    return results.assign_coords(coords)


def _coordinates(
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
