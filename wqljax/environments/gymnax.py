"""gymnax environments: recognising one, recording its identity, and stepping it."""

import dataclasses
import inspect
import json
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.checks import unknown_name
from wqljax.environments.spaces import MASK_KEY, count_actions, start_of
from wqljax.experiments.identity import describe_for_resuming

_METHODS = ("reset", "step", "action_space", "observation_space")
_PREFIX = "gymnax:"
# gymnax's other ids, such as CartPole-v1, are Gymnasium's too.
_OWN_ENDINGS = ("-bsuite", "-misc", "-minatar")


class Step(NamedTuple):
    """The outcome of one step. The observations are the environment's own."""

    # After the end of an episode, the first observation of the next.
    observation: Any
    # What the action led to, or None if the environment does not say.
    final_observation: Any
    reward: Array
    terminated: Array
    truncated: Array
    # The legal actions at each of the two observations, or None without a mask.
    action_mask: Any
    final_action_mask: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """An environment with its parameters. Equal sources share compiled code.

    Attributes:
        env: an environment, or a function from a key to one.
        params: they are compiled in as constants, so XLA drops the branches that they turn off.
        record: JSON of all that defines the environment.
        mask_from: "observation", "info", or None if there is no action mask.
        observation_shapes: of what `reset` returns, which need not match the declared space.
    """

    name: str
    env: Any
    params: Any = dataclasses.field(compare=False)
    record: str
    observation_space: Any = dataclasses.field(compare=False)
    action_space: Any = dataclasses.field(compare=False)
    observation_shapes: Any = dataclasses.field(compare=False)
    num_actions: int
    action_start: int
    mask_from: str | None
    max_episode_steps: int

    @property
    def masked(self) -> bool:
        return self.mask_from is not None

    def instance(self, key: Array) -> "Env":
        """The environment of one run."""
        return Env(self, self.env(key) if _is_factory(self.env) else self.env)


class Env(NamedTuple):
    """Its actions count from 0, and it resets within the step that ends an episode."""

    source: Source
    env: Any

    def reset(self, key: Array) -> tuple[Any, Any, Any]:
        """The state, the first observation, and its action mask or None."""
        observation, state = self.env.reset(key, self.source.params)
        if self.source.mask_from == "info":
            return state, observation, self._first_mask(state)
        return state, observation, self._mask_in(observation)

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Step]:
        source = self.source
        action = action + source.action_start if source.action_start else action
        observation, state, reward, terminated, truncated, info = self.env.step(
            key, state, action, source.params
        )
        reward = jnp.float32(reward).reshape(())
        terminated, truncated = (jnp.bool(x).reshape(()) for x in (terminated, truncated))
        final = info.get("final_observation")
        if source.mask_from == "info":
            # After an automatic reset, `info` still belongs to the final state.
            final_mask = self._mask_in(info)
            mask = jnp.where(terminated | truncated, self._first_mask(state), final_mask)
        else:
            mask, final_mask = self._mask_in(observation), self._mask_in(final)
        final_mask = filled_if_terminal(final_mask, terminated)
        return state, Step(observation, final, reward, terminated, truncated, mask, final_mask)

    def _mask_in(self, holder: Any) -> Any:
        if holder is None or not self.source.masked:
            return None
        return _as_mask(holder[MASK_KEY], self.source)

    def _first_mask(self, state: Any) -> Array:
        """`reset` gives no info, so only the environment's own method knows this mask."""
        if not _has_mask_method(self.env):
            return jnp.ones(self.source.num_actions, bool)
        method = getattr(self.env, MASK_KEY)
        # gymnax's wrappers pass the method on, and some keep the inner state in one of their own.
        while getattr(method, "__self__", self.env) is not self.env and hasattr(state, "env_state"):
            state = state.env_state
        return _as_mask(method(state, self.source.params), self.source)


