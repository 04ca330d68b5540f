"""Where `run` and `train` keep their results, how they find them again, and show them."""

import hashlib
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import xarray as xr

from wqljax.cli.plot import draw, picture_beside
from wqljax.cli.tables import print_scores
from wqljax.experiments.layout import Layout
from wqljax.experiments.storage import load_results, save_results


def default_folder(name: str, plan: Layout) -> Path:
    identity = hashlib.sha256(plan.experiment().encode()).hexdigest()[:8]
    return Path("results", f"{name}-{identity}")


def stored_results(file: Path, plan: Layout) -> xr.Dataset | None:
    """This experiment's results if `file` has them. Raises if it has anything else."""
    if not file.exists():
        return None
    stored = load_results(file)
    old, new = json.loads(stored.attrs.get("experiment", "{}")), json.loads(plan.experiment())
    different = [name for name in new | old if old.get(name) != new.get(name)]
    sizes = {"seed": len(plan.seeds), "epoch": plan.epochs}
    sizes |= {dim: len(labels) for dim, labels in plan.grid.dims.items()}
    sizes |= {"agent": len(plan.agents)}
    if not different and any(stored.sizes.get(dim, 1) != size for dim, size in sizes.items()):
        raise FileExistsError(f"{file} holds only a part of this experiment; choose another --out")
    if different:
        raise FileExistsError(
            f"{file} holds a different experiment (it differs in {', '.join(different)}); "
            "choose another --out"
        )
    return stored


def show_results(results: xr.Dataset, file: Path) -> None:
    """The table, and the curves beside `file`."""
    print()
    print_scores(results)
    picture = picture_beside(file, "curves")
    note = draw({"": results}, picture)
    print(f"\nResults: {file}\nPlot:    {picture}{note}")


def run_and_save(run: Callable[[], xr.Dataset], file: Path, work: str) -> xr.Dataset:
    """`work` says what was done, before the time that it took."""
    # A folder that cannot be written must show before the run, not after it.
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise OSError(f"cannot use {file.parent} as a folder for results: {error}") from None
    began = time.perf_counter()
    results = run()
    seconds = time.perf_counter() - began
    try:
        save_results(results, file)
    except FileExistsError:
        spare = save_results(results, tempfile.mkdtemp(prefix="run-", dir=file.parent))
        raise FileExistsError(f"{file} appeared during the run; results are in {spare}") from None
    # Only after saving, since printing fails if the reader has left.
    print(
        f"{work} in {seconds:.1f} s, compilation "
        f"included, on {results.attrs['devices']} {results.attrs['backend'].upper()} device(s)."
    )
    return results
