"""`wqljax plot`."""

import argparse
from pathlib import Path

import xarray as xr

from wqljax.checks import check_choice
from wqljax.cli.tables import print_scores
from wqljax.experiments.plots import MOST_CURVES, plot_curves
from wqljax.experiments.storage import FILE_NAME, load_results, results_file

_BEST_SHOWN = 12


def execute(options: argparse.Namespace) -> None:
    loaded = {folder: load_results(folder) for folder in options.folders}
    kind = "curves" if options.variable == "online_return" else options.variable
    if options.out is not None:
        picture = Path(options.out)
        check_choice("picture format", picture.suffix.lower(), [".png", ".svg", ".pdf"])
    elif len(loaded) == 1:
        picture = picture_beside(results_file(options.folders[0]), kind)
    else:
        picture = Path(f"{kind}.png")

    note = draw(loaded, picture, options.variable)
    for folder, results in loaded.items():
        print(f"{folder}\n")
        print_scores(results)
        print()
    print(f"Plot: {picture}{note}")


def picture_beside(file: Path, kind: str) -> Path:
    """Named after the file, unless that is the folder's own results.nc."""
    return file.with_name(f"{kind}.png" if file.name == FILE_NAME else f"{file.stem}-{kind}.png")


def draw(loaded: dict[str, xr.Dataset], picture: Path, variable: str = "online_return") -> str:
    """Save the curves, or the best of them if there are too many. Returns a note that says so."""
    total = sum(_total_regrets(results).size for results in loaded.values())
    note = ""
    if total > MOST_CURVES:
        each = max(1, _BEST_SHOWN // len(loaded))
        loaded = {folder: _lowest_regret(results, each) for folder, results in loaded.items()}
        shown = sum(_total_regrets(results).size for results in loaded.values())
        note = f" (the {shown} of {total} settings with the lowest regret)"
    only = next(iter(loaded.values()))
    plot_curves(only if len(loaded) == 1 else loaded, picture, variable=variable)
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
