"""Stored results as work that is done: which seeds they lack, and how the rest are added."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import TypeVar

import numpy as np
import xarray as xr

from wqljax.experiments.grid import make_seeds, recorded_seeds
from wqljax.experiments.identity import (
    engine_attribute,
    engines_in,
    origin,
    warn_of_other_origins,
)
from wqljax.experiments.layout import Layout
from wqljax.experiments.results import load_results
from wqljax.experiments.team import teamwork

AnyPlan = TypeVar("AnyPlan", bound=Layout)


def stored_results(file: Path, plan: Layout) -> xr.Dataset | None:
    """This experiment's results, of any seeds, if `file` exists. Raises if it has anything else."""
    if not file.exists():
        return None
    stored = load_results(file)
    old, new = json.loads(stored.attrs.get("experiment", "{}")), json.loads(plan.experiment())
    different = [name for name in new | old if old.get(name) != new.get(name) and name != "seeds"]
    if different:
        raise FileExistsError(
            f"{file} holds a different experiment (it differs in {', '.join(different)}); "
            "choose another --out"
        )
    sizes = {dim: len(labels) for dim, labels in plan.lead.items()} | {"epoch": plan.epochs}
    is_whole = all(stored.sizes.get(dim, 1) == size for dim, size in sizes.items())
    seeds = stored["seed"].values if "seed" in stored.dims else np.arange(0)
    if not (is_whole and np.array_equal(seeds, make_seeds(old["seeds"]))):
        raise FileExistsError(f"{file} holds only a part of this experiment; choose another --out")
    return stored


def from_leader(results: xr.Dataset | None) -> xr.Dataset | None:
    """Process 0's, in every process. The others' disks need not have them."""
    with teamwork() as team:
        is_sent = team.leads and team.size > 1
        content = results.to_netcdf(engine="h5netcdf") if is_sent and results is not None else b""
        received = team.gather_bytes(bytes(content))[0]
        if team.leads:
            return results
        return xr.load_dataset(received, engine="h5netcdf") if received else None


def remainder(
    plan: AnyPlan, earlier: xr.Dataset | None, file: Path, engine: str | None = None
) -> AnyPlan | None:
    """The plan for the seeds that `earlier`, from `file`, lacks. None if it has them all.

    `engine` is the one that the user asked for, if any.
    """
    if earlier is None:
        return plan
    missing = plan.seeds[~np.isin(plan.seeds, earlier["seed"])]
    if not len(missing):
        if engine and not all(name.endswith(engine) for name in engines_in(earlier.attrs)):
            _warn_of_other_engine(earlier, engine)
        return None
    warn_of_other_origins(file, [(earlier.attrs, origin())])
    return dataclasses.replace(plan, seeds=missing)


def joined(earlier: xr.Dataset | None, fresh: xr.Dataset) -> xr.Dataset:
    """The runs of both, the earlier first, in the layout of the earlier."""
    if earlier is None:
        return fresh
    both = xr.concat(
        [earlier, fresh], "seed", data_vars="minimal", coords="minimal", compat="override"
    )
    if engines_in(earlier.attrs) not in (set(), engines_in(fresh.attrs)):
        _warn_of_other_engine(earlier, fresh.attrs["engine"])
    engines = engine_attribute(engines_in(earlier.attrs) | engines_in(fresh.attrs))
    return _relabelled(both.assign_attrs(fresh.attrs | engines))


def _warn_of_other_engine(earlier: xr.Dataset, engine: str) -> None:
    warnings.warn(
        f"the stored runs are kept, though their engine was {earlier.attrs['engine']} and is now "
        f"{engine}. They are as valid, but engines round differently, so single runs may differ",
        stacklevel=4,
    )


def only_seeds(results: xr.Dataset, seeds: np.ndarray) -> xr.Dataset:
    if np.array_equal(results["seed"], seeds):
        return results
    return _relabelled(results.sel(seed=seeds))


def _relabelled(results: xr.Dataset) -> xr.Dataset:
    seeds = {"seeds": recorded_seeds(results["seed"].values)}
    return results.assign_attrs(
        experiment=json.dumps(json.loads(results.attrs["experiment"]) | seeds)
    )
