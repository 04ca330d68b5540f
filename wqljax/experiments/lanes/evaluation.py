"""A `vmap` for the CPU: the runs are the last axis of every small array, and the first of a table.

XLA fuses a product and a sum into one rounding where it sees fit, and sees fit in other places when
there are lanes. So every product has a zero added that the compiler cannot see: fused or not, that
is the rounded product, and it cannot fuse again. A lone run goes through the same evaluation.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from wqljax.core.numerics import REUSED, hidden_one, stored
from wqljax.experiments.lanes import normals, small_arrays, tables
from wqljax.experiments.lanes.survey import LoopParts, differing_carry, loop_parts
from wqljax.experiments.mapped import FIRST, LAST, Mapped, apply, evaluate, is_computed_once

# XLA may end each with a multiplication, or estimate 1 / sqrt in a way that follows the width.
_ROUNDED = {"mul", "div", "integer_pow", "square", "exp", "exp2", "sqrt"}
_ELEMENTWISE = _ROUNDED | {
    *("add", "sub", "neg", "abs", "max", "min", "log", "pow", "floor", "ceil", "erf_inv"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic", "convert_element_type"),
}
# A branch of fewer equations costs less than asking whether any lane takes it.
_SHORT_BRANCH = 16


@dataclasses.dataclass(frozen=True)
class Lanes:
    count: int
    # -0.0, known only at run time.
    zero: Array

    def call(self, closed: Any, inputs: Sequence[Mapped]) -> list[Mapped]:
        return evaluate(closed.jaxpr, closed.consts, inputs, self._rule)

    def _rule(self, jaxpr: Jaxpr, equation: JaxprEqn, values: list[Mapped]) -> list[Mapped]:
        name, differs = equation.primitive.name, [x.axis is not None for x in values]
        if loop := loop_parts(equation):
            return self._loop(loop, equation.params.get("length", 0), values)
        if name == "cond":
            branch = self._select if differs[0] else self._switch
            return branch(equation.params["branches"], values[0].array, values[1:])
        if is_computed_once(equation) or (name == "name" and equation.params["name"] == REUSED):
            return [_stored(values[0])]
        if name == "erf_inv" and jnp.result_type(values[0].array) == jnp.float32:
            return self.call(jax.make_jaxpr(normals.erf_inv)(equation.invars[0].aval), values)
        if name in _ELEMENTWISE:
            return [self._elementwise(jaxpr, equation, values)]
        is_own_read = name == "dynamic_slice" and any(differs[1:])
        if is_own_read and tables.is_one_row(equation) and tables.is_short(equation):
            return [tables.read(equation, values, self.count)]
        if name in tables.WRITES and any(differs):
            if tables.is_short(equation):
                return [tables.write(equation, values, self.count)]
            return [tables.write_in_one_place(values, self.count)]
        if name in small_arrays.MOVES and small_arrays.can_split(equation, values):
            return [small_arrays.move(equation, values, self.count)]
        return apply(jaxpr, equation, values)

    def _elementwise(self, jaxpr: Jaxpr, equation: Any, values: list[Mapped]) -> Mapped:
        name, aval = equation.primitive.name, equation.outvars[0].aval
        is_rounded = name in _ROUNDED and aval.dtype == self.zero.dtype

        def compute(*arrays: Array) -> Array:
            if is_rounded and name == "div" and isinstance(equation.invars[1], Var):
                return lax.add(_true_quotient(*arrays), self.zero)
            result = equation.primitive.bind(*arrays, **equation.params)
            return lax.add(result, self.zero) if is_rounded else result

        if all(x.axis is None for x in values):
            if is_rounded:
                return Mapped(compute(*(x.array for x in values)))
            return apply(jaxpr, equation, values)[0]
        if small_arrays.stays_split(equation, values):
            return small_arrays.each(compute, equation, values, self.count)
        shape = (*aval.shape, self.count)
        arrays = [jnp.broadcast_to(x.along(LAST, self.count), shape) for x in values]
        return Mapped(compute(*arrays), LAST)

    def _loop(self, loop: LoopParts, length: int, values: list[Mapped]) -> list[Mapped]:
        split = len(values) - len(loop.body.out_avals)
        consts = [x if np.ndim(x.array) < 2 else tables.flattened(x) for x in values[:split]]
        differs = differing_carry(loop, [x.axis is not None for x in values])
        axes = [
            _carried_axis(aval.shape) if differ else None
            for aval, differ in zip(loop.body.out_avals, differs, strict=True)
        ]

        def laid_out(carry: Sequence[Mapped]) -> list[Mapped]:
            return [
                x if axis is None else tables.flattened(self._with_axis(x, axis))
                for x, axis in zip(carry, axes, strict=True)
            ]

        first = laid_out(values[split:])

        def arrays_of(carry: Sequence[Any]) -> list[Array]:
            return [
                x.array if axis is None else x.flat for x, axis in zip(carry, axes, strict=True)
            ]

        def like_first(arrays: list[Array]) -> list[Mapped]:
            pairs: Any = zip(arrays, first, strict=True)
            return [
                Mapped(x) if at.axis is None else tables.Flat(x, at.shape, at.axis)
                for x, at in pairs
            ]

        def step(arrays: list[Array]) -> list[Array]:
            inputs = [*consts[loop.test_consts :], *like_first(arrays)]
            return arrays_of(laid_out(self.call(loop.body, inputs)))

        def goes_on(arrays: list[Array]) -> Array:
            return self.call(loop.test, [*consts[: loop.test_consts], *like_first(arrays)])[0].array

        if loop.test is None:
            return like_first(lax.fori_loop(0, length, lambda _, x: step(x), arrays_of(first)))
        return like_first(lax.while_loop(goes_on, step, arrays_of(first)))

    def _with_axis(self, value: Mapped, axis: int) -> Mapped:
        return value if value.axis == axis else Mapped(value.along(axis, self.count), axis)

    def _switch(self, branches: Any, index: Array, values: list[Mapped]) -> list[Mapped]:
        """All lanes take the same branch."""
        axis = None if all(x.axis is None for x in values) else LAST
        functions = [functools.partial(self._branch, branch, values, axis) for branch in branches]
        return [Mapped(x, axis) for x in lax.switch(index, functions)]

    def _select(self, branches: Any, index: Array, values: list[Mapped]) -> list[Mapped]:
        """Each lane takes its own, and a long branch that none takes is skipped."""
        blank = [jnp.zeros((*x.shape, self.count), x.dtype) for x in branches[0].out_avals]
        chosen = blank
        for number, branch in enumerate(branches):
            function = functools.partial(self._branch, branch, values, LAST)
            if len(branch.eqns) >= _SHORT_BRANCH:
                outputs = lax.cond((index == number).any(), function, lambda: blank)
            else:
                outputs = function()
            chosen = [
                jnp.where(index == number, x, y) for x, y in zip(outputs, chosen, strict=True)
            ]
        return [Mapped(x, LAST) for x in chosen]

    def _branch(self, branch: Any, values: list[Mapped], axis: int | None) -> list[Array]:
        outputs = self.call(branch, values)
        return [x.array if axis is None else x.along(axis, self.count) for x in outputs]


def _carried_axis(shape: Sequence[int]) -> int:
    """A long table keeps each run's rows together, for the cache's sake."""
    return FIRST if shape and shape[0] > tables.FEW_ROWS else LAST


def _stored(value: Mapped) -> Mapped:
    if isinstance(value, small_arrays.Split):
        return small_arrays.Split(map(stored, value.vectors), value.shape)
    return Mapped(stored(jnp.asarray(value.array)), value.axis)


def _true_quotient(x: Array, divisor: Array) -> Array:
    """XLA multiplies by the reciprocal of a divisor that it sees is the same for all of `x`."""
    bits = lax.bitcast_convert_type(divisor, jnp.uint32) * hidden_one(x)
    return x / lax.bitcast_convert_type(bits, jnp.float32)
