"""What is measured of each run: a curve over its epochs, or one number."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

from wqljax.analysis.labels import (
    as_dim,
    check_results,
    is_average,
    is_run,
    is_training,
    lacks_model,
    performance,
    recorded_option,
    task_constant,
)
from wqljax.checks import check_choice, check_count, check_flag, check_number

# Which end of a measure is the better one. It is unknown for the others, such as a user's metric.
BETTER = {
    **dict.fromkeys(("score", "mean_return", "final_return", "peak_return"), "highest"),
    **dict.fromkeys(("online_return", "greedy_return", "mean_reward", "coverage"), "highest"),
    **dict.fromkeys(("regret", "cumulative_regret", "average_loss", "steps_to_solve"), "lowest"),
}
_TITLES = {
    "mean_return": "return per episode",
    "regret": "total regret",
    "final_return": "last greedy return",
    "peak_return": "best greedy return",
}
_AVERAGE_TITLES = {
    "return per episode": "reward per step",
    "final online_return": "final reward per step",
    "final greedy_return": "final gain of the greedy policy",
}


def score(results: xr.Dataset) -> xr.DataArray:
    """Each run's mean `online_return`, scaled so that the uniform policy is 0 and the best is 1.

    The score is NaN if no episode ended in one of the run's epochs, or if the best return is
    unknown or no higher than the uniform policy's. Under the average criterion, `mean_reward` and
    gains take the place of returns. If each seed has a task of its own, it has its own scale too.
    With `reset_each_epoch=False`, the mean is over episodes and not over epochs.
    """
    return _as_score(results, _mean_return(results))


def steps_to_solve(
    results: xr.Dataset,
    threshold: float | xr.DataArray = 0.9,
    *,
    variable: str = "score",
    below: bool | None = None,
    min_epochs: int = 1,
) -> xr.DataArray:
    """For each run, the step that ends the first epoch from which every epoch meets `threshold`.

    An unsolved run has infinity, so no mean can hide it. The median is finite if more than half
    the runs are solved. An epoch with NaN does not meet the threshold. A run is NaN if `variable`
    was not measured for it.

    Args:
        results: a sweep's results.
        threshold: a number, or an array over the tasks such as `0.9 * results.best_return`.
        variable: "score" for each epoch's score, or any other variable that `plot_curves` draws.
        below: whether to be at most the threshold, in place of at least. By default that holds
            for regret and average loss.
        min_epochs: the fewest final epochs that must meet the threshold.
    """
    check_results(results)
    values = curves(results, variable)
    if not isinstance(threshold, xr.DataArray):
        check_number("threshold", threshold)
    elif extra := set(threshold.dims) - set(values.dims):
        raise ValueError(f"threshold has the dim {extra.pop()!r}, which {variable} lacks")
    below = BETTER.get(variable) == "lowest" if below is None else below
    check_flag("below", below)
    min_epochs = check_count("min_epochs", min_epochs, 1, values.sizes["epoch"])
    if variable == "score":
        check_has_scores(results)

    with xr.set_options(arithmetic_join="exact"):
        meets = values <= threshold if below else values >= threshold
    kept = meets.isel(epoch=slice(None, None, -1)).cumprod("epoch").sum("epoch")
    first = values["step"].values[-kept.values.clip(1)]
    steps = kept.copy(data=np.where(kept >= min_epochs, first, np.inf))
    if variable in ("score", "online_return"):
        # A run that never ends an episode has no return, and has not solved its task.
        measured = _as_score(results, xr.DataArray(0)).notnull() | (variable != "score")
    else:
        measured = values.notnull().any("epoch")
    steps = steps.where(measured & is_run(results) & np.isfinite(threshold))
    names = {"experiment": results.attrs.get("experiment", "{}")}
    return steps.rename("steps_to_solve").drop_attrs().assign_attrs(names)


def curves(results: xr.Dataset, variable: str) -> xr.DataArray:
    """A variable that has a value for each epoch, whether it is stored or derived."""
    if "epoch" not in results.dims:
        raise ValueError("a curve needs the epoch dim")
    derived = ["score"] + ["cumulative_regret"] * ("regret" in results)
    check_choice("variable", variable, [*_per_epoch(results), *derived])
    if variable == "online_return":
        return performance(results)
    if variable == "score":
        return _as_score(results, performance(results))
    if variable != "cumulative_regret":
        return results[variable]
    values = results["regret"]
    if not np.array_equal(values["epoch"], np.arange(values.sizes["epoch"])):
        raise ValueError(f"{variable} needs every epoch from the first, and some were left out")
    return values.copy(data=values.values.cumsum(values.get_axis_num("epoch"), dtype=float))


def run_totals(results: xr.Dataset) -> dict[str, xr.DataArray]:
    """The metrics that summarise each run, under the names that `summarize` gives them."""
    totals = {"score": score(results), "mean_return": _mean_return(results)}
    if "regret" in results:
        regret = as_dim(results["regret"], "epoch").astype(float)
        totals["regret"] = regret.sum("epoch", skipna=False)
    # A sweep that has regret on every task is summarised by that.
    lacks_regret = "regret" not in results or any(lacks_model(results))
    if "greedy_return" in results and (is_training(results) or lacks_regret):
        greedy = as_dim(results["greedy_return"], "epoch").astype(float)
        totals["final_return"] = greedy.isel(epoch=-1, drop=True)
        totals["peak_return"] = greedy.max("epoch", skipna=False)
    return totals


def measure(results: xr.Dataset | xr.DataArray, variable: str | None) -> xr.DataArray:
    """One number for each run: one of `run_totals`, or else a curve's value in the last epoch.

    An array is such a measure already. The result is named after what it measures, and has the
    attribute `title`, for `measure_title`.
    """
    if isinstance(results, xr.DataArray):
        if variable not in (None, results.name):
            raise ValueError(f"variable={variable!r} needs a sweep's Dataset, not an array")
        if "epoch" in results.dims:
            raise ValueError("expected one number for each run, but the array has an epoch dim")
        # An array keeps the name "regret" whether it is the total, the largest or a difference.
        name = str(results.name or "value")
        title = "steps to solve" if name == "steps_to_solve" else name
        return as_dim(results, "seed").rename(name).assign_attrs(title=title)
    check_results(results)
    variable, totals = "score" if variable is None else variable, run_totals(results)
    check_choice("variable", variable, dict.fromkeys([*totals, *_per_epoch(results)]))
    if variable == "score":
        check_has_scores(results)
    if variable in totals:
        values, title = totals[variable], _TITLES.get(variable, variable)
    else:
        values = curves(results, variable).isel(epoch=-1, drop=True).astype(float)
        title = f"final {variable}"
    experiment = results.attrs.get("experiment", "{}")
    return as_dim(values, "seed").rename(variable).assign_attrs(title=title, experiment=experiment)


def measured_name(samples: Iterable[xr.DataArray]) -> str:
    """The name of what all of `samples` measure."""
    name, *others = dict.fromkeys(str(sample.name) for sample in samples)
    if others:
        raise ValueError(f"expected one measure, and got both {name} and {others[0]}")
    return name


def measure_title(samples: Iterable[xr.DataArray]) -> str:
    """What `samples` show, in a few words. They come from `measure`."""

    def title(sample: xr.DataArray) -> str:
        own = sample.attrs["title"]
        return _AVERAGE_TITLES.get(own, own) if is_average(sample).all() else own

    return " or ".join(dict.fromkeys(map(title, samples)))


def check_has_scores(results: xr.Dataset) -> None:
    for name in ("best_return", "uniform_return"):
        if results[name].isnull().all():
            raise ValueError(
                f"a score needs the {name.replace('_', ' ')}, which these results lack; choose "
                "another variable, such as mean_return, final_return or online_return"
            )


def _per_epoch(results: xr.Dataset) -> list[str]:
    """The stored curves. `xr.concat` gives the tasks' constants an epoch dim too."""
    names = [str(x) for x in results if "epoch" in results[x].dims]
    return [x for x in names if x not in ("best_return", "uniform_return")]


def _as_score(results: xr.Dataset, returns: xr.DataArray) -> xr.DataArray:
    uniform, best = task_constant(results, "uniform_return"), task_constant(results, "best_return")
    gap = best - uniform
    gap = gap.where(gap > 1e-9 * np.maximum(abs(best), abs(uniform)))
    return ((returns - uniform) / gap).rename("score")


def _mean_return(results: xr.Dataset) -> xr.DataArray:
    # Skipping the epochs in which no episode ended would flatter an agent that gets stuck.
    returns = as_dim(performance(results), "epoch").astype(float)
    if recorded_option(results, "reset_each_epoch") is not False:
        return returns.mean("epoch", skipna=False)
    # Long episodes are the likeliest to span two epochs, which biases each epoch's mean. Merged
    # curves from elsewhere have no count of episodes.
    weights = as_dim(results["episodes"], "epoch").where(~is_average(results)).fillna(1)
    return (returns * weights).sum("epoch", skipna=False) / weights.sum("epoch")
