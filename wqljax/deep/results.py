"""Lay a training's reports out as a Dataset, and its final states along the same axes."""

import functools
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from wqljax.core.rng import GENERATOR
from wqljax.deep.envs.gymnax import Task, play
from wqljax.deep.plan import Plan
from wqljax.experiments.archives import Arrays
from wqljax.experiments.batching import Group
from wqljax.experiments.layout import Layout, Outcome, as_dataset, merge

CURVES = ("online_return", "greedy_return", "episodes", "loss", "spread")
_EPOCH, _TRACKED = ("epoch",), ("epoch", "tracked_state", "action")
# Each variable's dims after `seed`, and its meaning.
_VARIABLES = {
    "online_return": (_EPOCH, "mean return of the episodes that ended in the epoch"),
    "episodes": (_EPOCH, "episodes that ended in the epoch"),
    "greedy_return": (_EPOCH, "mean return of the evaluation episodes at the epoch's end"),
    "loss": (_EPOCH, "mean loss of the epoch's updates"),
    "spread": (_EPOCH, "mean std of the Q-posteriors at a batch of replayed observations"),
    "nan_step": ((), "step after which the loss was first NaN or infinite, or 0"),
    "tracked_mean": (_TRACKED, "mean of the Q-posterior at the epoch's end"),
    "tracked_std": (_TRACKED, "its standard deviation"),
    "tracked_particles": ((*_TRACKED, "particle"), "its particles"),
}
_UNIFORM_EPISODES = 128

# A task's number, a group of settings, and the final agent states and reports of some of its runs.
Finished = tuple[int, Group, Any, Arrays]


def assemble_results(plan: Plan, finished: list[Finished], batch_width: int) -> xr.Dataset:
    uniform = [
        # An environment that never ends has no return, and playing it would never finish.
        float(_uniform_return(task))
        if plan.eval_episodes or task.params.max_steps_in_episode <= plan.steps
        else np.nan
        for task in plan.tasks.values()
    ]
    best = [np.nan if value is None else value for value in plan.best_returns]
    return lay_out(plan, finished, batch_width, uniform, _UNIFORM_EPISODES, best)


def lay_out(
    plan: Layout,
    finished: list[Finished],
    batch_width: int,
    uniform: list[float],
    uniform_episodes: int,
    best: list[float],
) -> xr.Dataset:
    """`uniform` and `best` are each task's returns."""
    outcomes = _by_group(plan, [(task, group, _voided(x)) for task, group, _, x in finished])
    meaning = f"uniform policy's mean return over {uniform_episodes} episodes"
    per_task = {
        "uniform_return": ("task", uniform, {"long_name": meaning}),
        "best_return": ("task", best, {"long_name": "best return, as given"}),
    }
    return as_dataset(plan, outcomes, _VARIABLES, per_task, batch_width)


def assemble_states(plan: Layout, finished: list[Finished]) -> Any:
    """One pytree with the results' leading axes, or if shapes differ, an array of pytrees."""
    unlabelled = tuple(list(plan.lead).index(dim) for dim in plan.unlabelled)

    def arranged(*columns: np.ndarray) -> np.ndarray:
        parts = [
            (task, group, {"": x}) for (task, group, *_), x in zip(finished, columns, strict=True)
        ]
        outcomes = [(task, group, arrays[""]) for task, group, arrays in _by_group(plan, parts)]
        return merge(plan, outcomes).squeeze(unlabelled)

    states = [state for _, _, state, _ in finished]
    forms = {
        (jax.tree.structure(state), *(x.shape[1:] for x in jax.tree.leaves(state)))
        for state in states
    }
    if len(forms) == 1:
        return jax.tree.map(lambda *columns: jnp.asarray(arranged(*columns)), *states)
    return arranged(*map(_one_by_one, states))


def _voided(reports: Arrays) -> Arrays:
    """A network of NaNs acts at random, and its returns must not pass for an agent's."""
    is_broken = reports["nan_step"] > 0
    voided = {name: values.copy() for name, values in reports.items() if name in _VARIABLES}
    for values in voided.values():
        if values.dtype.kind == "f":
            values[is_broken] = np.nan
    return voided | {"nan_step": reports["nan_step"][:, -1]}


def _by_group(plan: Layout, parts: list[Outcome]) -> list[Outcome]:
    """Join each group's batches into arrays [settings, seeds, ...]."""
    members = defaultdict[Any, list[Arrays]](list)
    for task, group, arrays in parts:
        members[task, group.skeleton].append(arrays)
    groups = {group.skeleton: group for group in plan.groups}

    def join(*pieces: np.ndarray) -> np.ndarray:
        runs = np.concatenate(pieces)
        return runs.reshape(len(runs) // len(plan.seeds), len(plan.seeds), *runs.shape[1:])

    return [
        (task, groups[skeleton], jax.tree.map(join, *pieces))
        for (task, skeleton), pieces in members.items()
    ]


def _one_by_one(states: Any) -> np.ndarray:
    runs = np.empty(len(states.updates), object)
    for row in range(len(runs)):
        runs[row] = jax.tree.map(lambda x, row=row: jnp.asarray(x[row]), states)
    return runs


@functools.partial(jax.jit, static_argnums=0)
def _uniform_return(task: Task) -> jax.Array:
    def policy(key: jax.Array, _: Any) -> jax.Array:
        return (jax.random.uniform(key) * task.spec.num_actions).astype(jnp.int32)

    key = jax.random.key(0, impl=GENERATOR)
    return play(task.instance(key), task.params, policy, key, _UNIFORM_EPISODES).mean()
