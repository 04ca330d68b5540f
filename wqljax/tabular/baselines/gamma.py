"""Gamma draws for a whole array at once.

On a CPU `jax.random.gamma` draws one entry at a time, at a hundred times the cost.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erfinv


def gamma_draws(key: Array, shapes: Array) -> Array:
    """Gamma(shapes), for shapes of at least 1, by Marsaglia and Tsang's rejection (2000)."""
    d = shapes - 1 / 3

    def redraw(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        drawn, rounds = carry
        first, second = open_uniforms(jax.random.fold_in(key, rounds), 2, shapes.size)
        x = 2**0.5 * erfinv(2 * first - 1)
        t = x / jnp.sqrt(9 * d)
        # 1 - v + log v at v = (1 + t)³. Its terms cancel for small t, where d magnifies the error.
        exact = 3 * jnp.log1p(t) - t * (3 + t * (3 + t))
        series = -t * t * (4.5 + t * t * (0.75 - 0.6 * t))
        accepted = (t > -1) & (
            jnp.log(second) < x * x / 2 + d * jnp.where(abs(t) < 0.03, series, exact)
        )
        return jnp.where((drawn < 0) & accepted, d * (1 + t) ** 3, drawn), rounds + 1

    undrawn = jnp.full_like(shapes, -1), jnp.uint32(0)
    return lax.while_loop(lambda carry: (carry[0] < 0).any(), redraw, undrawn)[0]


def open_uniforms(key: Array, rows: int, size: int) -> Array:
    """[rows, size] draws strictly between 0 and 1."""
    return jax.random.uniform(key, (rows * size,), minval=2**-24).reshape(rows, size)
