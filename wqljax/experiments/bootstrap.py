"""Bootstrap intervals for one task, for many together, and for the comparison of two agents."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from wqljax.checks import check_choice
from wqljax.experiments.labels import check_distinct_seeds
from wqljax.experiments.resampling import Statistic, estimate_with_interval, weighted_means

STATISTICS = ("mean", "iqm")
_RESAMPLES = 10_000


def bootstrap(
    values: xr.DataArray,
    statistic: str = "mean",
    *,
    confidence: float = 0.95,
    resamples: int = _RESAMPLES,
    rng: int | np.random.Generator = 0,
) -> xr.Dataset:
    """A statistic over seeds and its percentile bootstrap interval: `estimate`, `low` and `high`.

    All three are NaN where any seed's value is not finite. One seed gives no interval.

    Args:
        values: an array with a `seed` dim, such as `score(results)`. Its other dims are kept.
        statistic: "mean", or "iqm" for the mean of the middle half.
        confidence: the level of the interval.
        resamples: how many times the seeds are drawn again.
        rng: a seed for those draws, or a NumPy generator.

    >>> values = xr.DataArray([0.0, 2.0, 4.0, 90.0], dims="seed")
    >>> float(bootstrap(values, "iqm").estimate)
    3.0
    """
    samples = [_as_sample("values", values)]
    return estimate_with_interval(_named(statistic), samples, confidence, resamples, rng)


def aggregate(
    scores: xr.DataArray | Mapping[Any, xr.DataArray],
    statistic: str = "iqm",
    *,
    confidence: float = 0.95,
    resamples: int = _RESAMPLES,
    rng: int | np.random.Generator = 0,
) -> xr.Dataset:
    """As `bootstrap`, over the runs of all tasks together (Agarwal et al. 2021).

    `scores` has `task` and `seed` dims, or is {task: scores} if the tasks' seeds differ. Every task
    weighs the same. Tasks stay fixed, and a seed is resampled on all its tasks at once, because
    those runs share random numbers.
    """
    samples = list(_by_task("scores", scores).values())
    return estimate_with_interval(_named(statistic), samples, confidence, resamples, rng)


def probability_of_improvement(
    x: xr.DataArray | Mapping[Any, xr.DataArray],
    y: xr.DataArray | Mapping[Any, xr.DataArray],
    *,
    confidence: float = 0.95,
    resamples: int = _RESAMPLES,
    rng: int | np.random.Generator = 0,
) -> xr.Dataset:
    """The chance that a run of `x` scores above an independent run of `y`, a tie counting half.

    It is averaged over tasks. The arguments and the result are as in `aggregate`. Two runs with
    one seed are not independent, so they are never compared, and are resampled together.

    >>> x = xr.DataArray([1.0, 3.0], coords={"seed": [0, 1]})
    >>> y = xr.DataArray([1.0, 2.0], coords={"seed": [2, 3]})
    >>> float(probability_of_improvement(x, y).estimate)
    0.625
    """
    xs, ys = _by_task("x", x), _by_task("y", y)
    if xs.keys() != ys.keys():
        of_x, of_y = ("no task dim" if None in tasks else list(tasks) for tasks in (xs, ys))
        raise ValueError(f"x and y must cover the same tasks; x has {of_x}, and y has {of_y}")
    seeds = [(xs[task]["seed"].values, ys[task]["seed"].values) for task in xs]
    fewest = min(len(np.union1d(*pair)) for pair in seeds)
    if fewest == 1:
        raise ValueError("x and y have only the same one seed, so no two runs are independent")
    shared = [np.intersect1d(*pair, return_indices=True)[1:] for pair in seeds]
    samples = [side[task] for task in xs for side in (xs, ys)]
    statistic = functools.partial(_share_of_wins, shared)
    result = estimate_with_interval(statistic, samples, confidence, resamples, rng)
    if fewest == 2:
        # Every resample that can be compared is the sample itself.
        return result.assign(low=result["low"] * np.nan, high=result["high"] * np.nan)
    return result


def _as_sample(name: str, values: Any) -> xr.DataArray:
    if not isinstance(values, xr.DataArray):
        raise TypeError(
            f"{name} must be an xarray.DataArray such as wq.score(results), "
            f"got a {type(values).__name__}"
        )
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {values.dtype}")
    if "seed" not in values.dims:
        if "seed" not in values.coords or values["seed"].ndim:
            raise ValueError(f"{name} must have a seed dim; its dims are {values.dims}")
        values = values.expand_dims("seed")
    if not values.sizes["seed"]:
        raise ValueError(f"{name} has no seeds")
    check_distinct_seeds(name, values)
    return values


def _by_task(name: str, scores: Any) -> dict[Hashable, xr.DataArray]:
    """Each task's sample. An array with no `task` dim is one task, named None."""
    if isinstance(scores, xr.Dataset) or not isinstance(scores, Mapping):
        scores = _as_sample(name, scores)
        if "task" not in scores.dims:
            return {None: scores}
        labels = scores["task"].values.tolist()
        if len(set(labels)) < len(labels):
            raise ValueError(f"{name} has a task more than once: {labels}")
        scores = {task: scores.isel(task=index, drop=True) for index, task in enumerate(labels)}
    tasks = {task: _as_sample(f"{name}[{task!r}]", values) for task, values in scores.items()}
    if not tasks:
        raise ValueError(f"{name} has no tasks")
    dims = {task: sorted(map(str, values.dims)) for task, values in tasks.items()}
    if len(set(map(tuple, dims.values()))) > 1 or any("task" in own for own in dims.values()):
        raise ValueError(f"{name} must have the same dims on each task, and no task dim: {dims}")
    return tasks


