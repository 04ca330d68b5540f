"""Read the structure of a results Dataset, and label the rows of tables and the lines of plots.

A "configuration" is one combination of hyperparameter values. Results hold their configurations
along one dim for each axis of a grid, or along the single dim `setting` for a list. With a grid for
each agent, shorter grids are padded along `setting`, and the coordinate `is_run` is False there.
"""

import json
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np
import xarray as xr

# Results store this in a text coordinate along `setting`, for a configuration that does not give
# that hyperparameter. A numeric coordinate has NaN there.
UNCHANGED = "unchanged"

_Results = TypeVar("_Results", bound=xr.Dataset | xr.DataArray)


def check_results(results: Any) -> None:
    """Refuse anything but the results of a sweep, of a deep training or of `make_results`."""
    if not isinstance(results, xr.Dataset):
        raise TypeError(f"expected a sweep's Dataset, got a {type(results).__name__}")
    for name in ("online_return", "uniform_return", "best_return"):
        if name not in results:
            raise ValueError(f"expected a sweep's Dataset, but this one has no {name!r}")


def is_training(results: xr.Dataset) -> bool:
    """Whether these are a deep training's results. Either kind may have regret, or lack it.

    Every release has stored `nan_step` for a training, and nothing else may take that name.
    """
    return "nan_step" in results


def lacks_model(results: xr.Dataset) -> list[bool]:
    """For each recorded task, whether it is one of `wq.mdps.simulated`."""
    return ["simulated" in task for task in recorded(results, "tasks").values()]


def is_average(results: xr.Dataset | xr.DataArray) -> xr.DataArray:
    """For each task, whether its criterion is the average reward."""
    if "criterion" not in results.coords:
        return xr.DataArray(False)
    return task_constant(results, "criterion").reset_coords(drop=True) == "average"


def performance(results: xr.Dataset) -> xr.DataArray:
    """What each epoch is scored by: `online_return`, or `mean_reward` on an average-reward task."""
    returns = results["online_return"]
    if not (average := is_average(results)).any():
        return returns
    return returns.where(~average, results["mean_reward"])


def run_dims(results: xr.Dataset) -> tuple[Hashable, ...]:
    """The dims of the learning curves, in their order."""
    return results["online_return"].dims


def check_distinct_seeds(name: str, runs: xr.Dataset | xr.DataArray) -> None:
    """Refuse a repeated seed, such as joining two sweeps can leave. It would count a run twice."""
    seeds, counts = np.unique(runs["seed"].values, return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"{name} has seed {seeds[counts.argmax()]} more than once")


def grid_dims(results: xr.Dataset) -> list[str]:
    """The dims along which hyperparameters vary: the grid's axes, or `setting`."""
    dims = map(str, run_dims(with_task_dim(results)))
    return [dim for dim in dims if dim not in ("agent", "task", "seed", "epoch")]


def with_task_dim(results: _Results) -> _Results:
    """Undo `swap_dims(task="size")`, so that the tasks do not pass for configurations."""
    if "task" in results.indexes or "task" not in results.coords or results["task"].ndim != 1:
        return results
    return cast(_Results, results.swap_dims({results["task"].dims[0]: "task"}))


def own_grid(results: xr.Dataset) -> xr.Dataset:
    """One agent's results from a grid for each agent, with a dim for each of its hyperparameters.

    Other results are returned as they are.
    """
    if "is_run" not in results.coords or "setting" not in results.dims:
        return results
    if results.sizes.get("agent", 1) > 1:
        raise ValueError("each agent has a grid of its own; choose one with results.sel(agent=...)")
    results = results.isel(agent=0, missing_dims="ignore")
    results = results.isel(setting=results["is_run"].values)
    every = hyperparameters(results)
    names = [name for name in every if any(map(is_set, results[name].values.tolist()))]
    results = results.drop_vars(["setting", "is_run", *set(every) - set(names)])
    if len(names) < 2:
        return results.swap_dims(setting=names[0]) if names else results
    order = {name: list(dict.fromkeys(results[name].values.tolist())) for name in names}
    unstacked = results.set_index(setting=names).unstack("setting").reindex(order)
    return unstacked.transpose("task", *names, ..., missing_dims="ignore")


