"""An Atari training's arguments, checked and laid out before anything compiles."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from wqljax.checks import check_count, check_number
from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.atari.evaluation import EPISODES, EPSILON, check_game
from wqljax.deep.envs.atari import FRAMES_PER_STEP, Game
from wqljax.deep.plan import check_learning, deep_agents
from wqljax.experiments.batching import Group, group_settings
from wqljax.experiments.grid import make_grid, make_seeds, with_settings
from wqljax.experiments.identity import describe_for_resuming
from wqljax.experiments.layout import Layout, has_labels

_EPOCH_STEPS = 250_000
MOST_TRAININGS, MOST_ENVS, MOST_EPOCHS, MOST_STEPS = 1_000, 1_024, 10_000, 2_000_000_000
_OPTIONS = ("steps", "epoch_steps", "num_envs", "eval_episodes", "eval_steps", "eval_epsilon")


class Member(NamedTuple):
    """One of the runs."""

    number: int
    group: Group
    position: int
    seed: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Layout):
    game: Game
    # The agent at each of the groups' positions.
    variants: list[DeepAgent]
    num_envs: int
    eval_episodes: int
    eval_steps: int
    eval_epsilon: float

    def members(self) -> list[Member]:
        """In the order group, setting, seed."""
        runs = [(g, int(p), int(s)) for g in self.groups for p in g.positions for s in self.seeds]
        return [Member(number, *run) for number, run in enumerate(runs)]

    def capacity(self, agent: DeepAgent) -> int:
        """The replay need not outgrow the run. Resets take slots too, hence the margin."""
        return min(agent.replay_capacity, 2 * (self.steps + self.num_envs))

    def experiment(self) -> str:
        return json.dumps(
            {
                "agents": describe_for_resuming(self.agents),
                "tasks": {self.game.name: {"atari": dataclasses.asdict(self.game)}},
                **describe_for_resuming(self.grid.given),
                "seeds": self.recorded_seeds,
                **{name: getattr(self, name) for name in _OPTIONS},
            }
        )


def plan_training(
    agent: DeepAgent | Mapping[str, DeepAgent],
    game: Game,
    *,
    steps: int,
    epoch_steps: int | None = None,
    seeds: int | Iterable[int] = 1,
    grid: Mapping[str, Iterable[Any]] | None = None,
    num_envs: int = 1,
    eval_episodes: int = EPISODES,
    eval_steps: int = 0,
    eval_epsilon: float = EPSILON,
) -> Plan:
    check_game(game)
    agents, layout, seed_values = deep_agents(agent), make_grid(grid, None), make_seeds(seeds)
    if (runs := len(agents) * len(layout.points) * len(seed_values)) > MOST_TRAININGS:
        raise ValueError(f"this would be {runs:,} trainings; the limit is {MOST_TRAININGS:,}")
    steps = check_count("steps", steps, 1, MOST_STEPS)
    num_envs = check_count("num_envs", num_envs, 1, MOST_ENVS)
    eval_episodes = check_count("eval_episodes", eval_episodes, 0, 2**16)
    eval_steps = check_count("eval_steps", eval_steps, 0)
    if eval_steps and not eval_episodes:
        raise ValueError("eval_steps needs eval_episodes of at least 1")
    check_number("eval_epsilon", eval_epsilon, 0, 1)
    variants = [with_settings(base, point) for base in agents.values() for point in layout.points]
    for variant in variants:
        check_learning(variant, num_envs, steps)
        if variant.encoding != "raw":
            raise ValueError(f"on Atari the encoding must be 'raw', got {variant.encoding!r}")
    return Plan(
        agents=agents,
        tasks={game.name: game},
        labelled=("agent",) if has_labels(agent) else (),
        grid=layout,
        groups=group_settings(variants),
        seeds=seed_values,
        steps=steps,
        epoch_steps=_epoch_steps(steps, epoch_steps, num_envs),
        game=game,
        variants=variants,
        num_envs=num_envs,
        eval_episodes=eval_episodes,
        eval_steps=eval_steps,
        eval_epsilon=float(eval_epsilon),
    )


def length_text(steps: int) -> str:
    return f"{FRAMES_PER_STEP * steps:,} frames ({steps:,} steps)"


def _epoch_steps(steps: int, given: int | None, num_envs: int) -> int:
    length = min(steps, _EPOCH_STEPS) if given is None else check_count("epoch_steps", given)
    if steps % length:
        raise ValueError(
            f"{length_text(steps)} do not fill whole epochs of {length_text(length)}; change the "
            "length of the run or of an epoch"
        )
    if length < num_envs:
        raise ValueError(f"an epoch of {length:,} steps is shorter than num_envs ({num_envs:,})")
    if steps // length > MOST_EPOCHS:
        raise ValueError(
            f"this would be {steps // length:,} epochs; the limit is {MOST_EPOCHS:,}. "
            "Raise epoch_steps"
        )
    return length
