"""`vmap` of a step's random work over a block of steps, with the same bits several times sooner.

Under plain `vmap`, a draw of a few numbers works on [steps, few], and a CPU cannot vectorise so
short a last axis. Here the steps are the last axis of every array.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from wqljax.core.numerics import stored
from wqljax.experiments.mapped import LAST, Mapped, apply, evaluate
from wqljax.experiments.streams import GENERATOR, threefry


def evaluate_for_block(
    jaxpr: Jaxpr, consts: Sequence[Any], columns: Sequence[Array]
) -> list[Array]:
    """The outputs of `jaxpr`, each [..., steps], for every entry of `columns`, each [steps]."""
    outputs = evaluate(jaxpr, consts, [Mapped(column, LAST) for column in columns], _rule)
    return [output.along(LAST, len(columns[0])) for output in outputs]


def _rule(jaxpr: Jaxpr, equation: JaxprEqn, values: list[Mapped]) -> list[Mapped]:
    if _is_small_draw(equation, values):
        return [Mapped(_draw(equation, values[0].array), LAST)]
    return apply(jaxpr, equation, values)


def _is_small_draw(equation: JaxprEqn, values: list[Mapped]) -> bool:
    return (
        equation.primitive.name in ("random_bits", "random_split")
        and equation.params.get("bit_width", 32) == 32
        and values[0].axis == LAST
        and values[0].array.ndim == 1
        and jax.random.key_impl(values[0].array) == GENERATOR
        and jax.config.values["jax_threefry_partitionable"]
    )


def _draw(equation: JaxprEqn, keys: Array) -> Array:
    shape = equation.params["shape"]
    first, second = jax.random.key_data(keys).T
    x, y = threefry(
        first, second, jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(*shape, 1)
    )
    if equation.primitive.name == "random_bits":
        return stored(x ^ y)
    return jax.random.wrap_key_data(jnp.stack([stored(x), stored(y)], -1), impl=GENERATOR)
