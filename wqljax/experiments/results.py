"""results.nc: written whole or not at all, and never so that a run is lost."""

import json
import os
from pathlib import Path

import numpy as np
import xarray as xr

from wqljax.experiments.identity import changes_beyond_seeds
from wqljax.files import drafted, write_whole

FORMAT_VERSION = 1
FILE_NAME = "results.nc"
# The results while a training lasts, with NaN for what is to come.
SO_FAR = "so_far.nc"


def results_file(path: str | os.PathLike[str]) -> Path:
    """A path that ends in .nc is the file; any other is the folder that holds results.nc."""
    path = Path(path).expanduser()
    return path if path.suffix.lower() == ".nc" and not path.is_dir() else path / FILE_NAME


def save_results(results: xr.Dataset, path: str | os.PathLike[str]) -> Path:
    """Write a sweep's results to a folder or a .nc file, and return the file's path.

    Raises FileExistsError if the file exists, unless it holds exactly these results, or exactly
    some of their seeds. In that case these take its place.
    """
    if not isinstance(results, xr.Dataset) or "format_version" not in results.attrs:
        raise ValueError("expected the Dataset that a sweep returns, with its attributes")
    file = results_file(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    if _publish(results, file):
        return file
    held = _seeds_held(file, results)
    if held is None:
        raise FileExistsError(f"{file} holds something else; save to another path, or remove it")
    if held < results.sizes.get("seed", 1):
        replace_results(results, file)
    return file


def replace_results(results: xr.Dataset, file: Path) -> None:
    """A reader never sees half of it."""
    write_whole(file, results.to_netcdf(engine="h5netcdf"))


def latest_results_file(path: str | os.PathLike[str]) -> Path:
    """As `results_file`, but for the folder of an unfinished training, its results so far."""
    file, so_far = results_file(path), Path(path).expanduser() / SO_FAR
    return so_far if not file.exists() and so_far.is_file() else file


def load_results(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read results, from a folder or a .nc file, wholly into memory."""
    file = results_file(path)
    if Path(path).is_file():
        file = Path(path)
    elif not file.is_file():
        raise FileNotFoundError(f"no results at {file}")
    try:
        results = xr.load_dataset(file, engine="h5netcdf", phony_dims="access")
    except PermissionError:
        raise
    except (OSError, ValueError) as error:
        raise ValueError(f"{file} is damaged or is not a netCDF-4 file") from error
    version = results.attrs.get("format_version")
    if version is None or "wqljax_version" not in results.attrs:
        raise ValueError(f"{file} was not written by wqljax: it has no format version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{file} has format version {version}, and this wqljax reads up to "
            f"{FORMAT_VERSION}; upgrade wqljax"
        )
    return results


def _publish(results: xr.Dataset, file: Path) -> bool:
    """Create `file` with its whole content in one step. False if it exists."""
    if os.path.lexists(file):
        return False
    with drafted(file, results.to_netcdf(engine="h5netcdf")) as draft:
        try:
            # Unlike a rename, a link fails if another process got there first.
            os.link(draft, file)
        except OSError:
            if os.path.lexists(file):
                return False
            # Some network and cloud drives have no hard links.
            draft.rename(file)
    return True


def _seeds_held(file: Path, results: xr.Dataset) -> int | None:
    """How many seeds of `results` the file has. None if it has anything that they do not."""
    try:
        stored = load_results(file)
    except ValueError:
        return None
    old, new = (each.attrs.get("experiment", "{}") for each in (stored, results))
    held = stored.sizes.get("seed", 1)
    if held < results.sizes.get("seed", 1) and "seed" in stored.dims:
        is_within = np.isin(stored["seed"], results["seed"]).all()
        if not is_within or changes_beyond_seeds(json.loads(old), json.loads(new)):
            return None
        results = results.sel(seed=stored["seed"].values)
    elif old != new:
        return None
    return held if stored.equals(results) else None
