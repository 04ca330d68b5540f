"""Compact forms of an observation. They save memory and time, and lose nothing."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from wqljax.deep.spec import Spec
from wqljax.pytrees import frozen, static

# What each encoding takes for granted.
PROMISES = {
    "raw": "a value within its Discrete space",
    "binary": "only 0s and 1s",
    "one_hot": "0s and at most one 1",
}


@frozen
class Bits:
    """Features that are 0 or 1, eight to a byte."""

    packed: Array
    shape: tuple[int, ...] = static()


@frozen
class OneHot:
    """Where the 1 is, once flattened. An index past the end stands for all zeros."""

    index: Array
    shape: tuple[int, ...] = static()


def encode(observation: Any, spec: Spec, encoding: str) -> tuple[Any, Array]:
    """One observation in compact form, and whether that form holds it exactly."""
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
    """Observations as float32 arrays, from whichever form they are in."""
    if isinstance(observations, OneHot):
        flat = jax.nn.one_hot(observations.index, math.prod(observations.shape))
    elif isinstance(observations, Bits):
        flat = jnp.unpackbits(observations.packed, -1, count=math.prod(observations.shape))
    else:
        return jnp.asarray(observations, jnp.float32)
    return flat.reshape(*flat.shape[:-1], *observations.shape).astype(jnp.float32)


def as_array(observation: Any) -> Array:
    """One observation as one array. The parts of a dict or a tuple are laid end to end."""
    if not isinstance(observation, dict | tuple):
        return jnp.asarray(observation)
    # A plain dict's leaves come sorted by key, and an OrderedDict's do not.
    parts = (
        [x for _, x in sorted(observation.items())]
        if isinstance(observation, dict)
        else observation
    )
    return jnp.concatenate([as_array(part).ravel().astype(jnp.float32) for part in parts])
