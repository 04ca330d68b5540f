"""The inputs of a deep agent: the environment's spaces, transitions, and encoded observations.

The encodings `Bits` and `OneHot` are lossless. They make the replay buffer smaller and faster.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.checks import check_count, is_traced
from wqljax.environments import spaces
from wqljax.pytrees import frozen, static

# What an observation must hold, for each encoding to be lossless.
ENCODING_REQUIREMENTS = {
    "raw": "a value within its Discrete space",
    "binary": "only 0s and 1s",
    "one_hot": "0s and at most one 1",
}
# gymnax writes "unbounded" as the largest float32.
_LARGEST_BOUND = 1e30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The observation space and the number of actions.

    Attributes:
        observation_shape: the shape of one observation.
        low, high: the features' bounds, each a number or an array. They are stored as flat tuples.
        discrete: an observation is one integer, which the network sees as a one-hot vector.
            `observation_shape` is then (the number of values,).
        masked: the environment gives an action mask with each observation.
        observation_start, action_start: the first value of each Discrete space. An agent's methods
            count from 0, and `Policy` uses the environment's own numbers.
    """

    observation_shape: tuple[int, ...]
    num_actions: int
    low: Any = -np.inf
    high: Any = np.inf
    discrete: bool = False
    masked: bool = False
    observation_start: int = 0
    action_start: int = 0

    def __post_init__(self) -> None:
        shape = tuple(check_count("an observation's size", n) for n in self.observation_shape)
        low, high = (0, 1) if self.discrete else (self.low, self.high)
        self.__dict__.update(
            observation_shape=shape,
            num_actions=check_count("num_actions", self.num_actions),
            low=_flat_bounds(low, shape),
            high=_flat_bounds(high, shape),
        )

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """`low` and `high` as flat arrays, of length 1 where all features share a bound."""
        return np.array(self.low, np.float32), np.array(self.high, np.float32)

    def from_zero(self, observation: Any) -> Any:
        """The environment's observation, with a Discrete one counted from 0."""
        return observation - self.observation_start if self.observation_start else observation

    def check_discrete(self, observation: Any) -> None:
        """JAX would take a number outside a Discrete space for another observation."""
        if not self.discrete or is_traced(observation) or np.ndim(observation):
            return
        value, first = np.asarray(observation).item(), self.observation_start
        last = first + self.observation_shape[0] - 1
        if value not in range(first, last + 1):
            raise ValueError(
                f"observation must be one integer from {first} to {last}, got {value!r}"
            )

    def rescaled(self, observations: Any) -> Any:
        """Map each feature that has two finite bounds onto [-1, 1], in a batch of observations."""
        low, high = self.bounds()
        is_bounded = np.isfinite(low) & np.isfinite(high) & (low < high)
        low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
        flat = observations.reshape(len(observations), -1)
        return ((flat - (low + high) / 2) * (2 / (high - low))).reshape(observations.shape)


def spec_of(
    observation_space: Any, action_space: Any, masked: bool, *, name: str = "the environment"
) -> Spec:
    """From gymnax's or Gymnasium's spaces. `spaces.converter` gives the matching arrays."""
    fields: dict[str, Any] = {
        "num_actions": spaces.count_actions(action_space, name),
        "action_start": spaces.start_of(action_space),
        "masked": bool(masked),
    }
    if spaces.is_discrete(observation_space):
        shape, start = (int(observation_space.n),), spaces.start_of(observation_space)
        return Spec(observation_shape=shape, discrete=True, observation_start=start, **fields)
    parts = spaces.parts_of(observation_space, name)
    if not parts:
        raise ValueError(f"{name}'s observation space is empty")
    if not spaces.is_compound(observation_space):
        (part,) = parts
        return Spec(observation_shape=part.shape, low=part.low, high=part.high, **fields)
    low, high = (
        np.concatenate([np.resize(_flat_bounds(getattr(x, side), x.shape), x.size) for x in parts])
        for side in ("low", "high")
    )
    return Spec(observation_shape=low.shape, low=low, high=high, **fields)


class _Transitions(NamedTuple):
    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    terminated: Any


_OPTIONAL_FIELDS = ("discount", "weight", "next_action_mask")