def find(env: Any, params: Any = None) -> Source | None:
    """Check a gymnax environment, or a `lambda key: env`, without running it. None for others."""
    if inspect.isclass(env):
        return None
    try:
        sample = env(jax.random.key(0)) if _is_factory(env) else env
    except Exception as error:
        error.add_note(
            "A function of one argument is given a JAX key, and must return a gymnax environment. "
            "Only wq.sweep takes a function from a seed to a FiniteMDP."
        )
        raise
    # Gymnasium's spaces are attributes, and gymnax's are methods.
    if not all(callable(getattr(sample, name, None)) for name in _METHODS):
        return None
    name = str(getattr(sample, "name", type(sample).__name__))
    params = sample.default_params if params is None else params
    if not hasattr(params, "max_steps_in_episode"):
        raise TypeError(f"expected {name}'s EnvParams as env_params, got {params!r:.80}")
    actions = sample.action_space(params)
    num_actions = count_actions(actions, name)
    if _is_factory(env):
        _check_traceable(env)
    observation, info = _shapes(sample, params, name)
    holders = {"observation": observation, "info": info}
    masks = [where for where, x in holders.items() if isinstance(x, Mapping) and MASK_KEY in x]
    record = {
        "env": describe_for_resuming(_attributes(sample)),
        "params": describe_for_resuming(_attributes(params)),
        "one_per_seed": _is_factory(env),
    }
    if masks == ["info"] and not _has_mask_method(sample):
        warnings.warn(
            f"{name} gives its action mask in the step's info, and gymnax's reset has no info. So "
            "every action counts as legal at the first step of an episode. To mask that step too, "
            "give the environment a method action_mask(state, params), or put the mask in a dict "
            "observation under 'action_mask'",
            stacklevel=2,
        )
    return Source(
        name=name,
        env=env,
        params=params,
        record=json.dumps(record),
        observation_space=sample.observation_space(params),
        action_space=actions,
        observation_shapes=observation,
        num_actions=num_actions,
        action_start=start_of(actions),
        mask_from=masks[0] if masks else None,
        max_episode_steps=np.asarray(params.max_steps_in_episode).item(),
    )


def filled_if_terminal(mask: Any, terminated: Array) -> Any:
    """A terminal state may have no legal action, and a maximum over none is not finite."""
    return None if mask is None else mask | (terminated & ~mask.any())


def is_gymnax_pair(given: Any) -> bool:
    """Whether it is what `gymnax.make` returns."""
    return type(given) is tuple and len(given) == 2 and hasattr(given[1], "max_steps_in_episode")


def gymnax_id(name: str) -> str | None:
    """The gymnax id that `name` spells in any letter case, with or without its last part."""
    name, is_prefixed = name.removeprefix(_PREFIX), name.startswith(_PREFIX)
    if ":" in name:
        return None
    import gymnax

    for spelling in (str.lower, lambda full: full.lower().rpartition("-")[0]):
        for full in gymnax.registered_envs:
            if spelling(full) == name.lower():
                return full
    if is_prefixed:
        raise ValueError(unknown_name("gymnax environment", name, gymnax.registered_envs))
    return None


def explicit_gymnax_id(name: str) -> str | None:
    """The same, but only if a prefix or an ending shows that `name` is not Gymnasium's."""
    has_ending = ":" not in name and name.lower().endswith(_OWN_ENDINGS)
    if has_ending or name.startswith(_PREFIX):
        return gymnax_id(_PREFIX + name.removeprefix(_PREFIX))
    return None


def _is_factory(env: Any) -> bool:
    return callable(env) and not hasattr(env, "step")


def _has_mask_method(env: Any) -> bool:
    return callable(getattr(env, MASK_KEY, None))


def _as_mask(mask: Any, source: Source) -> Array:
    mask = jnp.asarray(mask)
    if math.prod(mask.shape) != source.num_actions:
        raise ValueError(
            f"{source.name}'s action mask has shape {list(mask.shape)}, and it needs one entry for "
            f"each of the {source.num_actions} actions"
        )
    # A weakly typed mask would make a training compile again for its second epoch.
    return jnp.asarray(mask.ravel() != 0, bool)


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


def _shapes(env: Any, params: Any, name: str) -> tuple[Any, Any]:
    """Of the first observation, and of the action mask in a step's info."""

    def first_step(key: Array, action: Array) -> tuple[Any, Any]:
        observation, state = env.reset(key, params)
        outcome = env.step(key, state, action, params)
        if len(outcome) != 6:
            raise ValueError(
                f"{name}'s step returns {len(outcome)} values. gymnax 0.x returned five, with one "
                "`done`, which cannot tell a terminal state from a time limit. Return gymnax 1.x's "
                "(observation, state, reward, terminated, truncated, info), with the observation "
                "before any reset in info['final_observation'], and remove any LegacyStepAPIWrapper"
            )
        return observation, {x: outcome[-1][x] for x in outcome[-1] if x == MASK_KEY}

    return jax.eval_shape(first_step, jax.random.key(0), np.int32(0))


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
