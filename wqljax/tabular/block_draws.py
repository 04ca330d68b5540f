"""`vmap` of a step's random work over a block of steps, with the same bits several times sooner.

Under plain `vmap`, a draw of a few numbers runs the generator over [steps, few], and a CPU cannot
vectorise so short a last axis. Here it runs over the steps, once for each of the few.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var

from wqljax.experiments.streams import GENERATOR, threefry


class _Value(NamedTuple):
    array: Any
    # 0 if it has a leading axis over the steps, else None.
    axis: int | None


def evaluate_for_block(
    jaxpr: Jaxpr, consts: Sequence[Any], columns: Sequence[Array]
) -> list[Array]:
    """The outputs of `jaxpr` for every row of `columns`. Each must depend on them."""
    outputs = _evaluate(jaxpr, consts, [_Value(column, 0) for column in columns])
    return [
        jnp.broadcast_to(array, (len(columns[0]), *jnp.shape(array))) if axis is None else array
        for array, axis in outputs
    ]


def _evaluate(jaxpr: Jaxpr, consts: Sequence[Any], inputs: Sequence[_Value]) -> list[_Value]:
    known = {var: _Value(const, None) for var, const in zip(jaxpr.constvars, consts, strict=True)}
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Value:
        return known[atom] if isinstance(atom, Var) else _Value(atom.val, None)

    for equation in jaxpr.eqns:
        values = list(map(read, equation.invars))
        if equation.primitive.name == "jit":
            inner = equation.params["jaxpr"]
            outputs = _evaluate(inner.jaxpr, inner.consts, values)
        elif _is_small_draw(equation, values):
            outputs = [_Value(_draw(equation, values[0].array), 0)]
        else:
            outputs = _apply(jaxpr, equation, values)
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(jaxpr: Jaxpr, equation: JaxprEqn, values: list[_Value]) -> list[_Value]:
    reads = {a: x for a, x in zip(equation.invars, values, strict=True) if isinstance(a, Var)}
    alone = jaxpr.replace(
        constvars=[], invars=list(reads), eqns=[equation], outvars=equation.outvars
    )
    function: Any = functools.partial(jax.core.eval_jaxpr, alone, [])
    axes = [value.axis for value in reads.values()]
    axis = 0 if 0 in axes else None
    outputs = (function if axis is None else jax.vmap(function, axes))(
        *(value.array for value in reads.values())
    )
    return [_Value(output, axis) for output in outputs]


def _is_small_draw(equation: JaxprEqn, values: list[_Value]) -> bool:
    return (
        equation.primitive.name in ("random_bits", "random_split")
        and equation.params.get("bit_width", 32) == 32
        and values[0].axis == 0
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

    # A loop, so that XLA stores the rows and does not fuse them into their transposition.
    rows = jax.lax.map(for_all_steps, jnp.arange(math.prod(shape), dtype=jnp.uint32))
    drawn = jax.tree.map(lambda row: row.T.reshape(len(keys), *shape), rows)
    return jax.random.wrap_key_data(jnp.stack(drawn, -1), impl=GENERATOR) if is_split else drawn
