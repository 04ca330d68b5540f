"""Random choices from one call of the generator.

On a CPU each call is a loop of its own to compile and to run, and `jax.random.randint` makes three.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from wqljax.core.numerics import computed_once
from wqljax.core.policies import pick_at_best


def indices(key: Array, shape: tuple[int, ...], size: ArrayLike) -> Array:
    """Integers below `size`, uniform to within size / 2³²."""
    return (jax.random.bits(key, shape, jnp.uint32) % jnp.uint32(size)).astype(jnp.int32)


def epsilon_greedy(key: Array, scores: Array, epsilon: ArrayLike) -> Array:
    """The best of `scores` [actions], a tie broken at random; with chance `epsilon`, any."""
    draws = jax.random.uniform(key, (1 + len(scores),))
    scores = jnp.where(draws[0] < epsilon, 0, computed_once(scores))
    return pick_at_best(jnp.arange(len(scores), dtype=jnp.int32), scores, draws[1:], None)
