"""A loop whose random numbers are drawn ahead, for all of its steps at once.

One scalar draw costs more than the rest of a tabular step, while a block of draws uses vector
units. Agents are written with ordinary per-step keys, so the loop finds the work that depends on
the keys alone, by reading the traced step, and moves it out. So too with work on the settings
alone, such as a quantile's z-score. The values do not change.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from wqljax.checks import is_traced
from wqljax.tabular.block_draws import evaluate_for_block

Carry = TypeVar("Carry")
Result = TypeVar("Result")

# A larger draw already fills the vector units, and a block of them would overflow the cache.
_LARGEST_DRAW = 64


def jit_unless_traced(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compiled for a plain Python loop; bare under a trace, where a jit would hide its draws."""
    compiled = jax.jit(function)
    return lambda *arguments: (function if is_traced(arguments) else compiled)(*arguments)


def loop_with_predraws(
    step: Callable[[Any, Carry], Carry], inputs: Any, carry: Carry, count: Array
) -> Carry:
    """`carry = step(inputs[i], carry)` for i in range(count), `inputs` being a pytree of arrays."""
    columns, structure = jax.tree.leaves(inputs), jax.tree.structure(carry)
    traced = jax.make_jaxpr(step)(jax.tree.map(lambda column: column[0], inputs), carry)
    whole = traced.jaxpr
    input_vars, carry_vars = whole.invars[: len(columns)], whole.invars[len(columns) :]

    drawn, late, fixed = set(input_vars), set(carry_vars), set(whole.constvars)
    once, ahead, inside = [], [], []
    for equation in whole.eqns:
        reads = _variables(equation.invars)
        is_large = any(getattr(out.aval, "size", 0) > _LARGEST_DRAW for out in equation.outvars)
        if equation.effects or reads & late or (is_large and reads & drawn):
            late.update(equation.outvars)
            inside.append(equation)
        elif reads & drawn:
            drawn.update(equation.outvars)
            ahead.append(equation)
        else:
            # Constant for the whole loop. XLA drops it from whichever side does not need it.
            once.append(equation)
            ahead.append(equation)
            if reads & fixed and not is_large:
                fixed.update(equation.outvars)
            else:
                inside.append(equation)

    needed = _variables(whole.outvars).union(*(_variables(eqn.invars) for eqn in inside))
    in_order = [*input_vars, *(out for equation in ahead for out in equation.outvars)]
    handed = [variable for variable in in_order if variable in needed and variable in drawn]
    kept = [variable for variable in in_order if variable in needed and variable in fixed]
    prepare = whole.replace(invars=[], eqns=once, outvars=kept)
    draw = whole.replace(invars=input_vars, eqns=ahead, outvars=handed)
    rest = whole.replace(invars=[*kept, *handed, *carry_vars], eqns=inside)
    prepared = jax.core.eval_jaxpr(prepare, traced.consts)
    draws = evaluate_for_block(draw, traced.consts, columns)

    def body(index: Array, carry: Carry) -> Carry:
        row = [lax.dynamic_index_in_dim(x, index, x.ndim - 1, keepdims=False) for x in draws]
        leaves = jax.core.eval_jaxpr(rest, traced.consts, *prepared, *row, *jax.tree.leaves(carry))
        return jax.tree.unflatten(structure, leaves)

    return lax.fori_loop(jnp.uint32(0), jnp.asarray(count, jnp.uint32), body, carry)


def _variables(atoms: Any) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}
