"""A picture of one run's particles over DeepSea's grid, as they shrink."""

import math
import os

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wqljax.analysis.labels import check_results, recorded_name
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
    """Draw each cell's spread, and below it the particles along the diagonal, at a few epochs.

    Args:
        results: of one agent and setting, trained with `track_observations=deep_sea_cells(size)`.
        path: where to save the figure; the ending picks PNG, SVG or PDF.
        seed: the run to show; by default the first.
        epochs: which to show; by default four, closer together at the start.
    """
    check_results(results)
    cells = results.sizes.get("tracked_state", 0)
    size = math.isqrt(2 * cells)
    if not cells or size * (size + 1) != 2 * cells or "epoch" not in results.dims:
        raise ValueError(
            "expected epochs of a training with track_observations=deep_sea_cells(size)"
        )
    run = select_label(results, "seed", seed)
    others = [dim for dim in run["loss"].dims if dim != "epoch"]
    if several := [f"{dim}=..." for dim in others if run.sizes[dim] > 1]:
        raise ValueError(f"the picture shows one run; use results.sel({', '.join(several)})")
    run = run.squeeze(others)
    if epochs is None:
        places = np.unique(np.geomspace(1, run.sizes["epoch"], 4).round().astype(int) - 1)
        epochs = run["epoch"].values[places].tolist()
    check_count("the number of epochs", len(epochs), 1, _MOST_EPOCHS)
    moments = [select_label(run, "epoch", epoch) for epoch in epochs]

    widest = np.nanmax([moment["tracked_std"].values for moment in moments], initial=0) or 1
    colours = ScalarMappable(Normalize(0, widest), "viridis")
    with figures.plain_text():
        figure = Figure(figsize=(max(6, 2.8 * len(moments) + 1), 6), layout="constrained")
        grids, diagonals = figure.subplots(2, len(moments), sharey="row", squeeze=False)
        for grid, diagonal, moment in zip(grids, diagonals, moments, strict=True):
            _draw_grid(grid, moment, size, widest)
            _draw_diagonal(diagonal, moment, size)
        grids[0].set_ylabel("row")
        diagonals[0].set_ylabel("Q-value")
        figure.colorbar(colours, ax=list(grids), label="std of the less certain action")
        figure.legend(
            *diagonals[0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=2,
            frameon=False,
            markerscale=2,
        )
        name = recorded_name(run, "agent")
        figure.suptitle(f"{name} on DeepSea {size}, seed {run['seed'].item()}")
    return figures.finish(grids[0], path)


def _draw_grid(axes: Axes, moment: xr.Dataset, size: int, widest: float) -> None:
    spread = np.full((size, size), np.nan)
    spread[np.tril_indices(size)] = moment["tracked_std"].values.max(-1)
    axes.imshow(spread, cmap="viridis", vmin=0, vmax=widest)
    axes.plot(size - 1, size - 1, "*", color="white", markeredgecolor="black", markersize=9)
    axes.set(title=f"after {int(moment['step']) // size:,} episodes", xlabel="column")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))


def _draw_diagonal(axes: Axes, moment: xr.Dataset, size: int) -> None:
    """The one path to the reward. An agent without particles shows its mean ± 1 std."""
    rows = np.arange(size)
    path = moment.isel(tracked_state=rows * (rows + 3) // 2)
    mean, std = path["tracked_mean"].values, path["tracked_std"].values
    points = mean[..., None] + std[..., None] * [-1, 0, 1]
    if "tracked_particles" in path and path["tracked_particles"].notnull().any():
        points = path["tracked_particles"].values
    # Each cell has its own action map, so an action's number would say nothing.
    for actions, shift, colour, label in (
        (mean.argmax(-1), 0.15, _BEST, "action of the higher mean"),
        (1 - mean.argmax(-1), -0.15, _OTHER, "the other action"),
    ):
        values = points[rows, actions]
        places = np.broadcast_to(rows[:, None] + shift, values.shape)
        axes.plot(places.ravel(), values.ravel(), ".", color=colour, markersize=3, label=label)
    axes.set_xlabel("row on the diagonal")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
