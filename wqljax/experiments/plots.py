"""Learning curves with confidence bands."""

import dataclasses
import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from wqljax.checks import check_choice
from wqljax.experiments.labels import each_point, recorded, recorded_name, task_constant
from wqljax.experiments.statistics import mean_and_interval

# Okabe and Ito's colours, which colour-blind readers can tell apart, and dashes for print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_DASHES = ("-", "--", "-.", ":")
MOST_CURVES = len(_COLOURS) * len(_DASHES)
MOST_PANELS = 24
_AXIS_TITLES = {
    "online_return": "return per episode",
    "greedy_return": "return of the greedy policy",
    "regret": "regret per epoch",
    "episodes": "episodes per epoch",
}


@dataclasses.dataclass(frozen=True)
class _Curve:
    label: str
    # [seed, epoch]
    values: xr.DataArray
    best_return: float


def plot_curves(
    results: xr.Dataset | Mapping[str, xr.Dataset],
    path: str | os.PathLike[str] | None = None,
    *,
    variable: str = "online_return",
    confidence: float = 0.95,
    ax: Axes | None = None,
) -> Figure:
    """Draw the mean over seeds and its interval: a panel per task, a line per agent and setting.

    Args:
        results: a sweep's results, or {label: results} to compare several.
        path: where to save the figure; the ending picks PNG, SVG or PDF.
        variable: "online_return", "regret", "episodes", or "greedy_return" if it was recorded.
        confidence: the level of the bands.
        ax: axes of your own to draw on, for results of one task.
    """
    panels = _panels({"": results} if isinstance(results, xr.Dataset) else results, variable)
    labels = list(dict.fromkeys(curve.label for curves in panels.values() for curve in curves))
    if len(labels) > MOST_CURVES or len(panels) > MOST_PANELS:
        raise ValueError(
            f"{len(labels)} curves on {len(panels)} task(s) would be unreadable; select at most "
            f"{MOST_CURVES} curves and {MOST_PANELS} tasks, with results.sel(...)"
        )
    if ax is not None and len(panels) > 1:
        raise ValueError(f"one ax cannot show {len(panels)} tasks; use results.sel(task=...)")

    # Labels are the user's text: a $ in one must not start a formula.
    with mpl.rc_context({"text.parse_math": False}):
        all_axes = _new_axes(len(panels), labels) if ax is None else [ax]
        handles: dict[str, Any] = {}
        for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
            handles |= _draw_panel(axes, curves, labels, variable, confidence)
            seeds = sorted({curve.values.sizes.get("seed", 1) for curve in curves})
            counted = " or ".join(map(str, seeds))
            method = f"mean of {counted} seeds, {100 * confidence:g}% interval"
            axes.set_title(f"{title}\n{'one seed' if seeds == [1] else method}", fontsize="medium")
        figure = all_axes[0].get_figure(root=True)
        assert figure is not None
        entries = (list(handles.values()), [textwrap.fill(label, 70) for label in handles])
        if ax is None:
            columns = _legend_columns(figure.get_figwidth(), labels)
            figure.legend(*entries, loc="outside lower center", ncols=columns, frameon=False)
        else:
            ax.legend(*entries, frameon=False)
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=150)
    return figure


def _panels(labelled: Mapping[str, xr.Dataset], variable: str) -> dict[str, list[_Curve]]:
    if not isinstance(labelled, Mapping):
        kind = type(labelled).__name__
        raise TypeError(f"expected a sweep's Dataset or {{label: Dataset}}, got a {kind}")
    panels, titles = defaultdict(list), dict[tuple[str, str], str]()
    for source, results in labelled.items():
        check_choice("variable", variable, [name for name in _AXIS_TITLES if name in results])
        values, best_returns = results[variable], task_constant(results, "best_return")
        if "epoch" not in values.dims:
            raise ValueError("a curve needs the epoch dim")
        by_task: Any = ["task"] if "task" in values.dims else []
        others = [dim for dim in values.dims if dim not in ("task", "seed", "epoch")]
        for task, on_task in each_point(values, by_task):
            task = task or recorded_name(results, "task")
            best = best_returns.sel(
                {dim: on_task[dim] for dim in by_task if dim in best_returns.dims}
            )
            # Different tasks may have one name, and must not share a panel.
            identity = (task, str(recorded(results, "tasks").get(task)))
            title = titles.setdefault(identity, f"{task} ({source})" if task in panels else task)
            for point, runs in each_point(on_task, others):
                label = ": ".join(filter(None, (source, point))) or recorded_name(results, "agent")
                panels[title].append(_Curve(label, runs, float(best.max())))
    if not panels:
        raise ValueError("there are no results to plot")
    return panels


def _new_axes(panels: int, labels: list[str]) -> list[Axes]:
    columns = min(panels, 2 if panels == 4 else 3)
    rows = math.ceil(panels / columns)
    width = max(7.0, 4.6 * columns)
    legend_lines = 1 + sum(math.ceil(len(label) / 70) for label in labels)
    legend_height = 0.22 * math.ceil(legend_lines / _legend_columns(width, labels))
    figure = Figure(figsize=(width, 3.8 * rows + legend_height), layout="constrained")
    return [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def _legend_columns(inches: float, labels: list[str]) -> int:
    widest = min(70, max(12, *map(len, labels)))
    return max(1, int(inches / (0.08 * widest + 0.7)))


def _draw_panel(
    axes: Axes, curves: list[_Curve], labels: list[str], variable: str, confidence: float
) -> dict[str, Any]:
    handles, any_drawn = {}, False
    for curve in curves:
        mean, low, high = mean_and_interval(curve.values, confidence)
        steps, rank = curve.values["step"], labels.index(curve.label)
        colour = _COLOURS[rank % len(_COLOURS)]
        dashes = _DASHES[(rank % len(_COLOURS) + rank // len(_COLOURS)) % len(_DASHES)]
        # A point between two gaps has no line to show it.
        known = np.pad(np.isfinite(mean.values), 1)
        any_drawn |= bool(known.any())
        alone = known[1:-1] & ~known[:-2] & ~known[2:]
        marks: Any = {"marker": "o", "markersize": 3, "markevery": alone} if alone.any() else {}
        (handles[curve.label],) = axes.plot(steps, mean, color=colour, linestyle=dashes, **marks)
        axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
    if variable.endswith("_return"):
        for best in {curve.best_return for curve in curves if math.isfinite(curve.best_return)}:
            handles["best return"] = axes.axhline(best, color="0.25", linewidth=0.8, zorder=1)
    if not any_drawn:
        note = "no epoch ended an episode in every seed: plot regret instead"
        axes.text(0.5, 0.3, note, ha="center", transform=axes.transAxes, wrap=True)
    last_step = max(int(curve.values["step"].max()) for curve in curves)
    axes.set(xlabel="steps", ylabel=_AXIS_TITLES[variable], xlim=(0, 1.02 * last_step))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return handles
