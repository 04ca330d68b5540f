"""Step through a jaxpr whose arrays may have one more axis than it was traced with."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var

from wqljax.core.numerics import computed_once

FIRST, LAST = 0, -1


class Mapped:
    """`axis` is where the added axis lies: FIRST, LAST, or None if `array` has none."""

    def __init__(self, array: Any, axis: int | None = None) -> None:
        self._array, self.axis = array, axis

    @property
    def array(self) -> Any:
        return self._array

    def along(self, axis: int, size: int) -> Array:
        """The array with its added axis there."""
        if self.axis is None:
            shape = jnp.shape(self.array)
            if axis == FIRST:
                return jnp.broadcast_to(self.array, (size, *shape))
            return jnp.broadcast_to(jnp.expand_dims(self.array, LAST), (*shape, size))
        return self.array if self.axis == axis else jnp.moveaxis(self.array, self.axis, axis)


Rule = Callable[[Jaxpr, JaxprEqn, list[Mapped]], Sequence[Mapped]]


def inlined(equation: JaxprEqn) -> Any:
    """The closed jaxpr, if the equation does no more than call one."""
    name = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(equation.primitive.name)
    return name and equation.params[name]


def is_computed_once(equation: JaxprEqn) -> bool:
    """Told by where it is defined, since a user's function may have the same name."""
    inner, code = inlined(equation), computed_once.fun.__code__
    source = f"{code.co_name} at {code.co_filename}:"
    if not inner or not inner.jaxpr.debug_info.func_src_info.startswith(source):
        return False
    # Under `vmap` over a later axis it also moves that axis, and so is no longer the identity.
    return all(eqn.primitive.name != "transpose" for eqn in inner.jaxpr.eqns)


def evaluate(
    jaxpr: Jaxpr, consts: Sequence[Any], inputs: Sequence[Mapped], rule: Rule
) -> list[Mapped]:
    known = dict(zip(jaxpr.constvars, map(Mapped, consts), strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Mapped:
        return known[atom] if isinstance(atom, Var) else Mapped(atom.val)

    for equation in jaxpr.eqns:
        values = list(map(read, equation.invars))
        if (inner := inlined(equation)) and not is_computed_once(equation):
            outputs: Sequence[Mapped] = evaluate(inner.jaxpr, inner.consts, values, rule)
        else:
            outputs = rule(jaxpr, equation, values)
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def apply(jaxpr: Jaxpr, equation: JaxprEqn, values: list[Mapped]) -> list[Mapped]:
    """One equation under `vmap`, with the added axis last."""
    reads = {a: x for a, x in zip(equation.invars, values, strict=True) if isinstance(a, Var)}
    alone = jaxpr.replace(
        constvars=[], invars=list(reads), eqns=[equation], outvars=equation.outvars
    )

    def function(*arrays: Any) -> list[Array]:
        return jax.core.eval_jaxpr(alone, [], *arrays)

    arrays, axes = [x.array for x in reads.values()], [x.axis for x in reads.values()]
    if all(axis is None for axis in axes):
        return list(map(Mapped, function(*arrays)))
    return [Mapped(output, LAST) for output in jax.vmap(function, axes, LAST)(*arrays)]
