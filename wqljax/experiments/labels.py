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
        yield ", ".join(_label(dim, point[dim].item()) for dim in dims), point


def recorded_name(results: xr.Dataset, kind: str) -> str:
    """The label of the one "agent" or "task" of results that have no such dim."""
    if kind in results.coords:
        return str(results[kind].item())
    recorded = json.loads(results.attrs.get("experiment", "{}")).get(f"{kind}s", [])
    return next(iter(recorded), kind)


def _label(dim: Hashable, value: Any) -> str:
    if dim in ("agent", "task"):
        return str(value)
    return f"{dim}={value:.6g}" if isinstance(value, float) else f"{dim}={value}"
