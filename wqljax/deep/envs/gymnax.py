"""A gymnax environment as the loop sees it, and whole episodes played in it."""

import dataclasses
import inspect
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.rng import step_keys
from wqljax.deep.spec import Spec, as_array
from wqljax.experiments.identity import describe_for_resuming

_NEEDED = ("reset", "step", "action_space", "observation_space")


@dataclasses.dataclass(frozen=True)
class Task:
    """An environment, or a function from a key to one, with its parameters.

    The parameters are compiled in as constants, so XLA drops the branches that they turn off.
    """

    source: Any
    params: Any = dataclasses.field(compare=False)
    name: str
    spec: Spec
    # JSON of what the environment is made of. Tasks that agree in it share compiled code.
    record: str

    def instance(self, key: Array) -> Any:
        return self.source(key) if _is_factory(self.source) else self.source


def make_task(env: Any, params: Any = None) -> Task:
    """Check an environment without running it."""
    sample = env(jax.random.key(0)) if _is_factory(env) else env
    if inspect.isclass(env) or not all(hasattr(sample, name) for name in _NEEDED):
        raise TypeError(
            "expected a gymnax environment, or a function from a key to one, as in "
            f"`env, env_params = gymnax.make(name)`; got {sample!r:.80}"
        )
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
        "env": describe_for_resuming(_parts(sample)),
        "params": describe_for_resuming(_parts(params)),
    }
    record["one_per_seed"] = _is_factory(env)
    return Task(env, params, name, _spec(sample, params, int(actions.n)), json.dumps(record))


def play(
    env: Any, params: Any, policy: Callable[[Array, Any], Array], key: Array, episodes: int
) -> Array:
    """The undiscounted returns [episodes] of `policy(key, observation)`, each to its end."""

    def step(keys: Array, observation: Any, state: Any, time: Array) -> tuple[Any, ...]:
        policy_key, step_key = step_keys(keys[1], time), step_keys(keys[2], time)
        return env.step(step_key, state, policy(policy_key, observation), params)

    def unfinished(carry: tuple[Any, ...]) -> Array:
        time, *_, ended = carry
        return ~ended.all() & (time < params.max_steps_in_episode)

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        time, observations, states, returns, ended = carry
        observations, states, rewards, terminated, truncated, _ = jax.vmap(step, (0, 0, 0, None))(
            keys, observations, states, time
        )
        returns += jnp.where(ended, 0, rewards.reshape(episodes))
        ends = jnp.logical_or(terminated, truncated).reshape(episodes)
        return time + 1, observations, states, returns, ended | ends

    keys = jax.random.split(key, (episodes, 3))
    starts = jax.vmap(lambda key: env.reset(key, params))(keys[:, 0])
    carry = (jnp.int32(0), *starts, jnp.zeros(episodes), jnp.zeros(episodes, bool))
    return lax.while_loop(unfinished, advance, carry)[3]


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


def _parts(thing: Any) -> Any:
    """An environment's or its parameters' attributes, private and wrapped ones included.

    gymnax's own classes go by name alone, so that upgrading it does not orphan a checkpoint.
    """
    if not (hasattr(thing, "step") or hasattr(thing, "max_steps_in_episode")):
        return thing
    kind = type(thing)
    is_gymnax = kind.__module__.partition(".")[0] == "gymnax"
    attributes = {name.lstrip("_"): _parts(value) for name, value in vars(thing).items()}
    return {"class": kind.__qualname__ if is_gymnax else kind} | attributes
