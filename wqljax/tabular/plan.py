"""A sweep's arguments, checked and laid out before anything compiles."""

import dataclasses
import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from wqljax.checks import check_choice, check_count
from wqljax.engines.select import ENGINES
from wqljax.experiments.batching import group_settings
from wqljax.experiments.grid import MOST_RUNS, make_grid, make_seeds, with_settings
from wqljax.experiments.identity import describe, describe_for_resuming
from wqljax.experiments.layout import Layout, by_label, check_whole_epochs, has_labels
from wqljax.experiments.runner import fixed_numerics
from wqljax.mdps.model import FiniteMDP, check_task
from wqljax.tabular.agents.base import BuiltInAgent
from wqljax.tabular.protocol import Agent, check_protocol, check_shapes

SHORTEST_DEFAULT_EPOCH = 1_000
# Results take 12 bytes for each epoch of each run.
MOST_RECORDED_EPOCHS = 1_000_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Layout):
    agents: dict[str, Agent]
    tasks: dict[str, FiniteMDP]
    reset_each_epoch: bool
    greedy_return: bool
    posteriors: bool
    average_loss: bool
    # By number, but for a name that the tasks number differently.
    track_states: tuple[int | str, ...]
    # As the user asked. It is no part of the experiment, so runs of any engine count as done.
    engine: str | None = None

    def tracked_in(self, mdp: FiniteMDP) -> tuple[int, ...]:
        return tuple(_number_in(mdp, state) for state in self.track_states)

    def experiment(self) -> str:
        return self._described(describe)

    def experiment_for_resuming(self) -> str:
        """A user's agent stays the same after an edit elsewhere in its script, as to the seeds."""
        return self._described(describe_for_resuming)

    def _described(self, describe: Callable[[Any], Any]) -> str:
        options = ("steps", "epoch_steps", "reset_each_epoch", "greedy_return", "posteriors")
        # Named only when in use, so that a stored experiment without them is still recognised.
        extras = [name for name in ("average_loss", "track_states") if getattr(self, name)]
        return json.dumps(
            {
                "agents": describe(self.agents),
                "tasks": {label: mdp._describe() for label, mdp in self.tasks.items()},
                **describe(self.grid.given),
                "seeds": self.recorded_seeds,
                **{name: getattr(self, name) for name in (*options, *extras)},
            }
        )


def plan_sweep(
    agent: Agent | Mapping[str, Agent],
    mdp: FiniteMDP | Mapping[str, FiniteMDP],
    *,
    steps: int,
    epoch_steps: int | None,
    seeds: int | Iterable[int],
    grid: Mapping[str, Iterable[Any]] | None,
    settings: Iterable[Mapping[str, Any]] | None,
    reset_each_epoch: bool,
    greedy_return: bool,
    posteriors: bool,
    average_loss: bool = False,
    track_states: Iterable[int | str] | None = None,
    engine: str | None = None,
) -> Plan:
    if engine is not None:
        check_choice("engine", engine, ENGINES)
    agents = by_label("agent", agent, type(agent).__name__)
    tasks = by_label("task", mdp, getattr(mdp, "name", ""))
    for subject in agents.values():
        check_protocol(subject)
    for task in tasks.values():
        check_task(task)

    steps, epoch_steps = _checked_lengths(steps, epoch_steps, tasks.values())
    layout, seed_values = make_grid(grid, settings), make_seeds(seeds)
    tracked = _checked_states(track_states, tasks)
    _check_size(
        len(agents) * len(tasks) * len(layout.points) * len(seed_values),
        steps // epoch_steps,
        len(tracked) * max(task.num_actions for task in tasks.values()),
    )
    if average_loss:
        _check_unbroken(reset_each_epoch, tasks)

    variants = [with_settings(base, point) for base in agents.values() for point in layout.points]
    variants = [x.for_run_length(steps) if hasattr(x, "for_run_length") else x for x in variants]
    for task in tasks.values():
        for variant in variants:
            if hasattr(variant, "validate"):
                variant.validate(task.spec)
    if not reset_each_epoch:
        _warn_of_endless_episodes(variants, tasks.values())
    groups = group_settings(variants)
    with fixed_numerics():
        for spec, masked in dict.fromkeys((x.spec, not x.available.all()) for x in tasks.values()):
            for group in groups:
                check_shapes(group, spec, masked)

    return Plan(
        agents=agents,
        tasks=tasks,
        labelled=tuple(dim for dim, x in (("agent", agent), ("task", mdp)) if has_labels(x)),
        grid=layout,
        groups=groups,
        seeds=seed_values,
        steps=steps,
        epoch_steps=epoch_steps,
        reset_each_epoch=bool(reset_each_epoch),
        greedy_return=bool(greedy_return),
        posteriors=bool(posteriors),
        average_loss=bool(average_loss),
        track_states=tracked,
        engine=engine,
    )


