"""Scores and confidence intervals, derived from stored results."""

import numpy as np
import pandas as pd
import scipy.special
import xarray as xr

from wqljax.checks import check_number
from wqljax.experiments.labels import task_constant


def score(results: xr.Dataset) -> xr.DataArray:
    """Each run's mean `online_return`, scaled so that the uniform policy is 0 and the best is 1.

    NaN if any of the run's epochs ended no episode, or if the best return is no higher than the
    uniform policy's.
    """
    uniform, best = task_constant(results, "uniform_return"), task_constant(results, "best_return")
    gap = best - uniform
    gap = gap.where(gap > 1e-9 * np.maximum(abs(best), abs(uniform)))
    return ((_mean_return(results) - uniform) / gap).rename("score")


def summarize(results: xr.Dataset, confidence: float = 0.95) -> pd.DataFrame:
    """A row per agent, task and setting, with means over seeds and their Student's t intervals.

    Columns: `seeds`, `best_return`, and `score`, `mean_return` and `regret` (the run's total),
    each of the three followed by its `_low` and `_high`.
    """
    columns: dict[str, object] = {"seeds": results.sizes.get("seed", 1)}
    for name, values in run_totals(results).items():
        mean, low, high = mean_and_interval(values, confidence)
        columns |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    table = xr.Dataset(columns | {"best_return": task_constant(results, "best_return")})
    table = table.drop_vars([name for name, coord in table.coords.items() if not coord.dims])
    dims = [dim for dim in results["regret"].dims if dim in table.dims]
    if not dims:
        return pd.DataFrame({name: [column.item()] for name, column in table.items()})
    return table.to_dataframe(dim_order=dims)


def run_totals(results: xr.Dataset) -> dict[str, xr.DataArray]:
    """The numbers that sum up each run: its `score`, `mean_return` and total `regret`."""
    return {
        "score": score(results),
        "mean_return": _mean_return(results),
        "regret": _as_dim(results["regret"], "epoch").astype(float).sum("epoch", skipna=False),
    }


def mean_and_interval(
    values: xr.DataArray, confidence: float
) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray]:
    """The mean over seeds, and its interval's ends, which are NaN for a single seed."""
    check_number("confidence", confidence, 0, 1, "()")
    values = _as_dim(values, "seed").astype(float)
    seeds = values.sizes["seed"]
    mean = values.mean("seed", skipna=False)
    if seeds == 1:
        return mean, mean * np.nan, mean * np.nan
    error = values.std("seed", ddof=1, skipna=False) / np.sqrt(seeds)
    margin = scipy.special.stdtrit(seeds - 1, (1 + confidence) / 2) * error
    return mean, mean - margin, mean + margin


def _mean_return(results: xr.Dataset) -> xr.DataArray:
    # Skipping the epochs in which no episode ended would flatter an agent that gets stuck.
    return _as_dim(results["online_return"], "epoch").astype(float).mean("epoch", skipna=False)


def _as_dim(values: xr.DataArray, dim: str) -> xr.DataArray:
    """Restore a dim that `.sel` reduced to one value."""
    if dim in values.dims:
        return values
    return values.drop_vars([dim, "step"], errors="ignore").expand_dims(dim)