def _named(statistic: str) -> Statistic:
    check_choice("statistic", statistic, STATISTICS)
    return _mean if statistic == "mean" else _interquartile_mean


def _mean(values: list[np.ndarray], counts: list[np.ndarray]) -> np.ndarray:
    return weighted_means(np.hstack(values), _pooled_weights(counts))


def _interquartile_mean(values: list[np.ndarray], counts: list[np.ndarray]) -> np.ndarray:
    pooled, weights = np.hstack(values), _pooled_weights(counts)
    total = len(values) * max(own.shape[1] for own in values)
    if len(values) == 1:
        # Drawing ranks is the same as drawing seeds, and one set of weights then serves all cells.
        return weighted_means(np.sort(pooled), _middle_half(weights, total))
    means = []
    for cell in pooled:
        order, centre = np.argsort(cell), np.median(cell)
        middle = _middle_half(weights[:, order], total)
        means.append(centre + middle @ (cell[order] - centre) / middle.sum(axis=1))
    return np.array(means)


def _pooled_weights(counts: list[np.ndarray]) -> np.ndarray:
    """[resample, run] weights, under which each task counts as many runs as the largest has."""
    most = max(own.shape[1] for own in counts)
    return np.hstack([own * (most / own.shape[1]) for own in counts])


def _middle_half(weights: np.ndarray, total: int) -> np.ndarray:
    """What is left of sorted runs' weights once a quarter, rounded down, is cut from each end."""
    cut = total // 4
    return np.diff(weights.cumsum(axis=1).clip(cut, total - cut), axis=1, prepend=cut)


def _share_of_wins(
    shared: list[Any], values: list[np.ndarray], counts: list[np.ndarray]
) -> np.ndarray:
    """Samples alternate between x and y. `shared` says where each task has seeds of both."""
    wins, pairs = [], []
    for task, (in_x, in_y) in enumerate(shared):
        (xs, ys), (x_counts, y_counts) = (part[2 * task :][:2] for part in (values, counts))
        same_seed = x_counts[:, in_x] * y_counts[:, in_y]
        pairs.append(xs.shape[1] * ys.shape[1] - same_seed.sum(axis=1))
        wins.append(
            [
                _wins(x, y, x_counts, y_counts) - same_seed @ np.heaviside(x[in_x] - y[in_y], 0.5)
                for x, y in zip(xs, ys, strict=True)
            ]
        )
    # A resample that repeats a single seed has no independent pair.
    usable = np.min(pairs, axis=0) > 0
    shares = np.array(wins)[:, :, usable] / np.array(pairs)[:, None, usable]
    return functools.reduce(np.add, shares) / len(shares)


def _wins(x: np.ndarray, y: np.ndarray, x_counts: np.ndarray, y_counts: np.ndarray) -> np.ndarray:
    """Each resample's Mann-Whitney U, without forming the pairs."""
    order = np.argsort(y)
    up_to = np.pad(y_counts[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    below, not_above = (up_to[:, y[order].searchsorted(x, side)] for side in ("left", "right"))
    return (x_counts * (below + not_above)).sum(axis=1) / 2