def default_epoch_steps(horizon: int) -> int:
    return horizon * math.ceil(SHORTEST_DEFAULT_EPOCH / horizon)


def _checked_lengths(
    steps: int, epoch_steps: int | None, tasks: Iterable[FiniteMDP]
) -> tuple[int, int]:
    steps = check_count("steps", steps, maximum=2**53)
    if epoch_steps is None:
        epoch_steps = default_epoch_steps(max(task.horizon or 1 for task in tasks))
    epoch_steps = check_count("epoch_steps", epoch_steps, maximum=10**9)
    check_whole_epochs(steps, epoch_steps)
    return steps, epoch_steps


def _checked_states(states: Any, tasks: dict[str, FiniteMDP]) -> tuple[int | str, ...]:
    if states is None:
        return ()
    if isinstance(states, str) or not isinstance(states, Iterable):
        raise TypeError(f"track_states must be a list of states, like [0], got {states!r}")
    last = min(task.num_states for task in tasks.values()) - 1

    def checked(state: Any) -> int | str:
        if not isinstance(state, str) or not any(task.state_names for task in tasks.values()):
            return check_count("a tracked state", state, 0, last)
        numbers = {_number_in(task, state) for task in tasks.values()}
        return numbers.pop() if len(numbers) == 1 else str(state)

    return tuple(dict.fromkeys(map(checked, states)))


def _number_in(mdp: FiniteMDP, state: int | str) -> int:
    if isinstance(state, str):
        return mdp._names.state_number(state, f"state in {mdp.name}:")
    return state


def _check_unbroken(reset_each_epoch: bool, tasks: dict[str, FiniteMDP]) -> None:
    """A cut would drop the rewards that v* counts, and even the optimal policy would lose."""
    fixes = ["reset_each_epoch=False"] if reset_each_epoch else []
    if any(task.horizon is not None for task in tasks.values()):
        fixes.append("mdp.replace(horizon=None)")
    if fixes:
        raise ValueError(f"average_loss needs a run that is never cut: pass {' and '.join(fixes)}")


def _warn_of_endless_episodes(agents: list[Agent], tasks: Iterable[FiniteMDP]) -> None:
    if any(task.horizon is None and not task._outcomes.terminates.any() for task in tasks):
        effects = (agent._without_episodes() for agent in agents if isinstance(agent, BuiltInAgent))
        for effect in filter(None, dict.fromkeys(effects)):
            warnings.warn(f"no episode ever ends, so {effect}", stacklevel=4)


def _check_size(runs: int, epochs: int, tracked_pairs: int) -> None:
    if runs > MOST_RUNS:
        raise ValueError(f"this sweep has {runs:,} runs; the limit is {MOST_RUNS:,}")
    recorded = runs * epochs
    if recorded > MOST_RECORDED_EPOCHS:
        raise ValueError(
            f"this sweep would record {recorded:,} epochs over all runs; the limit is "
            f"{MOST_RECORDED_EPOCHS:,}. Raise epoch_steps"
        )
    if recorded * tracked_pairs > MOST_RECORDED_EPOCHS:
        raise ValueError(
            f"this sweep would record {recorded * tracked_pairs:,} tracked posteriors; the limit "
            f"is {MOST_RECORDED_EPOCHS:,}. Track fewer states, or raise epoch_steps"
        )
