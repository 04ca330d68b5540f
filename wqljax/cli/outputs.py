"""Where `run` and `train` keep their results, how they find them again, and show them."""

import hashlib
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import xarray as xr

from wqljax.cli.plot import draw, picture_beside
from wqljax.cli.tables import print_scores
from wqljax.experiments import reuse
from wqljax.experiments.layout import Layout
from wqljax.experiments.results import save_results
from wqljax.experiments.team import Team, teamwork
from wqljax.files import drafts_of


def default_folder(name: str, plan: Layout) -> Path:
    identity = hashlib.sha256(plan.experiment().encode()).hexdigest()[:8]
    # A task's file may give it any name, such as "../x". Letters take up to 4 of 255 bytes each.
    safe = re.sub(r"[^\w-]+", "_", name)[:50].strip("_-") or "task"
    return Path("results", f"{safe}-{identity}")


def earlier_results(file: Path, plan: Layout, team: Team) -> xr.Dataset | None:
    """What the first process has of this experiment in `file`. Raises if that has another."""
    return reuse.from_leader(reuse.stored_results(file, plan) if team.leads else None)


def say_what_is_reused(earlier: xr.Dataset | None, plan: Layout, rest: Layout | None) -> None:
    if earlier is None:
        return
    if rest is None:
        print(f"Already run, by wqljax {earlier.attrs['wqljax_version']}: showing what is stored.")
    elif len(rest.seeds) < len(plan.seeds):
        reused = len(plan.seeds) - len(rest.seeds)
        print(f"Reusing {reused:,} stored seed(s), and adding {len(rest.seeds):,}.", flush=True)


def show_results(results: xr.Dataset, plan: Layout, file: Path) -> None:
    """The table of the plan's seeds, and their curves beside `file`."""
    others = results.sizes["seed"] - len(plan.seeds)
    results = reuse.only_seeds(results, plan.seeds)
    print()
    print_scores(results)
    picture = picture_beside(file, "curves")
    note = draw({"": results}, picture)
    more = f" (with {others:,} more seed(s) than are shown)" if others else ""
    print(f"\nResults: {file}{more}\nPlot:    {picture}{note}")


def check_writable(folder: Path) -> None:
    """That must show before the run, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot use {folder} as a folder for results: {error}") from None


def run_and_save(
    run: Callable[[], xr.Dataset], earlier: xr.Dataset | None, file: Path, work: str
) -> xr.Dataset:
    """The earlier runs and the new. `work` says what was done, before the time that it took."""
    with teamwork() as team:
        began = time.perf_counter()
        results = reuse.joined(earlier, run())
        seconds = time.perf_counter() - began
        if team.leads:
            _save(results, file)
        team.gather()
    # Only after saving, since printing fails if the reader has left.
    processes = f" in {team.size} processes" if team.size > 1 else ""
    engine = f" (engine: {results.attrs['engine']})" if "engine" in results.attrs else ""
    print(
        f"{work} in {seconds:.1f} s, compilation included, on {results.attrs['devices']} "
        f"{results.attrs['backend'].upper()} device(s){processes}{engine}."
    )
    return results


def _save(results: xr.Dataset, file: Path) -> None:
    for draft in drafts_of(file):
        draft.unlink(missing_ok=True)
    try:
        save_results(results, file)
    except FileExistsError:
        spare = save_results(results, tempfile.mkdtemp(prefix="run-", dir=file.parent))
        raise FileExistsError(f"{file} appeared during the run; results are in {spare}") from None
    except OSError as error:
        raise OSError(
            f"could not write {file}: {error}. The runs are in the checkpoint, so the same command "
            "will only need to save them"
        ) from error
