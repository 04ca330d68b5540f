"""The random numbers of each step, as a function of a key and the step's number.

These functions define what a seed means: changing one of them changes every result.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

# The generator is fixed, so that a user's choice of JAX's default cannot change a run.
GENERATOR = "threefry2x32"


@jax.jit
def step_keys(key: Array, steps: Array) -> Array:
    """A key for each of `steps`, made by adding the step's number to `key`.

    Threefry gives unrelated numbers for any two different keys, so no hashing is needed here.
    """
    first, second = jax.random.key_data(key)
    counted = jnp.broadcast_arrays(first, second + steps.astype(jnp.uint32))
    return jax.random.wrap_key_data(jnp.stack(counted, axis=-1), impl=GENERATOR)


@jax.jit
def step_bits(key: Array, step: Array) -> tuple[Array, Array]:
    """Two random 32-bit integers for a step."""
    first, second = jax.random.key_data(jax.random.fold_in(key, step))
    return first, second


def random_indices(key: Array, shape: tuple[int, ...], size: ArrayLike) -> Array:
    """Random integers below `size`, uniform to within size / 2³².

    This calls the generator once, where `jax.random.randint` calls it three times.
    """
    return (jax.random.bits(key, shape, jnp.uint32) % jnp.uint32(size)).astype(jnp.int32)
