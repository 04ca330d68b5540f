"""Each step's randomness, as a function of a key and the step's number.

These functions decide what a seed means: a change to one changes every result.
"""

import jax
import jax.numpy as jnp
from jax import Array

# Named, so that a user's choice of default generator cannot change a run.
GENERATOR = "threefry2x32"


@jax.jit
def step_keys(key: Array, steps: Array) -> Array:
    """A key for each step. Threefry gives any two keys unrelated numbers, so counting is enough."""
    first, second = jax.random.key_data(key)
    counted = jnp.broadcast_arrays(first, second + steps.astype(jnp.uint32))
    return jax.random.wrap_key_data(jnp.stack(counted, axis=-1), impl=GENERATOR)


@jax.jit
def step_bits(key: Array, step: Array) -> tuple[Array, Array]:
    """Two random words for a step."""
    first, second = jax.random.key_data(jax.random.fold_in(key, step))
    return first, second
