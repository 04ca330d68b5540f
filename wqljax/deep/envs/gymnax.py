"""gymnax environments."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import Array

from wqljax.deep.envs.base import DeviceTask, TimeStep
from wqljax.deep.spec import Spec, as_array, spec_of
from wqljax.environments import gymnax, spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class GymnaxTask(DeviceTask):
    source: gymnax.Source

    def instance(self, key: Array) -> "GymnaxEnv":
        return GymnaxEnv(self.source.instance(key), self.spec)


class GymnaxEnv(NamedTuple):
    env: gymnax.Env
    spec: Spec

    def reset(self, key: Array) -> tuple[Any, Any, Any]:
        state, observation, mask = self.env.reset(key)
        return state, self.spec.from_zero(observation), mask

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, TimeStep]:
        state, step = self.env.step(key, state, action)
        # Evaluation can do without the final observation, so it may be None.
        seen = jax.tree.map(self.spec.from_zero, (step.observation, step.final_observation))
        ended, masks = step.terminated | step.truncated, (step.action_mask, step.final_action_mask)
        return state, TimeStep(*seen, step.reward, step.terminated, step.reward, ended, *masks)


def make_task(env: Any, params: Any = None) -> GymnaxTask | None:
    if (source := gymnax.find(env, params)) is None:
        return None
    return GymnaxTask(
        name=source.name,
        spec=_spec(source),
        record=source.record,
        max_episode_steps=source.max_episode_steps,
        source=source,
    )


def _spec(source: gymnax.Source) -> Spec:
    """gymnax does not check its spaces, so the observation's own shape counts."""
    space, actions, masked = source.observation_space, source.action_space, source.masked
    if spaces.is_discrete(space):
        return spec_of(space, actions, masked, name=source.name)
    shape = jax.eval_shape(as_array, source.observation_shapes).shape
    if _is_known(space):
        declared = spec_of(space, actions, masked, name=source.name)
        if declared.observation_shape == shape:
            return declared
    return Spec(
        observation_shape=shape,
        num_actions=source.num_actions,
        masked=masked,
        action_start=source.action_start,
    )


def _is_known(space: Any) -> bool:
    """False for a space of the user's own making, which gives no bounds."""
    try:
        spaces.parts_of(space)
    except spaces.UnsupportedSpaceError as error:
        return type(error.space).__module__.startswith(("gymnasium.", "minigrid."))
    return True
