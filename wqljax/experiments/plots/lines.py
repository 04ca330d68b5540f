"""Lines over steps that colour-blind readers, and readers of greyscale print, can tell apart."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import AutoLocator, EngFormatter, LogLocator, NullFormatter

# Okabe and Ito's colours, with Tol's wine in place of a yellow that is faint on white.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255")
# Each with the size at which it looks as large as the others.
_MARKERS = {"o": 7, "s": 6.5, "^": 8.5, "D": 6, "v": 8.5, "X": 8.5, "P": 8.5, "*": 11.5}
_DASHES = ("-", "--", "-.", ":")
MOST_CURVES = 3 * len(_COLOURS)


def line_style(rank: int) -> dict[str, Any]:
    """The colour, dashes and marker of line number `rank`."""
    lap, place = divmod(rank, len(_COLOURS))
    marker = list(_MARKERS)[place]
    return {
        "color": _COLOURS[place],
        "linestyle": _DASHES[(place + lap) % len(_DASHES)],
        "marker": marker,
        "markersize": _MARKERS[marker],
        # A rim keeps a marker's shape clear on a jagged line.
        "markeredgecolor": "white",
        "markeredgewidth": 0.7,
    }


def needs_markers(lines: int) -> bool:
    return lines > len(_DASHES)


def spaced_marks(positions: np.ndarray, rank: int, lines: int, marks: int = 6) -> np.ndarray:
    """Which points get a marker: a few, evenly spaced, and staggered from line to line."""
    fractions = (np.arange(marks) + (rank + 0.5) / lines) / marks
    targets = positions.min() + fractions * np.ptp(positions)
    return np.isin(np.arange(len(positions)), abs(positions - targets[:, None]).argmin(axis=1))


def style_axes(axes: Axes, ylabel: str, xlabel: str = "steps") -> None:
    """Label and tidy axes whose scales and limits are set."""
    axes.set(xlabel=xlabel, ylabel=ylabel)
    # Matplotlib's own labels for a log axis are formulas, which plain text would spell out.
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    if isinstance(axes.xaxis.get_major_locator(), AutoLocator):
        # Labels such as 12.5k would run together.
        axes.locator_params("x", steps=[1, 2, 5, 10])
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            _set_log_ticks(axis)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _set_log_ticks(axis: Axis) -> None:
    axis.set_minor_formatter(NullFormatter())
    if np.ptp(np.log10(axis.get_view_interval())) < 2:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
