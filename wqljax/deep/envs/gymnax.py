"""gymnax environments."""

import dataclasses
import functools
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax import Array

from wqljax.deep.envs.base import DeviceTask, TimeStep
from wqljax.deep.spec import Spec, as_array, spec_of
from wqljax.environments import gymnax, spaces
from wqljax.experiments.identity import differences


@dataclasses.dataclass(frozen=True, kw_only=True)
class GymnaxTask(DeviceTask):
    source: gymnax.Source
    # The environment as it was read before masks, `start` and the bounds of parts, if that differs.
    earlier: "GymnaxTask | None" = None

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
        seen, final = jax.tree.map(self.spec.from_zero, (step.observation, step.final_observation))
        ended, masks = step.terminated | step.truncated, (step.action_mask, step.final_action_mask)
        return state, TimeStep(
            seen, final, step.reward, step.terminated, step.reward, ended, *masks
        )


def make_task(env: Any, params: Any = None) -> GymnaxTask | None:
    if (source := gymnax.find(env, params)) is None:
        return None
    spec, earlier = _spec(source), _earlier_spec(source)
    task = functools.partial(
        GymnaxTask, name=source.name, max_episode_steps=source.max_episode_steps
    )
    if spec == earlier:
        return task(spec=spec, record=source.record, source=source)
    # These entries keep the runs from passing for those that read the environment the earlier way.
    added = {name: getattr(spec, name) for name in ("masked", "observation_start", "action_start")}
    added["with_bounds"] = dataclasses.replace(earlier, **added) != spec
    record = json.loads(source.record) | {name: value for name, value in added.items() if value}
    plain = dataclasses.replace(source, mask_from=None, action_start=0)
    return task(
        spec=spec,
        record=json.dumps(record),
        source=source,
        earlier=task(spec=earlier, record=source.record, source=plain),
    )


def as_stored(task: GymnaxTask, stored: list[dict[str, Any]], folder: Path) -> GymnaxTask:
    """The task, or its earlier reading if a folder's `stored` tasks were described by that."""
    records = [{name: x for name, x in each.items() if name != "best_return"} for each in stored]
    if not task.earlier or all(differences(x, json.loads(task.earlier.record)) for x in records):
        return task
    if task.spec.action_start:
        raise FileExistsError(
            f"the runs in {folder} began {_earlier_reading(task)}. Their results are wrong, so "
            "they cannot be resumed. Train again in another folder"
        )
    warnings.warn(
        f"the runs in {folder} began {_earlier_reading(task)}. All runs in that folder go on in "
        "the same way, new ones too. To train without that fault, choose another folder",
        stacklevel=4,
    )
    return task.earlier


def as_trained(task: GymnaxTask, trained: Spec) -> GymnaxTask:
    """The task, or its earlier reading if a policy with the spec `trained` learned from that."""

    def is_plain(spec: Spec) -> bool:
        # A policy has its own bounds, so those change no evaluation.
        return not (spec.masked or spec.observation_start or spec.action_start)

    if not task.earlier or is_plain(task.spec) or not is_plain(trained):
        return task
    warnings.warn(
        f"this policy was trained {_earlier_reading(task)}. It is evaluated in the same way",
        stacklevel=3,
    )
    return task.earlier


def _earlier_reading(task: GymnaxTask) -> str:
    spec, count = task.spec, task.spec.num_actions
    faults = {
        f"on the wrong actions, 0 to {count - 1} in place of {spec.action_start} to "
        f"{spec.action_start + count - 1}": spec.action_start,
        "without the action mask": spec.masked,
        "without subtracting the observation space's start": spec.observation_start,
        "without the observation's bounds": "with_bounds" in json.loads(task.record),
    }
    return f"{' and '.join(text for text, holds in faults.items() if holds)} (on {task.name})"


def _earlier_spec(source: gymnax.Source) -> Spec:
    space, count = source.observation_space, source.num_actions
    if spaces.is_discrete(space):
        return Spec(observation_shape=(int(space.n),), num_actions=count, discrete=True)
    shape = jax.eval_shape(as_array, source.observation_shapes).shape
    has_bounds = hasattr(space, "low") and tuple(space.shape) == shape
    bounds = {"low": space.low, "high": space.high} if has_bounds else {}
    return Spec(observation_shape=shape, num_actions=count, **bounds)


def _spec(source: gymnax.Source) -> Spec:
    """gymnax does not check its spaces, so the observation's own shape counts."""
    space, actions, masked = source.observation_space, source.action_space, source.masked
    if spaces.is_discrete(space) or _describes(space, source.observation_shapes):
        return spec_of(space, actions, masked, name=source.name)
    return Spec(
        observation_shape=jax.eval_shape(as_array, source.observation_shapes).shape,
        num_actions=source.num_actions,
        masked=masked,
        action_start=source.action_start,
    )


def _describes(space: Any, observation: Any) -> bool:
    """Whether the observation has the space's parts, so that their bounds are its own."""
    try:
        declared = {part.path: part.shape for part in spaces.parts_of(space)}
    except spaces.UnsupportedSpaceError as error:
        # Gymnasium's are refused by `spec_of`. A space of the user's own making gives no bounds.
        return type(error.space).__module__.startswith(("gymnasium.", "minigrid."))
    return declared == {
        tuple(getattr(x, "key", getattr(x, "idx", None)) for x in path): leaf.shape
        for path, leaf in jax.tree.leaves_with_path(observation)
    }
