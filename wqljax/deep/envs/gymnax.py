"""gymnax environments."""

import dataclasses
import inspect
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.deep.envs.base import DeviceTask, TimeStep
from wqljax.deep.spec import Spec, as_array
from wqljax.experiments.identity import describe_for_resuming

_METHODS = ("reset", "step", "action_space", "observation_space")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GymnaxTask(DeviceTask):
    # An environment, or a function from a key to one.
    env: Any
    # They are compiled in as constants, so XLA drops the branches that they turn off.
    params: Any = dataclasses.field(compare=False)

    def instance(self, key: Array) -> "GymnaxEnv":
        return GymnaxEnv(self.env(key) if _is_factory(self.env) else self.env, self.params)


class GymnaxEnv(NamedTuple):
    env: Any
    params: Any

    def reset(self, key: Array) -> tuple[Any, Any, Any]:
        observation, state = self.env.reset(key, self.params)
        return state, observation, None

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, TimeStep]:
        observation, state, reward, terminated, truncated, info = self.env.step(
            key, state, action, self.params
        )
        reward, terminated = jnp.float32(reward).reshape(()), jnp.bool(terminated).reshape(())
        ended = terminated | jnp.bool(truncated).reshape(())
        # Evaluation can do without it.
        final = info.get("final_observation")
        return state, TimeStep(observation, final, reward, terminated, reward, ended)


def make_task(env: Any, params: Any = None) -> GymnaxTask | None:
    sample = env(jax.random.key(0)) if _is_factory(env) else env
    if inspect.isclass(env) or not all(hasattr(sample, name) for name in _METHODS):
        return None
    name = str(getattr(sample, "name", type(sample).__name__))
    params = sample.default_params if params is None else params
    if not hasattr(params, "max_steps_in_episode"):
        raise TypeError(f"expected {name}'s EnvParams as env_params, got {params!r:.80}")
    actions = sample.action_space(params)
    if not hasattr(actions, "n"):
        raise ValueError(
            f"{name} has a {type(actions).__name__} action space, and these agents need discrete "
            "actions: a continuous or compound space is not supported"
        )
    if _is_factory(env):
        _check_traceable(env)
    record = {
        "env": describe_for_resuming(_attributes(sample)),
        "params": describe_for_resuming(_attributes(params)),
    }
    record["one_per_seed"] = _is_factory(env)
    return GymnaxTask(
        name=name,
        spec=_spec(sample, params, int(actions.n)),
        record=json.dumps(record),
        max_episode_steps=np.asarray(params.max_steps_in_episode).item(),
        env=env,
        params=params,
    )


def _is_factory(env: Any) -> bool:
    return callable(env) and not hasattr(env, "step")


def _check_traceable(factory: Callable[[Array], Any]) -> None:
    def build(key: Array) -> None:
        factory(key)

    try:
        jax.eval_shape(build, jax.random.key(0))
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "the function that makes the environment is traced, so it may use its key only "
            f"through JAX: {str(error).splitlines()[0]}"
        ) from error


def _spec(env: Any, params: Any, num_actions: int) -> Spec:
    space = env.observation_space(params)
    if hasattr(space, "n"):
        return Spec(observation_shape=(int(space.n),), num_actions=num_actions, discrete=True)
    first = jax.eval_shape(lambda key: as_array(env.reset(key, params)[0]), jax.random.key(0))
    has_bounds = hasattr(space, "low") and tuple(space.shape) == first.shape
    bounds = {"low": space.low, "high": space.high} if has_bounds else {}
    return Spec(observation_shape=first.shape, num_actions=num_actions, **bounds)


def _attributes(thing: Any) -> Any:
    """An environment's or its parameters' attributes, private and wrapped ones included.

    gymnax's own classes are recorded by name alone, so that a checkpoint survives an upgrade.
    """
    if not (hasattr(thing, "step") or hasattr(thing, "max_steps_in_episode")):
        return thing
    kind = type(thing)
    is_gymnax = kind.__module__.partition(".")[0] == "gymnax"
    attributes = {name.lstrip("_"): _attributes(value) for name, value in vars(thing).items()}
    return {"class": kind.__qualname__ if is_gymnax else kind} | attributes
