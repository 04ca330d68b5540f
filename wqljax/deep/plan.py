"""A training's arguments, checked and laid out before anything compiles."""

import dataclasses
import json
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from wqljax.checks import check_count, check_number
from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.envs.gymnax import Task, make_task
from wqljax.experiments.batching import group_settings
from wqljax.experiments.grid import make_grid, make_seeds, with_settings
from wqljax.experiments.identity import describe_for_resuming
from wqljax.experiments.layout import Layout, by_label, check_whole_epochs, has_labels
from wqljax.experiments.runner import fixed_numerics

MOST_TRAININGS = 100_000
MOST_RECORDED_NUMBERS = 500_000_000
_DEFAULT_EPOCHS = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Layout):
    agents: dict[str, DeepAgent]
    tasks: dict[str, Task]
    # The agent at each of the groups' positions.
    variants: list[DeepAgent]
    num_envs: int
    eval_episodes: int
    eval_epsilon: float
    best_returns: list[float | None]
    tracked: np.ndarray | None

    def experiment(self) -> str:
        options = ("steps", "epoch_steps", "num_envs", "eval_episodes", "eval_epsilon")
        tasks = zip(self.tasks.items(), self.best_returns, strict=True)
        return json.dumps(
            {
                "agents": describe_for_resuming(self.agents),
                "tasks": {
                    label: json.loads(task.record) | {"best_return": best}
                    for (label, task), best in tasks
                },
                **describe_for_resuming(self.grid.given),
                "seeds": self.recorded_seeds,
                **{name: getattr(self, name) for name in options},
                "track_observations": describe_for_resuming(self.tracked),
            }
        )


def plan_training(
    agent: DeepAgent | Mapping[str, DeepAgent],
    env: Any,
    env_params: Any = None,
    *,
    steps: int,
    epoch_steps: int | None = None,
    seeds: int | Iterable[int] = 1,
    grid: Mapping[str, Iterable[Any]] | None = None,
    settings: Iterable[Mapping[str, Any]] | None = None,
    num_envs: int = 1,
    eval_episodes: int = 10,
    eval_epsilon: float = 0.0,
    best_return: float | Mapping[str, float] | None = None,
    track_observations: Any = None,
) -> Plan:
    agents = deep_agents(agent)
    tasks = _tasks(env, env_params)
    best_returns = list(_per_task("best_return", best_return, tasks).values())
    for best in best_returns:
        check_number("best_return", 0 if best is None else best)
    check_number("eval_epsilon", eval_epsilon, 0, 1)
    num_envs = check_count("num_envs", num_envs, 1, 2**16)

    layout, seed_values = make_grid(grid, settings), make_seeds(seeds)
    runs = len(agents) * len(tasks) * len(layout.points) * len(seed_values)
    if runs > MOST_TRAININGS:
        raise ValueError(f"this would be {runs:,} trainings; the limit is {MOST_TRAININGS:,}")
    variants = [with_settings(base, point) for base in agents.values() for point in layout.points]
    steps = check_count("steps", steps)
    cycle = math.lcm(*(_checked_cycle(variant, num_envs) for variant in variants))
    for variant in variants:
        check_learning(variant, num_envs, steps)
    plan = Plan(
        agents=agents,
        tasks=tasks,
        labelled=tuple(dim for dim, x in (("agent", agent), ("task", env)) if has_labels(x)),
        grid=layout,
        groups=group_settings(variants),
        variants=variants,
        seeds=seed_values,
        steps=steps,
        epoch_steps=_epoch_steps(steps, epoch_steps, cycle, num_envs, tasks.values()),
        num_envs=num_envs,
        eval_episodes=check_count("eval_episodes", eval_episodes, 0, 2**16),
        eval_epsilon=float(eval_epsilon),
        best_returns=[None if best is None else float(best) for best in best_returns],
        tracked=_checked_observations(track_observations, tasks.values()),
    )
    _check_size(plan)
    return plan


