"""Scores and confidence intervals, derived from stored results."""

import json
from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd
import scipy.special
import xarray as xr

from wqljax.analysis.labels import (
    check_distinct_seeds,
    check_results,
    each_point,
    grid_dims,
    is_training,
    run_dims,
    task_constant,
)
from wqljax.checks import check_choice, check_number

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


# MERGED: Tune on half of the seeds, and report on the other half.


def select_best(
    results: xr.Dataset, *, over: str | Iterable[str] | None = None, by: str = "score"
) -> xr.Dataset:
    """Each agent's and task's best setting on the first half of the seeds, run on the other half.

    The luck that made a setting win does not carry over to other seeds, so what is returned is an
    unbiased measure of it. The chosen values are coordinates. An odd seed goes to the second half,
    and a tie to the first setting.

    Args:
        results: a sweep's results, with at least 2 seeds.
        over: the dims to choose along; by default every grid dim, or `setting`.
        by: "score" or "mean_return" for the highest mean, or "regret" for the lowest mean total
            regret. Deep trainings have "final_return" and "peak_return" in place of regret.
            A setting with NaN in the first half never wins.
    """
    check_results(results)
    check_choice("criterion", by, run_totals(results))
    dims = _dims_to_choose(results, over)
    seeds = results.sizes.get("seed", 1)
    if seeds < 2:
        raise ValueError(
            f"select_best needs at least 2 seeds, to choose on some and report on others; "
            f"got {seeds}"
        )
    check_distinct_seeds("results", results)
    first, second = np.split(np.arange(seeds), [seeds // 2])
    tuning = results.isel(seed=first)
    chosen = results.isel(_winners(tuning, dims, by) if dims else {}).isel(seed=second)
    record = {"over": dims, "by": by, "seeds": tuning["seed"].values.tolist()}
    kept = [dim for dim in run_dims(results) if dim in chosen.dims]
    return chosen.transpose(*kept, ...).assign_attrs(selection=json.dumps(record))


def _dims_to_choose(results: xr.Dataset, over: str | Iterable[str] | None) -> list[str]:
    available = grid_dims(results)
    if over is None:
        return available
    named = list(over) if isinstance(over, Iterable) and not isinstance(over, str) else [over]
    for dim in named:
        check_choice("grid dim", dim, available)
    return [dim for dim in available if dim in named]


def _winners(tuning: xr.Dataset, dims: list[str], by: str) -> dict[Hashable, xr.Variable]:
    """The best position along each of `dims`, for every point of the other dims."""
    mean = run_totals(tuning)[by].mean("seed", skipna=False)
    hopeless = mean.isnull().all(dims)
    for label, is_hopeless in each_point(hopeless, list(hopeless.dims)):
        if is_hopeless:
            where = f" for {label}" if label else ""
            raise ValueError(f"every setting's {by} is NaN{where}: {_cause_of_nan(tuning, by)}")
    positions = (-mean if by == "regret" else mean).argmax(dims)
    assert isinstance(positions, dict)
    return {dim: position.variable for dim, position in positions.items()}


def _cause_of_nan(tuning: xr.Dataset, by: str) -> str:
    other = f'Try by="{"regret" if "regret" in tuning else "final_return"}"'
    causes = {
        "score": "an epoch ended no episode, or the best return is not above the uniform "
        f"policy's. {other}",
        "mean_return": f"an epoch ended no episode. {other}",
    }
    if by == "score" and tuning["best_return"].isnull().any():
        return f"the best return is unknown. {other}"
    return causes.get(by, "each has a run whose values became NaN")
