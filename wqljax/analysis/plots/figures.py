"""The parts that all plots share: panels, titles, legends, line styles and saving.

Lines differ in colour, dashes and marker, for colour-blind readers and for greyscale print.
"""

import contextlib
import math
import os
import re
import textwrap
import warnings
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, EngFormatter, LogLocator, NullFormatter

from wqljax.analysis.labels import each_point, recorded_name

MOST_PANELS = 24
_LABEL_WIDTH = 70
_NO_GLYPH = re.compile(r"Glyph (\d+) .*missing from")

# Okabe and Ito's colours, with Tol's wine in place of a yellow that is faint on white.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255")
# Each marker has the size at which it looks as large as the others.
_MARKERS = {"o": 7, "s": 6.5, "^": 8.5, "D": 6, "v": 8.5, "X": 8.5, "P": 8.5, "*": 11.5}
_DASHES = ("-", "--", "-.", ":")
MOST_CURVES = 3 * len(_COLOURS)


def plain_text() -> contextlib.AbstractContextManager[None]:
    """Turn formulas off. Labels are the user's text, in which a $ is an ordinary character."""
    return mpl.rc_context({"text.parse_math": False})


def titled_panels(
    results: xr.Dataset, array: xr.DataArray, dims: list[Hashable], ax: Axes | None
) -> list[tuple[str, xr.DataArray]]:
    """The title and the slice of `array` at each point of `dims`. Too many panels are refused."""
    count = math.prod(array.sizes[dim] for dim in dims)
    if not count:
        raise ValueError("there are no results to plot")
    if count > (MOST_PANELS if ax is None else 1):
        limit = f"a figure holds at most {MOST_PANELS}" if ax is None else "one ax shows only one"
        choices = ", ".join(f"{dim}=..." for dim in dims if array.sizes[dim] > 1)
        raise ValueError(f"these results need {count} panels, and {limit}; use .sel({choices})")
    names = [recorded_name(results, kind) for kind in ("agent", "task") if kind not in dims]
    return [
        (", ".join(filter(None, (*names, label))), point)
        for label, point in each_point(array, dims)
    ]


def new_axes(
    panels: int,
    labels: Sequence[str] = (),
    inches: tuple[float, float] = (4.6, 3.8),
    row_length: int = 0,
) -> list[Axes]:
    """The axes of a new figure, with space below them for a legend of `labels`.

    `inches` is the width and height of a panel. If the panels vary along two dims, `row_length` is
    the size of the second, and each row then has that many panels if they fit on a page.
    """
    is_table = 1 < row_length <= 4 and row_length < panels
    columns = row_length if is_table else min(panels, 2 if panels == 4 else 3)
    rows = math.ceil(panels / columns)
    width, height = inches[0] * columns, inches[1] * rows
    if labels:
        width = max(7.0, width)
        legend_lines = 1 + sum(math.ceil(len(label) / _LABEL_WIDTH) for label in labels)
        height += 0.22 * math.ceil(legend_lines / _legend_columns(width, labels))
    figure = Figure(figsize=(width, height), layout="constrained")
    return [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def set_title(axes: Axes, subject: str, method: str) -> None:
    axes.set_title(f"{textwrap.fill(subject, 48)}\n{method}", fontsize="medium")


def add_note(axes: Axes, note: str) -> None:
    """Write a note on a panel, to explain why it is empty."""
    axes.text(0.5, 0.3, textwrap.fill(note, 40), ha="center", transform=axes.transAxes)


def add_legend(axes: Axes, handles: dict[str, Any], inside: bool) -> None:
    """A legend inside `axes`, or else below all the panels of its figure."""
    entries = (list(handles.values()), [textwrap.fill(label, _LABEL_WIDTH) for label in handles])
    if inside:
        axes.legend(*entries, frameon=False, handlelength=3)
    else:
        figure = _figure_of(axes)
        columns = _legend_columns(figure.get_figwidth(), list(handles))
        figure.legend(
            *entries, loc="outside lower center", ncols=columns, frameon=False, handlelength=3
        )


def line_style(rank: int) -> dict[str, Any]:
    """The colour, dashes and marker of line number `rank`."""
    cycle, place = divmod(rank, len(_COLOURS))
    marker = list(_MARKERS)[place]
    return {
        "color": _COLOURS[place],
        "linestyle": _DASHES[(place + cycle) % len(_DASHES)],
        "marker": marker,
        "markersize": _MARKERS[marker],
        # A white edge keeps a marker's shape clear on a jagged line.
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
    """Set the labels, ticks and grid. Call this after setting the scales and limits."""
    axes.set(xlabel=xlabel, ylabel=ylabel)
    # Matplotlib's tick labels for a log axis are formulas, which `plain_text` turns off.
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    if isinstance(axes.xaxis.get_major_locator(), AutoLocator):
        # Use round ticks only, because labels as long as 12.5k would overlap.
        axes.locator_params("x", steps=[1, 2, 5, 10])
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            _set_log_ticks(axis)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def finish(axes: Axes, path: str | os.PathLike[str] | None) -> Figure:
    """Return the figure that holds `axes`, after saving it if there is a path."""
    figure = _figure_of(axes)
    if path is not None:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        # Many publishers refuse the Type 3 fonts that are Matplotlib's default.
        with mpl.rc_context({"pdf.fonttype": 42}), _merged_glyph_warnings():
            figure.savefig(file, dpi=150)
    return figure


@contextlib.contextmanager
def _merged_glyph_warnings() -> Iterator[None]:
    """Replace Matplotlib's warning for each missing glyph by one warning that names the fix."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _NO_GLYPH.pattern)
        yield
    letters = ""
    for warning in caught:
        if found := _NO_GLYPH.match(str(warning.message)):
            letters += chr(int(found[1]))
        else:
            warnings.warn(warning.message, stacklevel=5)
    if letters:
        warnings.warn(
            f"the plot's font lacks {''.join(dict.fromkeys(letters))[:20]!r}; name a font that has "
            "these letters in Matplotlib's setting font.family",
            stacklevel=5,
        )


def _figure_of(axes: Axes) -> Figure:
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure


def _legend_columns(inches: float, labels: Sequence[str]) -> int:
    widest = min(_LABEL_WIDTH, max([12, *map(len, labels)]))
    return max(1, int(inches / (0.08 * widest + 0.85)))


def _set_log_ticks(axis: Axis) -> None:
    axis.set_minor_formatter(NullFormatter())
    if np.ptp(np.log10(axis.get_view_interval())) < 2:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
