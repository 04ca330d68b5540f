"""One run's Q-posteriors in one state, narrowing toward the truth."""

import os
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from wqljax.checks import check_count
from wqljax.experiments.labels import check_results
from wqljax.experiments.plots import figures, lines

_TRUTH_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 1, "markerfacecolor": "white"}


def plot_posteriors(
    results: xr.Dataset,
    path: str | os.PathLike[str] | None = None,
    *,
    state: int | None = None,
    seed: int | None = None,
    truth: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw each action's posterior mean ± 1 std against q*: a panel per agent, task and setting.

    Args:
        results: the results of a sweep that was given `track_states`.
        path: where to save the figure; the ending picks PNG, SVG or PDF.
        state: one of the tracked states; by default the first.
        seed: the run to show; by default the first.
        truth: [S, A] values to draw in place of q*, such as those of a fixed policy.
        ax: axes of your own to draw on, for results of one agent, task and setting.
    """
    check_results(results)
    if "tracked_mean" not in results:
        raise ValueError(
            "these results track no state; pass track_states=[...] to wq.sweep, or "
            "track_observations to wq.deep.train"
        )
    if not {"epoch", "action"} <= set(results.dims):
        raise ValueError("a plot of posteriors needs the epoch and action dims")
    run = select_label(select_label(results, "tracked_state", state), "seed", seed)
    mean = run["tracked_mean"]
    targets = run.get("tracked_q_star", np.nan) if truth is None else _given_truth(run, truth)
    parts = xr.Dataset({"mean": mean, "std": run.get("tracked_std", np.nan), "truth": targets})
    others = [dim for dim in mean.dims if dim not in ("epoch", "action")]
    stacked = parts.to_dataarray("_part").transpose(..., "_part", "action", "epoch")
    panels = figures.titled_panels(results, stacked, others, ax)
    labels = [f"action {action}" for action in mean["action"].values]
    if len(labels) > lines.MOST_CURVES:
        raise ValueError(
            f"{len(labels)} actions would be unreadable; select at most {lines.MOST_CURVES}, "
            "with results.sel(action=[...])"
        )

    with figures.plain_text():
        length = mean.sizes[others[-1]] if others else 0
        all_axes = figures.new_axes(len(panels), labels, row_length=length) if ax is None else [ax]
        handles: dict[str, Any] = {}
        for axes, (title, panel) in zip(all_axes, panels, strict=True):
            handles |= _draw_panel(axes, panel, labels)
            shown = "mean ± 1 std" if np.isfinite(panel.values[1]).any() else "point estimates"
            which = f"state {run['tracked_state'].item()}, seed {run['seed'].item()}"
            figures.set_title(axes, title, f"{which}: {shown}")
        if truth is not None or "tracked_q_star" in results:
            truth_label = "true q*" if truth is None else "true value"
            handles[truth_label] = Line2D([], [], color="0.25", **_TRUTH_STYLE)
        figures.add_legend(all_axes[0], handles, inside=ax is not None)
    return figures.finish(all_axes[0], path)


def select_label(results: xr.Dataset, dim: str, label: int | None) -> xr.Dataset:
    """The results at one label of `dim`, which `.sel` may have reduced already."""
    name = dim.replace("_", " ")
    if dim not in results.coords:
        raise ValueError(f"these results do not say which {name} they hold; select without drop")
    known = np.atleast_1d(results[dim]).tolist()
    label = known[0] if label is None else check_count(name, label, 0, 2**32 - 1)
    if label not in known:
        listed = ", ".join(map(str, known if len(known) <= 10 else [*known[:9], "…", known[-1]]))
        raise ValueError(f"these results have no {name} {label}; they have {listed}")
    return results.isel({dim: known.index(label)}, missing_dims="ignore")


def _given_truth(run: xr.Dataset, truth: ArrayLike) -> xr.DataArray:
    if run.sizes.get("task", 1) > 1:
        raise ValueError("truth belongs to one task; use results.sel(task=...)")
    table, state = np.asarray(truth), run["tracked_state"].item()
    if table.dtype.kind not in "iuf":
        raise TypeError(f"truth must be an [S, A] array of numbers, got a {type(truth).__name__}")
    # A task that was swept beside a larger one has actions that are only padding.
    known = run.get("tracked_q_star", run["tracked_mean"]).notnull()
    is_real = known.any([dim for dim in known.dims if dim != "action"]).values
    actions = run["action"].values[is_real]
    last = actions.max(initial=0)
    if table.ndim != 2 or table.shape[0] <= state or table.shape[1] <= last:
        raise ValueError(
            f"truth must be an [S, A] array that covers state {state} and action {last}, "
            f"got shape {table.shape}"
        )
    return xr.DataArray(table[state, actions], {"action": actions}).reindex(action=run["action"])


def _draw_panel(axes: Axes, panel: xr.DataArray, labels: list[str]) -> dict[str, Any]:
    """`panel` holds the mean, the std and the truth, as [3, action, epoch]."""
    handles, steps = {}, panel["step"].values
    axes.set(xscale="log", xlim=(steps.min() / 1.1, steps.max() * 1.1))
    actions = np.flatnonzero(np.isfinite(panel.values).any(axis=(0, 2))).tolist()
    for place, action in enumerate(actions):
        mean, std, truth = panel.values[:, action]
        # Dashes are kept for the truth, so markers tell the actions apart.
        style: dict[str, Any] = lines.line_style(action) | {"linestyle": "-"}
        colour, spacing = style["color"], (np.log(steps), place, len(actions))
        marked = lines.spaced_marks(*spacing, marks=4)
        (handles[labels[action]],) = axes.plot(steps, mean, markevery=marked, **style)
        # Every band starts as the same prior, so each is faint and has an edge.
        face, edge = (colour, 0.25 / len(actions)), (colour, 0.6)
        axes.fill_between(steps, mean - std, mean + std, fc=face, ec=edge, linewidth=0.5)
        style |= _TRUTH_STYLE | {"markeredgecolor": colour, "markeredgewidth": 1, "zorder": 3}
        axes.plot(steps, truth, markevery=lines.spaced_marks(*spacing, marks=1), **style)
    if not handles:
        figures.add_note(axes, "nothing was recorded for this state")
    lines.style_axes(axes, "Q-value")
    return handles