def each_point(
    array: xr.DataArray, dims: list[Hashable], omit: str = ""
) -> Iterator[tuple[str, xr.DataArray]]:
    """The label and the slice of `array` at every combination of `dims`, but for the padding.

    The labels leave out the hyperparameter `omit`.
    """
    for index in np.ndindex(*(array.sizes[dim] for dim in dims)):
        point = array.isel(dict(zip(dims, index, strict=True)))
        if is_run(point).any():
            yield _point_label(array, point, dims, omit), point


def is_run(array: xr.Dataset | xr.DataArray) -> xr.Variable:
    """False where a grid for each agent is padded."""
    return array["is_run"].variable if "is_run" in array.coords else xr.Variable((), True)


def is_set(value: Any) -> bool:
    """Whether a coordinate's value was given, and does not stand for a missing one."""
    return bool(value == value and value != UNCHANGED)


def hyperparameters(array: xr.Dataset | xr.DataArray, dim: Hashable = "setting") -> list[Hashable]:
    """The coordinates that hold the values of the configurations along `dim`."""
    along = [name for name, coord in array.coords.items() if dim in coord.dims]
    return [name for name in along if name not in array.indexes and name != "is_run"]


def recorded_name(results: xr.Dataset | xr.DataArray, kind: str) -> str:
    """The name of the only agent or task. `kind` is "agent" or "task", and is not a dim here."""
    if kind in results.coords:
        return "" if results[kind].ndim else str(results[kind].item())
    return next(iter(recorded(results, f"{kind}s")), kind)


def recorded(results: xr.Dataset | xr.DataArray, part: str) -> Any:
    """A part of the stored experiment description, such as "tasks", or {} if it has none."""
    return json.loads(results.attrs.get("experiment", "{}")).get(part, {})


def swept_names(results: xr.Dataset | xr.DataArray) -> set[str]:
    """The hyperparameters that the experiment varied, also if they have been selected since."""
    settings = recorded(results, "settings")
    lists = settings.values() if isinstance(settings, dict) else [settings]
    return {*recorded(results, "grid"), *(name for own in lists for x in own for name in x)}


def recorded_option(results: xr.Dataset, name: str) -> Any:
    """An option in the stored experiment description, or None."""
    return json.loads(results.attrs.get("experiment", "{}")).get(name)


def task_constant(results: xr.Dataset | xr.DataArray, name: str) -> xr.DataArray:
    """A variable such as `best_return`, without the epoch dim that `xr.concat` adds.

    It has a seed dim if each seed has a task of its own.
    """
    return results[name].isel(epoch=0, missing_dims="ignore", drop=True)


def as_dim(values: xr.DataArray, dim: str) -> xr.DataArray:
    """Restore a dim that `.sel` reduced to one value."""
    if dim in values.dims:
        return values
    return values.drop_vars([dim, "step"], errors="ignore").expand_dims(dim)


def value_label(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def run_label(coordinates: Mapping[str, Any]) -> str:
    """A label such as "pdqn, delta=0.1, seed=3"."""
    return ", ".join(_label(dim, value) for dim, value in coordinates.items())


def _point_label(array: xr.DataArray, point: xr.DataArray, dims: list[Hashable], omit: str) -> str:
    names: list[Hashable] = []
    for dim in dims:
        # A stacked dim has a level for each of the dims that it was made from.
        for level in array.indexes[dim].names if dim in array.indexes else [dim]:
            if level != "setting":
                names.append(level)
                continue
            # The index alone tells a reader nothing, so add the hyperparameters that it sets.
            names += [level] * ("is_run" not in array.coords and not omit)
            names += [x for x in hyperparameters(array, dim) if _is_one_value(point[x])]
    return run_label({str(name): point[name].item() for name in names if name != omit})


def _is_one_value(coord: xr.DataArray) -> bool:
    return coord.size == 1 and is_set(coord.item())


def _label(dim: Hashable, value: Any) -> str:
    if dim in ("agent", "task"):
        return str(value)
    return f"{dim}={value_label(value)}"
