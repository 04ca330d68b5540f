"""`wqljax plot`."""

import argparse
from pathlib import Path
from typing import Any

import xarray as xr

from wqljax.checks import check_choice
from wqljax.cli.tables import print_scores
from wqljax.experiments.plots import MOST_CURVES, plot_curves, plot_heatmap, plot_posteriors
from wqljax.experiments.storage import FILE_NAME, load_results, results_file

_BEST_SHOWN = 12
_FLAGS_BY_KIND = {
    "curves": ("variable", "statistic"),
    "heatmap": ("variable", "statistic"),
    "posteriors": ("state",),
}


def execute(options: argparse.Namespace) -> None:
    choices = _choices(options)
    loaded = {folder: load_results(folder) for folder in options.folders}
    kind = options.kind
    if options.variable not in (None, "online_return", "score"):
        kind = options.variable if kind == "curves" else f"{kind}-{options.variable}"
    if options.out is not None:
        picture = Path(options.out)
        check_choice("picture format", picture.suffix.lower(), [".png", ".svg", ".pdf"])
    elif len(loaded) == 1:
        picture = picture_beside(results_file(options.folders[0]), kind)
    else:
        picture = Path(f"{kind}.png")

    note = ""
    if options.kind == "curves":
        note = draw(loaded, picture, **choices)
    else:
        plot: Any = plot_heatmap if options.kind == "heatmap" else plot_posteriors
        plot(*loaded.values(), picture, **choices)
    for folder, results in loaded.items():
        print(f"{folder}\n")
        print_scores(results)
        print()
    print(f"Plot: {picture}{note}")


def _choices(options: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as the plot's arguments."""
    check_choice("plot kind", options.kind, _FLAGS_BY_KIND)
    if options.kind != "curves" and len(set(options.folders)) > 1:
        raise ValueError(f"--kind {options.kind} draws one folder at a time")
    given = {flag: vars(options)[flag] for flag in ("variable", "statistic", "state")}
    given = {flag: value for flag, value in given.items() if value is not None}
    for flag in given.keys() - set(_FLAGS_BY_KIND[options.kind]):
        raise ValueError(f"--{flag} does not belong to --kind {options.kind}")
    return given


def picture_beside(file: Path, kind: str) -> Path:
    """Named after the file, unless that is the folder's own results.nc."""
    return file.with_name(f"{kind}.png" if file.name == FILE_NAME else f"{file.stem}-{kind}.png")


def draw(loaded: dict[str, xr.Dataset], picture: Path, **choices: Any) -> str:
    """Save the curves, or the best of them if there are too many. Returns a note that says so."""
    total = sum(_total_regrets(results).size for results in loaded.values())
    note = ""
    if total > MOST_CURVES:
        each = max(1, _BEST_SHOWN // len(loaded))
        loaded = {folder: _lowest_regret(results, each) for folder, results in loaded.items()}
        shown = sum(_total_regrets(results).size for results in loaded.values())
        note = f" (the {shown} of {total} settings with the lowest regret)"
    only = next(iter(loaded.values()))
    plot_curves(only if len(loaded) == 1 else loaded, picture, **choices)
    return note


def _total_regrets(results: xr.Dataset) -> xr.DataArray:
    """Per agent and setting."""
    regret = results["regret"]
    return regret.sum(
        [dim for dim in ("task", "seed", "epoch") if dim in regret.dims], skipna=False
    )


def _lowest_regret(results: xr.Dataset, count: int) -> xr.Dataset:
    dims = _total_regrets(results).dims
    if not dims:
        return results
    flat = results.stack(point=dims)
    return flat.isel(point=_total_regrets(flat).argsort().values[:count])
