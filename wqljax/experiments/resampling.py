"""The percentile bootstrap over seeds, for any statistic of samples that may share some."""

from collections.abc import Callable, Hashable, Iterator

import numpy as np
import xarray as xr

from wqljax.checks import check_count, check_number

# Takes each sample's values [cell, seed] and counts [resample, seed]. Gives [cell, resample].
Statistic = Callable[[list[np.ndarray], list[np.ndarray]], np.ndarray]

# Cells and resamples are taken a few at a time, so that memory does not follow their product.
_NUMBERS_AT_ONCE = 2**20
_MOST_CELLS_AT_ONCE = 256


def estimate_with_interval(
    statistic: Statistic,
    samples: list[xr.DataArray],
    confidence: float,
    resamples: int,
    rng: int | np.random.Generator,
) -> xr.Dataset:
    """`estimate`, `low` and `high` for each cell: each point of the dims other than `seed`."""
    check_number("confidence", confidence, 0, 1, "()")
    resamples = check_count("resamples", resamples, 1, 1_000_000)
    if isinstance(rng, np.random.Generator):
        rng = int(rng.integers(2**63))
    rng = check_count("rng", rng, 0, 2**64 - 1)

    layout, tables = _tabulate(samples)
    seeds = [sample["seed"].values for sample in samples]
    finite = np.all([np.isfinite(table).all(axis=1) for table in tables], axis=0)
    cells, width = np.flatnonzero(finite), _cells_at_once(sum(map(len, seeds)))
    estimate, low, high = np.full((3, layout.size), np.nan)
    for start in range(0, len(cells), width):
        block = cells[start : start + width]
        values = [table[block].astype(float) for table in tables]
        estimate[block] = statistic(values, [np.ones((1, len(own))) for own in seeds])[:, 0]
        if min(map(len, seeds)) == 1:
            continue
        # Every block sees the same resamples, so a cell does not depend on its neighbours.
        batches = _resampled_counts(seeds, resamples, np.random.default_rng(rng))
        replicates = np.hstack([statistic(values, counts) for counts in batches])
        if replicates.size:
            tail = (1 - confidence) / 2
            low[block], high[block] = np.quantile(replicates, [tail, 1 - tail], axis=1)
    columns = {"estimate": estimate, "low": low, "high": high}
    return xr.Dataset(
        {name: (layout.dims, column.reshape(layout.shape)) for name, column in columns.items()},
        layout.coords,
    )


def weighted_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[cell, resample] means of a block of values [cell, run] under weights [resample, run]."""
    cells, runs = values.shape
    # About their median, equal values give an interval of no width at all.
    centre = np.median(values, axis=1, keepdims=True)
    # A matrix product's rounding follows its shape, so a short block is padded.
    padded = np.pad(values - centre, ((0, _cells_at_once(runs) - cells), (0, 0)))
    return centre + (padded @ weights.T)[:cells] / weights.sum(axis=1)


def _cells_at_once(runs: int) -> int:
    return min(_MOST_CELLS_AT_ONCE, max(1, _NUMBERS_AT_ONCE // runs))


def _resampled_counts(
    seeds: list[np.ndarray], resamples: int, random: np.random.Generator
) -> Iterator[list[np.ndarray]]:
    """Batches of how often each sample's seeds are drawn, [resample, seed].

    A resample is one stream of draws from all the seeds, and a sample of n seeds takes the first n
    draws that are its own. So each gets an ordinary bootstrap, and shared seeds move together.
    """
    pool = np.unique(np.concatenate(seeds))
    places = [np.searchsorted(pool, own) for own in seeds]
    members = [np.isin(pool, own) for own in seeds]
    batch = max(1, _NUMBERS_AT_ONCE // 4 // sum(map(len, seeds)))
    for start in range(0, resamples, batch):
        rows = min(batch, resamples - start)
        stream = random.integers(len(pool), size=(rows, len(pool)))
        while any(own[stream].sum(axis=1).min() < own.sum() for own in members):
            stream = np.hstack([stream, random.integers(len(pool), size=(rows, len(pool)))])
        yield [
            _count_first(stream, own)[:, place] for own, place in zip(members, places, strict=True)
        ]


def _count_first(stream: np.ndarray, is_own: np.ndarray) -> np.ndarray:
    """[resample, pool] counts of the first draws that are a sample's own, one for each seed."""
    rows, pool = len(stream), len(is_own)
    slots = stream + pool * np.arange(rows)[:, None]
    if is_own.all():
        slots = slots[:, :pool].ravel()
    else:
        taken = is_own[stream]
        slots = slots[taken & (taken.cumsum(axis=1) <= is_own.sum())]
    return np.bincount(slots, minlength=rows * pool).reshape(rows, pool).astype(float)


def _tabulate(samples: list[xr.DataArray]) -> tuple[xr.DataArray, list[np.ndarray]]:
    """An array with the cells' dims and labels, and each sample's values as [cell, seed]."""
    samples = [sample.drop_vars(_disputed_labels(sample, samples)) for sample in samples]
    aligned = xr.align(*samples, join="inner", exclude=["seed"], copy=False)
    for before, after in zip(samples, aligned, strict=True):
        for dim in before.dims:
            if before.sizes[dim] != after.sizes[dim]:
                raise ValueError(f"the arrays differ along {dim!r}; select the labels they share")
    first, *others = (xr.zeros_like(sample.isel(seed=0, drop=True), float) for sample in aligned)
    layout = sum(others, first)
    tables = []
    for sample in aligned:
        spread = sample.variable.set_dims({**layout.sizes, "seed": sample.sizes["seed"]})
        tables.append(spread.values.reshape(layout.size, sample.sizes["seed"]))
    return layout, tables


def _disputed_labels(sample: xr.DataArray, samples: list[xr.DataArray]) -> list[Hashable]:
    """Coordinates, such as a selected agent's name, that are not true of all the samples."""

    def holds_for(other: xr.DataArray, name: Hashable) -> bool:
        if name in other.coords:
            return other[name].variable.equals(sample[name].variable)
        # Labels along a dim still say which cell is which.
        return sample[name].ndim > 0

    unindexed = [name for name in sample.coords if name not in sample.indexes]
    return [name for name in unindexed if not all(holds_for(other, name) for other in samples)]
