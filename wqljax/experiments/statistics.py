"""Scores and confidence intervals, derived from stored results."""

import numpy as np
import pandas as pd
import scipy.special
import xarray as xr

from wqljax.checks import check_number
from wqljax.experiments.labels import each_point, is_training, run_dims, task_constant

_MOST_NAMED = 5


def score(results: xr.Dataset) -> xr.DataArray:
    """Each run's mean `online_return`, scaled so that the uniform policy is 0 and the best is 1.

    NaN if any of the run's epochs ended no episode, or if the best return is unknown or no higher
    than the uniform policy's.
    """
    uniform, best = task_constant(results, "uniform_return"), task_constant(results, "best_return")
    gap = best - uniform
    gap = gap.where(gap > 1e-9 * np.maximum(abs(best), abs(uniform)))
    return ((_mean_return(results) - uniform) / gap).rename("score")


def summarize(results: xr.Dataset, confidence: float = 0.95) -> pd.DataFrame:
    """A row per agent, task and setting, with means over seeds and their Student's t intervals.

    Columns: `seeds`, `best_return`, and `score`, `mean_return` and `regret` (the run's total),
    each of the three followed by its `_low` and `_high`. A deep training has no regret. It has
    `final_return` and `peak_return`: the run's last and best greedy evaluation.
    """
    columns: dict[str, object] = {"seeds": results.sizes.get("seed", 1)}
    for name, values in run_totals(results).items():
        mean, low, high = mean_and_interval(values, confidence)
        columns |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    table = xr.Dataset(columns | {"best_return": task_constant(results, "best_return")})
    table = table.drop_vars([name for name, coord in table.coords.items() if not coord.dims])
    dims = [dim for dim in run_dims(results) if dim in table.dims]
    if not dims:
        return pd.DataFrame({name: [column.item()] for name, column in table.items()})
    return table.to_dataframe(dim_order=dims)


def run_totals(results: xr.Dataset) -> dict[str, xr.DataArray]:
    """The numbers that sum up each run, as `summarize` names them."""
    totals = {"score": score(results), "mean_return": _mean_return(results)}
    if not is_training(results):
        regret = _as_dim(results["regret"], "epoch").astype(float)
        return totals | {"regret": regret.sum("epoch", skipna=False)}
    if "greedy_return" in results:
        greedy = _as_dim(results["greedy_return"], "epoch").astype(float)
        totals["final_return"] = greedy.isel(epoch=-1, drop=True)
        totals["peak_return"] = greedy.max("epoch", skipna=False)
    return totals


def nan_notice(results: xr.Dataset) -> str:
    """Which deep runs' losses turned NaN, and when. Empty if none did."""
    steps = results["nan_step"]
    failed = [
        f"{label} at step {int(step):,}"
        for label, step in each_point(steps, list(steps.dims))
        if step
    ]
    if not failed:
        return ""
    more = f"; and {len(failed) - _MOST_NAMED} more" if len(failed) > _MOST_NAMED else ""
    return (
        f"the loss turned NaN or infinite in {len(failed):,} of {steps.size:,} runs, whose curves "
        f"are NaN from then on: {'; '.join(failed[:_MOST_NAMED])}{more}. See results.nan_step"
    )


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
