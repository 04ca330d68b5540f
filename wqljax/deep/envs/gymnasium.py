"""Gymnasium environments, which run on the host."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from wqljax.deep.envs.base import FrameStack, HostEnvs, HostTask, TimeStep
from wqljax.deep.spec import spec_of
from wqljax.environments import spaces
from wqljax.environments.gymnasium import Source, find
from wqljax.environments.gymnasium_steps import Envs

# Without a time limit, a greedy policy may walk into a wall for ever.
LONGEST_EVALUATION_EPISODE = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class GymnasiumTask(HostTask):
    source: Source

    @contextlib.contextmanager
    def open(self, count: int, random: np.random.Generator) -> Iterator[HostEnvs]:
        # Some simulators take only a signed 32-bit seed.
        with self.source.open(random.choice(2**31, count, replace=False).tolist()) as envs:
            yield GymnasiumEnvs(envs, spaces.converter(self.source.observation_space))


class GymnasiumEnvs:
    def __init__(self, envs: Envs, convert: Callable[[Any], np.ndarray]) -> None:
        self._envs, self._convert = envs, convert

    def reset(self) -> tuple[np.ndarray, np.ndarray | None]:
        observations, masks = self._envs.reset()
        return self._stacks(observations), masks

    def send(self, actions: np.ndarray) -> None:
        """The step waits for `receive`, so that the device can learn during it."""
        self._actions = actions

    def receive(self) -> TimeStep:
        step = self._envs.step(self._actions)
        stacks = self._stacks(step.observations)
        is_same = step.final_observations is step.observations
        return TimeStep(
            observation=stacks,
            final_observation=stacks if is_same else self._stacks(step.final_observations),
            reward=step.rewards,
            terminated=step.terminated,
            score=step.rewards,
            ended=step.ended,
            action_mask=step.masks,
            final_action_mask=step.final_masks,
            resetting=step.resetting,
        )

    def _stacks(self, observations: Sequence[Any]) -> np.ndarray:
        return np.array([self._convert(x) for x in observations])[:, None]


def make_task(env: Any, params: Any = None) -> GymnasiumTask | None:
    if (source := find(env, params)) is None:
        return None
    space = source.observation_space
    spec = spec_of(space, source.action_space, source.masked, name=source.name)
    shape = () if spec.discrete else spec.observation_shape
    return GymnasiumTask(
        name=source.name,
        spec=spec,
        record=json.dumps(source.record),
        frames=FrameStack(shape, spaces.stored_dtype(space).str),
        num_envs=source.num_envs,
        max_episode_steps=source.max_episode_steps,
        evaluation_cutoff=None if source.max_episode_steps else LONGEST_EVALUATION_EPISODE,
        has_window=source.has_window,
        source=source,
    )
