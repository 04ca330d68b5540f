"""A plot of how one run's Q-posteriors narrow over DeepSea's grid."""

import math
import os

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wqljax.analysis.labels import check_results, recorded_name, recorded_option
from wqljax.analysis.plots import figures
from wqljax.analysis.plots.posteriors import select_label
from wqljax.checks import check_count

_MOST_EPOCHS = 8
_BEST, _OTHER = "#0072B2", "#E69F00"


def deep_sea_cells(size: int) -> np.ndarray:
    """The observation of each cell that can be reached, row by row, for `track_observations`.

    >>> deep_sea_cells(2).reshape(3, 4).tolist()
    [[1.0, 0.0, 0.0, 0.0], [0.0, 0.0, 1.0, 0.0], [0.0, 0.0, 0.0, 1.0]]
    """
    rows, columns = np.tril_indices(check_count("size", size, 1, 100))
    cells = np.zeros((len(rows), size, size), np.float32)
    cells[np.arange(len(rows)), rows, columns] = 1
    return cells


def plot_deep_sea(
    results: xr.Dataset,
    path: str | os.PathLike[str] | None = None,
    *,
    seed: int | None = None,
    epochs: list[int] | None = None,
) -> Figure:
    """Draw the posteriors of a run on DeepSea, in a column for each of a few epochs.

    The top row shows each cell's posterior standard deviation. The bottom row shows the particles
    along the diagonal, which is the only path to the reward.

    Args:
        results: the results of one agent and configuration of hyperparameters, trained with
            `track_observations=deep_sea_cells(size)`.
        path: where to save the figure; the extension picks PNG, SVG or PDF.
        seed: the run to show; by default the first.
        epochs: the epochs to show; by default four, closer together at the start.
    """
    check_results(results)
    cells = results.sizes.get("tracked_state", 0)
    size = math.isqrt(2 * cells)
    # By default, a training on a FiniteMDP tracks its first states, which are no such cells.
    has_cells = cells and (
        "q_star" not in results or recorded_option(results, "track_observations")
    )
    if not has_cells or size * (size + 1) != 2 * cells or "epoch" not in results.dims:
        raise ValueError(
            "expected epochs of a training with track_observations=deep_sea_cells(size)"
        )
    run = select_label(results, "seed", seed)
    others = [dim for dim in run["loss"].dims if dim != "epoch"]
    if several := [f"{dim}=..." for dim in others if run.sizes[dim] > 1]:
        raise ValueError(f"the plot shows one run; use results.sel({', '.join(several)})")
    run = run.squeeze(others)
    if epochs is None:
        places = np.unique(np.geomspace(1, run.sizes["epoch"], 4).round().astype(int) - 1)
        epochs = run["epoch"].values[places].tolist()
    check_count("the number of epochs", len(epochs), 1, _MOST_EPOCHS)
    snapshots = [select_label(run, "epoch", epoch) for epoch in epochs]

    max_std = np.nanmax([snapshot["tracked_std"].values for snapshot in snapshots], initial=0) or 1
    with figures.style():
        figure = Figure(figsize=(max(6, 2.8 * len(snapshots) + 1), 6), layout="constrained")
        grids, diagonals = figure.subplots(2, len(snapshots), sharey="row", squeeze=False)
        for grid, diagonal, snapshot in zip(grids, diagonals, snapshots, strict=True):
            _draw_grid(grid, snapshot, size, max_std)
            _draw_diagonal(diagonal, snapshot, size)
        grids[0].set_ylabel("row")
        diagonals[0].set_ylabel("Q-value")
        figure.colorbar(grids[0].images[0], ax=list(grids), label="std of the less certain action")
        figure.legend(
            *diagonals[0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=2,
            frameon=False,
            markerscale=2,
        )
        name = recorded_name(run, "agent")
        figure.suptitle(figures.shown(f"{name} on DeepSea {size}, seed {run['seed'].item()}"))
        return figures.finish(grids[0], path)


def _draw_grid(axes: Axes, snapshot: xr.Dataset, size: int, max_std: float) -> None:
    stds = np.full((size, size), np.nan)
    stds[np.tril_indices(size)] = snapshot["tracked_std"].values.max(-1)
    axes.imshow(stds, cmap="viridis", vmin=0, vmax=max_std)
    axes.grid(False)
    axes.plot(size - 1, size - 1, "*", color="white", markeredgecolor="black", markersize=9)
    axes.set(title=f"after {int(snapshot['step']) // size:,} episodes", xlabel="column")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))


def _draw_diagonal(axes: Axes, snapshot: xr.Dataset, size: int) -> None:
    """Draw the particles along the diagonal. For an agent without any, draw the mean ± 1 std."""
    rows = np.arange(size)
    path = snapshot.isel(tracked_state=rows * (rows + 3) // 2)
    mean, std = path["tracked_mean"].values, path["tracked_std"].values
    points = mean[..., None] + std[..., None] * [-1, 0, 1]
    if "tracked_particles" in path and path["tracked_particles"].notnull().any():
        points = path["tracked_particles"].values
    # Each cell has its own action map, so colour the actions by their means, not their numbers.
    for actions, shift, colour, label in (
        (mean.argmax(-1), 0.15, _BEST, "action of the higher mean"),
        (1 - mean.argmax(-1), -0.15, _OTHER, "the other action"),
    ):
        values = points[rows, actions]
        places = np.broadcast_to(rows[:, None] + shift, values.shape)
        axes.plot(places.ravel(), values.ravel(), ".", color=colour, markersize=3, label=label)
    axes.set_xlabel("row on the diagonal")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(False)
