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
    shape, is_split = equation.params["shape"], equation.primitive.name == "random_split"
    first, second = jax.random.key_data(keys).T

    def for_all_steps(counter: Array) -> Any:
        x, y = threefry(first, second, counter)
        return (x, y) if is_split else x ^ y

    # A loop, so that XLA stores the rows and does not repeat the generator in each reader.
    rows = jax.lax.map(for_all_steps, jnp.arange(math.prod(shape), dtype=jnp.uint32))
    drawn = jax.tree.map(lambda row: row.reshape(*shape, len(keys)), rows)
    return jax.random.wrap_key_data(jnp.stack(drawn, -1), impl=GENERATOR) if is_split else drawn
