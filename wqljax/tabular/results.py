"""Lay a sweep's arrays out as a labelled Dataset."""

import math
from typing import Any

import jax
import numpy as np
import xarray as xr

import wqljax
from wqljax.experiments.batching import Group
from wqljax.experiments.runner import Arrays
from wqljax.experiments.storage import FORMAT_VERSION
from wqljax.mdps.solver import Solution
from wqljax.tabular.plan import Plan

_PAIR, _TRACKED = ("state", "action"), ("tracked_state", "action")
# Each variable's dims after `seed`, and its meaning.
_VARIABLES = {
    "online_return": (("epoch",), "mean return of the episodes that ended in the epoch"),
    "episodes": (("epoch",), "episodes that ended in the epoch"),
    "regret": (("epoch",), "sum of v*(s) - q*(s, a) over the epoch's steps"),
    "greedy_return": (("epoch",), "exact return of the greedy policy at the epoch's end"),
    "average_loss": (("epoch",), "mean over the steps so far of v*(s) less the discounted rewards"),
    "tracked_mean": (("epoch", *_TRACKED), "mean of the Q-posterior at the epoch's end"),
    "tracked_std": (("epoch", *_TRACKED), "its standard deviation"),
    "q_mean": (_PAIR, "mean of the final Q-posterior"),
    "q_std": (_PAIR, "standard deviation of the final Q-posterior"),
    "q_particles": ((*_PAIR, "particle"), "particles of the final Q-posterior"),
    "q_weights": ((*_PAIR, "particle"), "weights of the final particles"),
}


def assemble_results(
    plan: Plan,
    outcomes: list[tuple[int, Group, Arrays]],
    uniform_returns: list[float],
    solutions: list[Solution],
    batch_width: int,
) -> xr.Dataset:
    """`outcomes` holds each job's task number, group and arrays."""
    lead: dict[str, Any] = {"agent": list(plan.agents), "task": list(plan.tasks), **plan.grid.dims}
    epochs = np.arange(plan.epochs)
    steps = (epochs + 1) * plan.epoch_steps
    for *_, arrays in outcomes:
        if "loss" in arrays:
            totals = arrays["loss"].cumsum(-1, dtype=float)
            arrays["average_loss"] = (totals / steps).astype(np.float32)

    variables: dict[str, Any] = {}
    for name, (dims, meaning) in _VARIABLES.items():
        parts = [(task, group, arrays[name]) for task, group, arrays in outcomes if name in arrays]
        if parts:
            merged = _merge(plan, parts)
            shaped = merged.reshape(*map(len, lead.values()), *merged.shape[3:])
            variables[name] = ((*lead, "seed", *dims), shaped, {"long_name": meaning})
    variables["uniform_return"] = (
        "task",
        uniform_returns,
        {"long_name": "uniform policy's return"},
    )
    best_returns = [solution.episode_return for solution in solutions]
    variables["best_return"] = ("task", best_returns, {"long_name": "optimal policy's return"})

    coords = {
        **lead,
        **{name: ("setting", column) for name, column in plan.grid.columns.items()},
        "seed": plan.seeds,
        "epoch": epochs,
        "step": ("epoch", steps),
    }
    if plan.track_states:
        coords["tracked_state"] = list(plan.track_states)
        optimal = _tracked_optimal_values(plan, solutions)
        variables["tracked_q_star"] = (("task", *_TRACKED), optimal, {"long_name": "exact q*"})
    results = xr.Dataset(variables, coords, _attributes(plan, batch_width))
    numbered = [dim for dim in (*_PAIR, "particle") if dim in results.dims]
    results = results.assign_coords({dim: np.arange(results.sizes[dim]) for dim in numbered})
    return results.squeeze(
        [dim for dim in ("agent", "task") if dim not in plan.labelled], drop=True
    )


def _merge(plan: Plan, parts: list[tuple[int, Group, np.ndarray]]) -> np.ndarray:
    """[agent, task, point, seed, ...], with NaN where a smaller task or other agent has nothing."""
    sizes = np.max([values.shape[1:] for *_, values in parts], axis=0)
    dtype = np.result_type(*(values for *_, values in parts))
    shape = (len(plan.agents), len(plan.tasks), len(plan.grid.points), *sizes)
    if sum(values.size for *_, values in parts) == math.prod(shape):
        merged = np.empty(shape, dtype)
    else:
        merged = np.full(shape, np.nan, np.promote_types(dtype, np.float32))
    for task, group, values in parts:
        agent, point = np.divmod(group.positions, len(plan.grid.points))
        where: Any = (agent, task, point, *map(slice, values.shape[1:]))
        merged[where] = values
    return merged


def _tracked_optimal_values(plan: Plan, solutions: list[Solution]) -> np.ndarray:
    actions = max(solution.q.shape[1] for solution in solutions)
    optimal = np.full((len(solutions), len(plan.track_states), actions), np.nan)
    for rows, solution in zip(optimal, solutions, strict=True):
        rows[:, : solution.q.shape[1]] = solution.q[list(plan.track_states)]
    return optimal


def _attributes(plan: Plan, batch_width: int) -> dict[str, Any]:
    devices = jax.local_devices()
    return {
        "format_version": FORMAT_VERSION,
        "experiment": plan.experiment(),
        "steps": plan.steps,
        "epoch_steps": plan.epoch_steps,
        "wqljax_version": wqljax.__version__,
        "jax_version": jax.__version__,
        "backend": devices[0].platform,
        "device_kind": devices[0].device_kind,
        "devices": len(devices),
        "batch_width": batch_width,
    }
