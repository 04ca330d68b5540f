"""Lay a sweep's arrays out as a labelled Dataset."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr

from wqljax.experiments.archives import Arrays
from wqljax.experiments.layout import Outcome, as_dataset
from wqljax.mdps.solver import Solution
from wqljax.tabular.coordinates import with_names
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
    outcomes: list[Outcome],
    uniform_returns: list[float],
    solutions: list[Solution],
    batch_width: int,
) -> xr.Dataset:
    steps = np.arange(1, plan.epochs + 1) * plan.epoch_steps
    tasks = list(plan.tasks.values())
    for task, _, arrays in outcomes:
        _widen_half_precision(arrays)
        _void_unoffered(arrays, tasks[task].available, plan.tracked_in(tasks[task]))
        if "loss" in arrays:
            totals = arrays["loss"].cumsum(-1, dtype=float)
            arrays["average_loss"] = (totals / steps).astype(np.float32)

    best_returns = [solution.episode_return for solution in solutions]
    per_task: dict[str, Any] = {
        "uniform_return": ("task", uniform_returns, {"long_name": "uniform policy's return"}),
        "best_return": ("task", best_returns, {"long_name": "optimal policy's return"}),
    }
    if plan.track_states:
        optimal = _tracked_optimal_values(plan, solutions)
        per_task["tracked_q_star"] = (("task", *_TRACKED), optimal, {"long_name": "exact q*"})
    return with_names(as_dataset(plan, outcomes, _VARIABLES, per_task, batch_width), plan)


def _widen_half_precision(arrays: Arrays) -> None:
    """netCDF has no type for it, and float32 holds each such number exactly."""
    for name, values in arrays.items():
        if jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4:
            arrays[name] = values.astype(np.float32)


def _void_unoffered(arrays: Arrays, available: np.ndarray, tracked: tuple[int, ...]) -> None:
    """What an agent holds for an action that is not on offer is its prior, and means nothing."""
    if available.all():
        return
    for name in [name for name in arrays if name.startswith(("q_", "tracked_"))]:
        # A user's agent may keep whole numbers.
        values = arrays[name] = arrays[name].astype(np.float32, copy=False)
        if name.startswith("q_"):
            values[:, :, ~available] = np.nan
        else:
            values[..., ~available[list(tracked)]] = np.nan


def _tracked_optimal_values(plan: Plan, solutions: list[Solution]) -> np.ndarray:
    actions = max(solution.q.shape[1] for solution in solutions)
    optimal = np.full((len(solutions), len(plan.track_states), actions), np.nan)
    for rows, mdp, solution in zip(optimal, plan.tasks.values(), solutions, strict=True):
        rows[:, : mdp.num_actions] = solution.q[list(plan.tracked_in(mdp))]
    return np.where(np.isneginf(optimal), np.nan, optimal)
