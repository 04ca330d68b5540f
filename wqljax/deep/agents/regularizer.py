"""The cure for collapse: a pull toward the prior at observations that the data may not cover.

A source of such observations is a function `(key, spec, replayed)` that returns a batch of them,
given a batch from the replay as a float32 array.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.checks import check_choice, check_count, check_number
from wqljax.deep.draws import indices
from wqljax.deep.spec import OneHot, Spec, decode
from wqljax.pytrees import frozen, static

Source = Callable[[Array, Spec, Array], Any]


def scrambled(key: Array, spec: Spec, replayed: Array) -> Array:
    """Replayed observations, moved and redrawn. It needs only the space and the replay.

    Each observation's features are rotated by a random offset. A feature that sat at one of its
    bounds stays at that bound, and any other is drawn afresh between its bounds. So a sparse
    picture stays as sparse, and a vector of measurements covers its whole box.
    """
    flat = replayed.reshape(len(replayed), -1)
    count, size = flat.shape
    low, high = _finite_bounds(spec, flat)
    offsets, draw_key = _offsets(key, count, size)
    # -1 at the lower bound, 1 at the upper and 0 between, twice over so that a slice rotates.
    sides = jnp.tile((flat >= high).astype(jnp.int8) - (flat <= low), 2)
    sides = jax.vmap(lambda row, at: lax.dynamic_slice(row, [at], [size]))(sides, offsets)
    fractions = jnp.where(sides == 0, _uniform_rows(draw_key, count, size), sides > 0)
    return (low + fractions * (high - low)).reshape(replayed.shape)


def uniform(key: Array, spec: Spec, replayed: Array) -> Any:
    """Uniform draws from the observation space. In a sparse space they resemble no real state."""
    if spec.discrete:
        return one_hot(key, spec, replayed)
    flat = replayed.reshape(len(replayed), -1)
    low, high = _finite_bounds(spec, flat)
    return (low + _uniform_rows(key, *flat.shape) * (high - low)).reshape(replayed.shape)


def one_hot(key: Array, spec: Spec, replayed: Array) -> OneHot:
    """A 1 in a random place among 0s. It is for tasks known to be one-hot, such as DeepSea."""
    index = indices(key, (len(replayed),), math.prod(spec.observation_shape))
    return OneHot(index=index, shape=spec.observation_shape)


SOURCES: dict[str, Source] = {"scrambled": scrambled, "uniform": uniform, "one_hot": one_hot}


@frozen
class PriorPull:
    """Adds weight × the mean W2² to the prior, over actions and made-up observations, to the loss.

    Where the replay has data the TD loss outweighs it; elsewhere the prior's spread survives.

    Attributes:
        observations: "scrambled", "uniform", "one_hot", or a source of your own.
        count: how many to make up for each update, at most a batch. None is a whole batch.
    """

    weight: float = 0.01
    observations: str | Source = static(default="scrambled")
    count: int | None = static(default=None)

    def __post_init__(self) -> None:
        check_number("weight", self.weight, 0, math.inf, "[)")
        if not callable(self.observations):
            check_choice("source of observations", self.observations, SOURCES)
        if self.count is not None:
            self.__dict__["count"] = check_count("count", self.count)

    def draw(self, key: Array, spec: Spec, replayed: Any) -> Any:
        """`replayed` is a batch of observations in any encoding."""
        chosen = self.observations
        source = SOURCES[chosen] if isinstance(chosen, str) else chosen
        replayed = jax.tree.map(lambda x: x[: self.count], replayed)
        if source is scrambled and isinstance(replayed, OneHot) and spec.low + spec.high == (0, 1):
            return _scrambled_indices(key, replayed)
        return source(key, spec, decode(replayed))


def _scrambled_indices(key: Array, replayed: OneHot) -> OneHot:
    """Exactly what `scrambled` gives, without leaving the encoding."""
    index, size = replayed.index, math.prod(replayed.shape)
    offsets, _ = _offsets(key, len(index), size)
    return OneHot(
        index=jnp.where(index < size, (index - offsets) % size, size), shape=replayed.shape
    )


def _offsets(key: Array, count: int, size: int) -> tuple[Array, Array]:
    """How far to rotate each observation, and a key for what else is drawn."""
    offset_key, other_key = jax.random.split(key)
    return indices(offset_key, (count,), size), other_key


def _finite_bounds(spec: Spec, flat: Array) -> tuple[Any, Any]:
    """The space's bounds. An open end lies as far beyond the batch as the batch is wide."""
    low, high = spec.bounds()
    if all(map(math.isfinite, spec.low + spec.high)):
        return low, high
    least, most = flat.min(0), flat.max(0)
    return (
        jnp.where(jnp.isfinite(low), low, 2 * least - most),
        jnp.where(jnp.isfinite(high), high, 2 * most - least),
    )


def _uniform_rows(key: Array, count: int, size: int) -> Array:
    """Rows that are each uniform on the unit cube. Sharing draws keeps large pictures cheap."""
    draws = jax.random.uniform(key, (count + size,))
    sums = draws[:count, None] + draws[count:]
    return sums - jnp.floor(sums)
