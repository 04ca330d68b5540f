"""Means with confidence intervals, and hyperparameter selection, computed from results."""

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import scipy.special
import xarray as xr

from wqljax.analysis.bootstrap import STATISTICS, bootstrap
from wqljax.analysis.comparison import by_task
from wqljax.analysis.labels import (
    as_dim,
    check_distinct_seeds,
    check_results,
    each_point,
    grid_dims,
    is_run,
    is_set,
    own_grid,
    run_dims,
    swept_names,
    task_constant,
    with_task_dim,
)
from wqljax.analysis.measures import BETTER, run_totals
from wqljax.checks import check_choice, check_flag, check_number

# A warning about diverged runs lists this many of them.
_MOST_NAMED = 5


def summarize(
    results: xr.Dataset | Mapping[str, xr.Dataset | Sequence[xr.Dataset]], confidence: float = 0.95
) -> pd.DataFrame:
    """Means over seeds with Student's t intervals: a row per agent, task and configuration.

    The columns are `seeds`, `best_return`, and the metrics `score`, `mean_return` and `regret` (a
    run's total). Each metric has a `_low` and a `_high` column too. Regret needs a `FiniteMDP`.
    Deep trainings, and sweeps without regret, have `final_return` and `peak_return` if they were
    evaluated: a run's last and best greedy return. Under the average criterion, a return is a
    reward per step.

    Given {label: results} or {label: [results of each task]}, the rows are indexed by `agent` and
    `task`, which are the legend's labels and the panels' titles in `plot_curves`.
    """
    if not isinstance(results, xr.Dataset):
        return _summarize_several(results, confidence)
    table = _summary(results, confidence)
    if dims := [dim for dim in run_dims(results) if dim in table.dims]:
        rows = table.to_dataframe(dim_order=dims)
    else:
        rows = pd.DataFrame({name: [column.item()] for name, column in table.items()})
    if "selection" in results.attrs:
        # A choice that holds for every row is a coordinate without dims.
        swept = swept_names(results)
        chosen = {str(k): x.item() for k, x in results.coords.items() if k in swept and not x.dims}
        rows = rows.assign(**{name: x for name, x in chosen.items() if is_set(x)})
    return rows[rows.pop("is_run")] if "is_run" in rows else rows


