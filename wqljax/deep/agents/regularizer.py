"""Prior regularisation, which keeps the Q-posteriors of unvisited states from collapsing.

A network shares its weights between states. As the TD loss narrows the posteriors of visited
states, it narrows the others too, and the agent stops exploring. The regulariser adds the term

    weight × the mean, over synthetic observations s and all actions a, of W2²(Q(s, a), prior)

to the loss. The TD loss outweighs this term where the replay buffer has data. Elsewhere the
posterior stays near the prior.

A sampler makes the synthetic observations. It is a function `(key, spec, replayed)` that takes a
float32 batch of observations from the replay buffer and returns a new batch.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.checks import check_choice, check_count, check_number
from wqljax.core.rng import random_indices
from wqljax.deep.spec import OneHot, Spec, decode
from wqljax.pytrees import frozen, static

Sampler = Callable[[Array, Spec, Array], Any]


@frozen
class PriorPull:
    """Prior regularisation: penalise the W2² from the prior at synthetic observations.

    Attributes:
        weight: the penalty's coefficient in the loss.
        observations: their sampler: "scrambled", "uniform", "one_hot", or your own function.
        count: the synthetic observations in each update. None, and the most, is the batch size.
    """

    weight: float = 0.01
    observations: str | Sampler = static(default="scrambled")
    count: int | None = static(default=None)

    def __post_init__(self) -> None:
        check_number("weight", self.weight, low=0)
        if not callable(self.observations):
            check_choice("sampler of observations", self.observations, _SAMPLERS)
        if self.count is not None:
            self.__dict__["count"] = check_count("count", self.count)

    def draw(self, key: Array, spec: Spec, replayed: Any) -> Any:
        """Synthetic observations, given a `replayed` batch of observations in any encoding."""
        chosen = self.observations
        sampler = _SAMPLERS[chosen] if isinstance(chosen, str) else chosen
        replayed = jax.tree.map(lambda x: x[: self.count], replayed)
        if sampler is scrambled and isinstance(replayed, OneHot) and spec.low + spec.high == (0, 1):
            return _scrambled_indices(key, replayed)
        return sampler(key, spec, decode(replayed))


def scrambled(key: Array, spec: Spec, replayed: Array) -> Array:
    """Replayed observations with their features rotated and redrawn. It suits any space.

    Each observation's features are rotated by a random offset. A feature that was at its lower or
    upper bound stays at that bound, and any other is drawn uniformly between its bounds. So a
    sparse image keeps its sparsity, and continuous features cover their whole range.
    """
    flat = replayed.reshape(len(replayed), -1)
    count, size = flat.shape
    low, high = _finite_bounds(spec, flat)
    offsets, draw_key = _offsets(key, count, size)
    # -1 at the lower bound, 1 at the upper and 0 between. A slice of two copies is a rotation.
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
    """Uniformly random one-hot observations, for an environment such as DeepSea."""
    index = random_indices(key, (len(replayed),), math.prod(spec.observation_shape))
    return OneHot(index=index, shape=spec.observation_shape)


_SAMPLERS: dict[str, Sampler] = {"scrambled": scrambled, "uniform": uniform, "one_hot": one_hot}


def _scrambled_indices(key: Array, replayed: OneHot) -> OneHot:
    """The same observations as `scrambled` gives, computed on the indices without decoding."""
    index, size = replayed.index, math.prod(replayed.shape)
    offsets, _ = _offsets(key, len(index), size)
    rotated = jnp.where(index < size, (index - offsets) % size, size)
    return OneHot(index=rotated, shape=replayed.shape)


def _offsets(key: Array, count: int, size: int) -> tuple[Array, Array]:
    """The offset by which to rotate each observation, and a key for the other draws."""
    offset_key, other_key = jax.random.split(key)
    return random_indices(offset_key, (count,), size), other_key


def _finite_bounds(spec: Spec, flat: Array) -> tuple[Any, Any]:
    """The space's bounds. For an infinite one, extend the batch's range by its own width."""
    low, high = spec.bounds()
    if all(map(math.isfinite, spec.low + spec.high)):
        return low, high
    least, most = flat.min(0), flat.max(0)
    return (
        jnp.where(jnp.isfinite(low), low, 2 * least - most),
        jnp.where(jnp.isfinite(high), high, 2 * most - least),
    )


def _uniform_rows(key: Array, count: int, size: int) -> Array:
    """Rows that are each uniform on the unit cube. They share draws, which is fast for images."""
    draws = jax.random.uniform(key, (count + size,))
    sums = draws[:count, None] + draws[count:]
    return sums - jnp.floor(sums)
