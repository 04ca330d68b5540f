"""Agents × tasks × grid × seeds: how an experiment is given, and how its Dataset is laid out."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
import xarray as xr

from wqljax.engines.processors import cpu_model, on_cpu
from wqljax.experiments.batching import Group
from wqljax.experiments.grid import Grid, recorded_seeds
from wqljax.experiments.identity import origin
from wqljax.experiments.results import FORMAT_VERSION

# A task's number, a group of settings, and their arrays [settings, seeds, ...].
Outcome = tuple[int, Group, dict[str, np.ndarray]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    agents: dict[str, Any]
    tasks: dict[str, Any]
    # Those of "agent" and "task" that were given as dicts, and so become dims.
    labelled: tuple[str, ...]
    grid: Grid
    # Positions count through agents x grid points.
    groups: list[Group]
    seeds: np.ndarray
    steps: int
    epoch_steps: int

    @property
    def epochs(self) -> int:
        return self.steps // self.epoch_steps

    @property
    def runs(self) -> int:
        return len(self.agents) * len(self.tasks) * len(self.grid.points) * len(self.seeds)

    @property
    def lead(self) -> dict[str, Any]:
        """The labels of the dims before `seed`."""
        return {"agent": list(self.agents), "task": list(self.tasks), **self.grid.dims}

    @property
    def unlabelled(self) -> list[str]:
        return [dim for dim in ("agent", "task") if dim not in self.labelled]

    @property
    def recorded_seeds(self) -> int | list[int]:
        return recorded_seeds(self.seeds)

    def labels(self, task: int, position: int, seed: int) -> dict[str, Any]:
        """One run's coordinates in the results."""
        agent, point = divmod(position, len(self.grid.points))
        at: Any = (agent, task, *np.unravel_index(point, [len(x) for x in self.grid.dims.values()]))
        found = {
            dim: np.asarray(x)[i].item() for (dim, x), i in zip(self.lead.items(), at, strict=True)
        }
        return {dim: x for dim, x in found.items() if dim not in self.unlabelled} | {"seed": seed}

    def without_lone_agent_dim(self) -> Self:
        """As from Python, one agent makes no dim. Its name stays in the record."""
        return self if len(self.agents) > 1 else dataclasses.replace(self, labelled=())

    def experiment(self) -> str:
        """JSON of everything that decides the results. Equal texts mean the same experiment."""
        raise NotImplementedError


def has_labels(given: Any) -> bool:
    # Some dataclass libraries make an agent a Mapping of its own fields.
    return isinstance(given, Mapping) and not hasattr(given, "act")


def by_label(kind: str, given: Any, default_label: str) -> dict[str, Any]:
    if type(given) in (list, tuple):
        raise TypeError(f"give several {kind}s as a dict, {{label: {kind}}}")
    if not has_labels(given):
        return {default_label: given}
    if not given:
        raise ValueError(f"the dict of {kind}s is empty")
    for label in given:
        if not isinstance(label, str):
            raise TypeError(f"{kind} labels must be strings, got {label!r}")
    return dict(given)


def check_whole_epochs(steps: int, epoch_steps: int) -> None:
    if steps % epoch_steps:
        below = steps - steps % epoch_steps
        nearest = " or ".join(str(total) for total in (below, below + epoch_steps) if total)
        raise ValueError(
            f"{steps} steps do not fill whole epochs of {epoch_steps}; "
            f"use {nearest} steps, or change epoch_steps"
        )


def as_dataset(
    layout: Layout,
    outcomes: list[Outcome],
    per_run: Mapping[str, tuple[tuple[str, ...], str]],
    per_task: Mapping[str, Any],
    batch_width: int,
) -> xr.Dataset:
    """`per_run` gives each variable's dims after `seed`, and its meaning."""
    lead, variables = layout.lead, {}
    for name, (dims, meaning) in per_run.items():
        parts = [(task, group, arrays[name]) for task, group, arrays in outcomes if name in arrays]
        if parts:
            variables[name] = ((*lead, "seed", *dims), merge(layout, parts), {"long_name": meaning})
    epochs = np.arange(layout.epochs)
    coords = {
        **lead,
        **{name: ("setting", column) for name, column in layout.grid.columns.items()},
        "seed": layout.seeds,
        "epoch": epochs,
        "step": ("epoch", (epochs + 1) * layout.epoch_steps),
    }
    results = xr.Dataset(variables | dict(per_task), coords, _attributes(layout, batch_width))
    counted = ("tracked_state", "state", "action", "particle")
    numbered = [dim for dim in counted if dim in results.dims]
    results = results.assign_coords({dim: np.arange(results.sizes[dim]) for dim in numbered})
    return results.squeeze(layout.unlabelled, drop=True)


def merge(layout: Layout, parts: list[tuple[int, Group, np.ndarray]]) -> np.ndarray:
    """[agent, task, *grid, seed, ...], with NaN where a smaller task or other agent has nothing."""
    sizes = np.max([values.shape[1:] for *_, values in parts], axis=0)
    dtype = np.result_type(*(values for *_, values in parts))
    shape = (len(layout.agents), len(layout.tasks), len(layout.grid.points), *sizes)
    is_full = sum(values.size for *_, values in parts) == math.prod(shape)
    if is_full and len(parts) == 1:
        # A view, since results may fill much of the memory.
        return parts[0][2].reshape(*map(len, layout.lead.values()), *sizes)
    if is_full:
        merged = np.empty(shape, dtype)
    else:
        merged = np.full(shape, np.nan, np.promote_types(dtype, np.float32))
    for task, group, values in parts:
        agent, point = np.divmod(group.positions, len(layout.grid.points))
        where: Any = (agent, task, point, *map(slice, values.shape[1:]))
        merged[where] = values
    return merged.reshape(*map(len, layout.lead.values()), *sizes)


def _attributes(layout: Layout, batch_width: int) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "experiment": layout.experiment(),
        "steps": layout.steps,
        "epoch_steps": layout.epoch_steps,
        **origin(),
        "processor": cpu_model() if on_cpu() else jax.local_devices()[0].device_kind,
        "devices": jax.device_count(),
        "batch_width": batch_width,
    }
