"""Each step's randomness, as a function of a key and the step's number.

These functions decide what a seed means: a change to one changes every result.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Named, so that a user's choice of default generator cannot change a run.
GENERATOR = "threefry2x32"

# The constants of Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def step_keys(key: Array, steps: Array) -> Array:
    """A key for each step. Threefry gives any two keys unrelated numbers, so counting is enough."""
    first, second = jax.random.key_data(key)
    counted = jnp.broadcast_arrays(first, second + steps.astype(jnp.uint32))
    return jax.random.wrap_key_data(jnp.stack(counted, axis=-1), impl=GENERATOR)


def step_bits(key: Array, steps: Array) -> tuple[Array, Array]:
    """Two random words for each step: those of `jax.random.fold_in(key, step)`."""
    first, second = jax.random.key_data(key)
    return threefry(first, second, steps)


def threefry(first: Array, second: Array, counter: Array) -> tuple[Array, Array]:
    """The generator's output for a key's two words and a counter below 2³².

    On a CPU, JAX's own version loops over the rounds, and copies its state in each.
    """
    schedule = (first, second, first ^ second ^ _PARITY)
    x, y = first, second + counter.astype(jnp.uint32)
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            x += y
            y = x ^ (y << rotation | y >> (32 - rotation))
        x, y = x + schedule[group % 3], y + schedule[(group + 1) % 3] + group
    return x, y
