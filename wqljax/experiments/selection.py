"""Tune on half of the seeds, and report on the other half."""

import json
from collections.abc import Hashable, Iterable

import numpy as np
import xarray as xr

from wqljax.checks import check_choice
from wqljax.experiments.labels import (
    check_distinct_seeds,
    check_results,
    each_point,
    grid_dims,
    run_dims,
)
from wqljax.experiments.statistics import run_totals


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