def deep_agents(agent: DeepAgent | Mapping[str, DeepAgent]) -> dict[str, DeepAgent]:
    agents = by_label("agent", agent, type(agent).__name__)
    for subject in agents.values():
        if not isinstance(subject, DeepAgent):
            raise TypeError(f"expected a deep agent, such as wq.deep.PDQN(), got {subject!r:.80}")
    return agents


def check_learning(agent: DeepAgent, num_envs: int, steps: int) -> None:
    if agent.replay_capacity < num_envs:
        raise ValueError(
            f"replay_capacity ({agent.replay_capacity}) is below num_envs ({num_envs})"
        )
    if agent.learning_starts > steps:
        warnings.warn(
            f"nothing will be learned: steps is {steps:,}, and the agent's learning_starts is "
            f"{agent.learning_starts:,}",
            stacklevel=4,
        )


def _tasks(env: Any, env_params: Any) -> dict[str, Task]:
    if isinstance(env, tuple) and len(env) == 2:
        raise TypeError("gymnax.make returns two things: pass them apart, as env and env_params")
    envs = by_label("task", env, "")
    params = _per_task("env_params", env_params, envs)
    with fixed_numerics():
        tasks = {label: make_task(given, params[label]) for label, given in envs.items()}
    return tasks if has_labels(env) else {task.name: task for task in tasks.values()}


def _per_task(name: str, given: Any, labels: Mapping[str, Any]) -> dict[str, Any]:
    """One value for all tasks, or a dict by their labels, in which None fills the gaps."""
    if not isinstance(given, dict):
        return dict.fromkeys(labels, given)
    for label in given.keys() - labels.keys():
        raise ValueError(f"{name} is a dict, but its key {label!r} labels no environment")
    return {label: given.get(label) for label in labels}


def _checked_cycle(agent: DeepAgent, num_envs: int) -> int:
    """The fewest steps in which every environment moves and an update is made."""
    fewer, more = sorted([num_envs, agent.steps_per_update])
    if more % fewer:
        raise ValueError(
            f"one of num_envs ({num_envs}) and steps_per_update ({agent.steps_per_update}) must "
            "be a multiple of the other"
        )
    return more


def _epoch_steps(
    steps: int, given: int | None, cycle: int, num_envs: int, tasks: Iterable[Task]
) -> int:
    lengths = {"steps": steps}
    if given is not None:
        lengths["epoch_steps"] = check_count("epoch_steps", given)
    for name, length in lengths.items():
        if length % cycle:
            raise ValueError(
                f"{name} must be a multiple of num_envs and steps_per_update, so of {cycle}; "
                f"got {length}"
            )
    if given is not None:
        check_whole_epochs(steps, lengths["epoch_steps"])
        return lengths["epoch_steps"]
    # Long enough, if it can be, that every epoch ends an episode.
    longest = num_envs * max(task.params.max_steps_in_episode for task in tasks)
    most = int(np.clip(steps // longest, 1, _DEFAULT_EPOCHS))
    return steps // max(count for count in range(1, most + 1) if steps // cycle % count == 0)


def _checked_observations(given: Any, tasks: Iterable[Task]) -> np.ndarray | None:
    if given is None:
        return None
    observations = np.asarray(given)
    for task in tasks:
        shape = () if task.spec.discrete else task.spec.observation_shape
        if not observations.ndim or not observations.size or observations.shape[1:] != shape:
            raise ValueError(
                f"track_observations must stack observations of shape {list(shape)}, "
                f"got shape {list(observations.shape)}"
            )
    return observations.astype(jax.dtypes.canonicalize_dtype(observations.dtype))


def _check_size(plan: Plan) -> None:
    actions = max(task.spec.num_actions for task in plan.tasks.values())
    # Some ten numbers for the epoch, and as many for each tracked posterior.
    numbers = 10 * (1 if plan.tracked is None else 1 + len(plan.tracked) * actions)
    if plan.runs * plan.epochs * numbers > MOST_RECORDED_NUMBERS:
        raise ValueError(
            f"this training would record about {plan.runs * plan.epochs * numbers:,} numbers; the "
            f"limit is {MOST_RECORDED_NUMBERS:,}. Raise epoch_steps, or track fewer observations"
        )