def select_best(
    results: xr.Dataset,
    *,
    over: str | Iterable[str] | None = None,
    by: str = "score",
    across_tasks: bool = False,
) -> xr.Dataset:
    """Select hyperparameters on the first half of the seeds, and return the other half's results.

    The selection is made for each agent and task. The returned seeds took no part in it, so they
    measure the winner without bias. The selected values become coordinates. If the number of seeds
    is odd, the second half is the larger. Of configurations that tie, the first wins.

    Args:
        results: a sweep's results, with at least 2 seeds.
        over: the dims to select along; by default every grid dim, or `setting`. One agent's
            results from a grid for each agent take the names of its hyperparameters too.
        by: "score" or "mean_return" for the highest mean, or "regret" for the lowest mean total
            regret; or "final_return" or "peak_return", where `summarize` has them.
            A configuration with NaN in the first half never wins.
        across_tasks: select one configuration for each agent, by the mean of `by` over all tasks.
    """
    check_results(results)
    check_choice("metric", by, run_totals(results))
    check_flag("across_tasks", across_tasks)
    results, dims = _dims_to_select(with_task_dim(results), over)
    seeds = results.sizes.get("seed", 1)
    if seeds < 2:
        raise ValueError(
            f"select_best needs at least 2 seeds, to select on some and report on others; "
            f"got {seeds}"
        )
    check_distinct_seeds("results", results)
    first, second = np.split(np.arange(seeds), [seeds // 2])
    tuning = results.isel(seed=first)
    positions = _best_positions(tuning, dims, by, across_tasks) if dims else {}
    chosen = results.isel(positions).isel(seed=second)
    if is_run(chosen).all():
        chosen = chosen.drop_vars("is_run", errors="ignore")
    record = {"over": dims, "by": by, "seeds": tuning["seed"].values.tolist()}
    if across_tasks:
        record["across_tasks"] = True
    kept = [dim for dim in run_dims(results) if dim in chosen.dims]
    return chosen.transpose(*kept, ...).assign_attrs(selection=json.dumps(record))


def nan_notice(results: xr.Dataset) -> str:
    """A message that lists the deep runs whose loss became NaN. It is empty if there are none."""
    steps = results["nan_step"]
    failed = [
        f"{label} at step {int(step):,}"
        for label, step in each_point(steps, list(steps.dims))
        if step > 0
    ]
    if not failed:
        return ""
    more = f"; and {len(failed) - _MOST_NAMED} more" if len(failed) > _MOST_NAMED else ""
    return (
        f"the loss turned NaN or infinite in {len(failed):,} of {int(steps.count()):,} runs, "
        f"whose curves are NaN from then on: {'; '.join(failed[:_MOST_NAMED])}{more}. "
        "See results.nan_step"
    )


def mean_and_interval(
    values: xr.DataArray, confidence: float
) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray]:
    """The mean over seeds, and the ends of its t interval. With one seed, the ends are NaN."""
    check_number("confidence", confidence, 0, 1, "()")
    values = as_dim(values, "seed").astype(float)
    seeds = values.sizes["seed"]
    mean = values.mean("seed", skipna=False)
    if seeds == 1:
        return mean, mean * np.nan, mean * np.nan
    error = values.std("seed", ddof=1, skipna=False) / np.sqrt(seeds)
    margin = scipy.special.stdtrit(seeds - 1, (1 + confidence) / 2) * error
    return mean, mean - margin, mean + margin


def estimates(values: xr.DataArray, statistic: str, confidence: float) -> np.ndarray:
    """[estimate, low, high] over seeds: a t interval for the mean, or else a bootstrap interval."""
    check_choice("statistic", statistic, STATISTICS)
    if statistic == "mean":
        with np.errstate(invalid="ignore"):
            return np.array(mean_and_interval(values, confidence))
    return bootstrap(as_dim(values, "seed"), statistic, confidence=confidence).to_dataarray().values


def describe_estimates(samples: Iterable[xr.DataArray], statistic: str, confidence: float) -> str:
    """What `estimates` gives for these samples, in a few words."""
    seeds = sorted({sample.sizes.get("seed", 1) for sample in samples})
    if seeds == [1]:
        return "one seed"
    interval = (
        f"{100 * confidence:g}% {'interval' if statistic == 'mean' else 'bootstrap interval'}"
    )
    return f"{STATISTICS[statistic]} of {' or '.join(map(str, seeds))} seeds, {interval}"


def _summary(results: xr.Dataset, confidence: float) -> xr.Dataset:
    columns: dict[str, object] = {"seeds": results.sizes.get("seed", 1)}
    for name, values in run_totals(results).items():
        mean, low, high = mean_and_interval(values, confidence)
        columns |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    best = as_dim(task_constant(results, "best_return"), "seed").mean("seed", skipna=False)
    table = xr.Dataset(columns | {"best_return": best})
    return table.drop_vars([name for name, coord in table.coords.items() if not coord.dims])


def _summarize_several(
    compared: Mapping[str, xr.Dataset | Sequence[xr.Dataset]], confidence: float
) -> pd.DataFrame:
    def extract(results: xr.Dataset) -> xr.DataArray:
        columns = _summary(results, confidence).to_dataarray("_column")
        return columns.transpose(*run_dims(results), ..., missing_dims="ignore")

    rows: dict[str, list[dict[Hashable, object]]] = {}
    for task, entries in by_task(compared, extract).items():
        for entry in entries:
            row = {name: x.item() for name, x in entry.results.coords.items() if not x.dims}
            row |= {name: x.item() for name, x in entry.values.coords.items() if not x.dims}
            row |= entry.values.to_series().to_dict() | {"agent": entry.label, "task": task}
            rows.setdefault(entry.label, []).append(row)
    table = pd.DataFrame([row for own in rows.values() for row in own]).astype({"seeds": int})
    return table.drop(columns="is_run", errors="ignore").set_index(["agent", "task"])


def _dims_to_select(
    results: xr.Dataset, over: str | Iterable[str] | None
) -> tuple[xr.Dataset, list[str]]:
    """The results, laid out so that they have the dims `over`, and those dims."""
    if over is None:
        return results, grid_dims(results)
    named = list(over) if isinstance(over, Iterable) and not isinstance(over, str) else [over]
    if named and "setting" not in named:
        results = own_grid(results)
    available = grid_dims(results)
    for dim in named:
        check_choice("grid dim", dim, available)
    return results, [dim for dim in available if dim in named]


def _best_positions(
    tuning: xr.Dataset, dims: list[str], by: str, across_tasks: bool
) -> dict[Hashable, xr.Variable]:
    """The best position along each of `dims`, for every point of the other dims."""
    mean = run_totals(tuning)[by].mean("seed", skipna=False)
    if across_tasks and "task" in mean.dims:
        mean = mean.mean("task", skipna=False)
    all_nan = mean.isnull().all(dims)
    for label, is_all_nan in each_point(all_nan, list(all_nan.dims)):
        if is_all_nan:
            where = f" for {label}" if label else ""
            where += " on some task" * across_tasks
            cause = _cause_of_nan(tuning, by)
            raise ValueError(f"every configuration's {by} is NaN{where}: {cause}")
    positions = (-mean if BETTER[by] == "lowest" else mean).argmax(dims)
    assert isinstance(positions, dict)
    return {dim: position.variable for dim, position in positions.items()}


def _cause_of_nan(tuning: xr.Dataset, by: str) -> str:
    others = [x for x in ("regret", "final_return", "mean_return") if x in run_totals(tuning)]
    advice = f'Try by="{others[0]}"'
    causes = {
        "score": "no episode ended in some epoch, or the best return is not above the uniform "
        f"policy's. {advice}",
        "mean_return": f"no episode ended in some epoch. {advice}",
    }
    if by == "score" and tuning["best_return"].isnull().any():
        return f"the best return is unknown. {advice}"
    return causes.get(by, "each has a run whose values became NaN")
