"""Which values differ between runs, and whether a program gains from lanes at all."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from wqljax.experiments.lanes.small_arrays import LARGEST_SMALL_ARRAY
from wqljax.experiments.lanes.tables import WRITES, is_in_one_place, is_one_row, is_short
from wqljax.experiments.mapped import inlined


class NeedsOwnLoopError(Exception):
    """Runs of this program would wait for each other in lanes, or write in scattered places."""


class LoopParts(NamedTuple):
    """A loop's inputs are the test's constants, the body's, and then the carry."""

    body: Any
    # None if the loop makes a fixed number of passes.
    test: Any
    test_consts: int


def loop_parts(equation: JaxprEqn) -> LoopParts | None:
    """None unless the equation is a loop with nothing but a carry."""
    params = equation.params
    if equation.primitive.name == "while":
        return LoopParts(params["body_jaxpr"], params["cond_jaxpr"], params["cond_nconsts"])
    if equation.primitive.name == "scan":
        body = params["jaxpr"]
        inner = (*body.in_avals, *body.out_avals)
        outer: Any = (*equation.invars, *equation.outvars)
        if all(a.shape == b.aval.shape for a, b in zip(inner, outer, strict=True)):
            return LoopParts(body, None, 0)
    return None


def suits_lanes(jaxpr: Jaxpr, differ: Sequence[bool]) -> bool:
    """`differ` says which inputs differ between runs."""
    for equation in _all_equations(jaxpr):
        if equation.effects or (equation.primitive.name in WRITES and not is_one_row(equation)):
            return False
        if equation.primitive.name == "while" and _is_innermost_and_heavy(equation):
            return False
    try:
        differing_outputs(jaxpr, differ)
    except NeedsOwnLoopError:
        return False
    return True


def differing_outputs(jaxpr: Jaxpr, differ: Sequence[bool]) -> list[bool]:
    marked = {var for var, differs in zip(jaxpr.invars, differ, strict=True) if differs}

    def flags(atoms: Any) -> list[bool]:
        return [isinstance(atom, Var) and atom in marked for atom in atoms]

    for equation in jaxpr.eqns:
        inputs, count = flags(equation.invars), len(equation.outvars)
        if inner := inlined(equation):
            outputs = differing_outputs(inner.jaxpr, inputs)
        elif loop := loop_parts(equation):
            outputs = differing_carry(loop, inputs)
        else:
            outputs = [any(inputs)] * count
            if any(inputs) and _is_beyond_lanes(equation, inputs):
                raise NeedsOwnLoopError
        marked.update(var for var, x in zip(equation.outvars, outputs, strict=True) if x)
    return flags(jaxpr.outvars)


def differing_carry(loop: LoopParts, differ: Sequence[bool]) -> list[bool]:
    split = len(differ) - len(loop.body.out_avals)
    consts, carry = differ[loop.test_consts : split], list(differ[split:])
    while True:
        after = differing_outputs(loop.body.jaxpr, [*consts, *carry])
        grown = [a or b for a, b in zip(carry, after, strict=True)]
        if grown == carry:
            break
        carry = grown
    if loop.test and differing_outputs(loop.test.jaxpr, [*differ[: loop.test_consts], *carry])[0]:
        raise NeedsOwnLoopError
    return carry


def _all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _all_equations(inner)


def _is_beyond_lanes(equation: JaxprEqn, differ: Sequence[bool]) -> bool:
    if equation.primitive.name in WRITES:
        return not (is_short(equation) or is_in_one_place(equation, differ))
    return any(map(_holds_loop_or_write, jaxprs_in_params(equation.params)))


def _holds_loop_or_write(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive.name in ("while", *WRITES) for eqn in _all_equations(jaxpr))


def _is_innermost_and_heavy(loop: JaxprEqn) -> bool:
    equations = list(_all_equations(loop.params["body_jaxpr"].jaxpr))
    return all(eqn.primitive.name != "while" for eqn in equations) and any(
        getattr(out.aval, "size", 0) > LARGEST_SMALL_ARRAY
        for eqn in equations
        if eqn.primitive.name not in WRITES and not inlined(eqn)
        for out in eqn.outvars
    )