@jax.tree_util.register_pytree_with_keys_class
class Batch(_Transitions):
    """Transitions along a leading axis.

    It is a tuple of its first five attributes, because programs unpack it. The others are keywords.

    Attributes:
        next_observation: the observation that the action led to, before any reset. In an n-step
            transition it is the last one, and `reward` is the discounted sum on the way.
        terminated: whether the next state is terminal. It is False after a truncation by a time
            limit, so that the target still bootstraps.
        discount: γⁿ for a transition of n steps, or None if all have one step.
        weight: each transition's importance weight in the loss, or None if all are 1.
        next_action_mask: the legal actions at `next_observation`, or None if all are legal.
    """

    discount: Any
    weight: Any
    next_action_mask: Any

    def __new__(
        cls,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        *,
        discount: Any = None,
        weight: Any = None,
        next_action_mask: Any = None,
    ) -> Self:
        batch = super().__new__(cls, observation, action, reward, next_observation, terminated)
        batch.discount, batch.weight, batch.next_action_mask = discount, weight, next_action_mask
        return batch

    @classmethod
    def _make(cls, values: Iterable[Any]) -> Self:  # type: ignore[override]
        return cls(*values)

    def _replace(self, /, **changes: Any) -> Self:
        return type(self)(**self._asdict() | vars(self) | changes)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        names = (*self._fields, *_OPTIONAL_FIELDS)
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, values: Iterable[Any]) -> Self:
        return cls(**dict(zip((*cls._fields, *_OPTIONAL_FIELDS), values, strict=True)))


@frozen
class Bits:
    """Binary observations, with eight features packed into each byte."""

    packed: Array
    shape: tuple[int, ...] = static()


@frozen
class OneHot:
    """One-hot observations, as the flat index of the 1. An index past the end means all zeros."""

    index: Array
    shape: tuple[int, ...] = static()


def encode(observation: Any, spec: Spec, encoding: str) -> tuple[Any, Array]:
    """Encode one observation, and say whether it fits the encoding. An integer becomes `OneHot`."""
    shape, size = spec.observation_shape, math.prod(spec.observation_shape)
    if spec.discrete:
        index = jnp.asarray(observation, jnp.int32)
        return OneHot(index=index, shape=shape), (index >= 0) & (index < size)
    observation = as_array(observation)
    if encoding == "raw":
        return observation, jnp.array(True)
    flat = observation.ravel()
    is_on = flat == 1
    is_binary = jnp.all(is_on | (flat == 0))
    if encoding == "binary":
        return Bits(packed=jnp.packbits(is_on), shape=shape), is_binary
    index = jnp.min(jnp.where(is_on, jnp.arange(size), size))
    return OneHot(index=index, shape=shape), is_binary & (is_on.sum() <= 1)


def decode(observations: Any) -> Array:
    """Observations in any encoding, as a float32 array."""
    if isinstance(observations, OneHot):
        flat = jax.nn.one_hot(observations.index, math.prod(observations.shape))
    elif isinstance(observations, Bits):
        flat = jnp.unpackbits(observations.packed, -1, count=math.prod(observations.shape))
    else:
        return jnp.asarray(observations, jnp.float32)
    return flat.reshape(*flat.shape[:-1], *observations.shape).astype(jnp.float32)


def as_array(observation: Any) -> Array:
    """One observation as one array. The parts of a dict or a tuple are concatenated."""
    if isinstance(observation, Mapping):
        # JAX sorts a dict by key but not an OrderedDict. Both must give the same array.
        observation = tuple(observation[key] for key in sorted(observation))
    if not isinstance(observation, tuple):
        return jnp.asarray(observation)
    return jnp.concatenate([as_array(part).ravel().astype(jnp.float32) for part in observation])


def _flat_bounds(bound: Any, shape: tuple[int, ...]) -> tuple[float, ...]:
    values = np.asarray(bound, float)
    if values.size != np.prod(shape):
        values = np.broadcast_to(values, shape)
    values = np.where(abs(values) > _LARGEST_BOUND, np.copysign(np.inf, values), values).ravel()
    return tuple((values[:1] if np.all(values == values[0]) else values).tolist())
