"""Names for the rows of a table and the lines of a plot."""

import json
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import xarray as xr


def each_point(array: xr.DataArray, dims: list[Hashable]) -> Iterator[tuple[str, xr.DataArray]]:
    """The label and the slice of `array` at every combination of `dims`."""
    for index in np.ndindex(*(array.sizes[dim] for dim in dims)):
        point = array.isel(dict(zip(dims, index, strict=True)))
        names = [name for dim in dims for name in _levels(array, dim)]
        yield ", ".join(label_of(name, point[name].item()) for name in names), point


def recorded_name(results: xr.Dataset, kind: str) -> str:
    """The label of the one "agent" or "task" of results that have no such dim."""
    if kind in results.coords:
        return str(results[kind].item())
    recorded = json.loads(results.attrs.get("experiment", "{}")).get(f"{kind}s", [])
    return next(iter(recorded), kind)


def label_of(dim: Hashable, value: Any) -> str:
    if dim in ("agent", "task"):
        return str(value)
    return f"{dim}={value:.6g}" if isinstance(value, float) else f"{dim}={value}"


def _levels(array: xr.DataArray, dim: Hashable) -> list[Hashable]:
    """The dims that `stack` made this one from, or else itself."""
    return list(array.indexes[dim].names) if dim in array.indexes else [dim]
