"""Cholesky factors and triangular solves, as for a draw from a multivariate normal."""

import math
from collections.abc import Callable

from wqljax.engines.kernel.arrays import Array, Position, Stored, for_each_in_loop, indexable
from wqljax.engines.kernel.half_precision import rounded_to
from wqljax.engines.kernel.scalars import Node, where
from wqljax.engines.kernel.stablehlo import Operation


def _less_sum(total: Node, count: Node, term: Callable[[Node], Node]) -> Node:
    """`total` less the first `count` terms."""
    first = [total.code.index(0), total]
    return total.code.loop(first, lambda k, _: k < count, lambda k, x: [k + 1, x - term(k)])[1]


def _place(batch: Position, row: Node, column: Node, is_transposed: bool) -> Position:
    return (*batch, column, row) if is_transposed else (*batch, row, column)


def _cholesky(operation: Operation, matrix: Array) -> Array:
    code, matrix, is_upper = matrix.code, indexable(matrix), not operation.attributes.get("lower")
    factor, size = Stored.blank(code, matrix.shape, matrix.dtype), matrix.shape[-1]

    def factorise(batch: Position) -> None:
        def at(source: Array, row: Node, column: Node) -> Node:
            return source.at(_place(batch, row, column, is_upper))

        def reduced(i: Node, j: Node) -> Node:
            return _less_sum(at(matrix, i, j), j, lambda k: at(factor, i, k) * at(factor, j, k))

        def put(i: Node, j: Node, entry: Node) -> None:
            factor.write([(_place(batch, i, j, is_upper), rounded_to(entry, matrix.dtype))])

        def add_column(j: Node, is_definite: Node) -> list[Node]:
            pivot = reduced(j, j).apply("sqrt")
            code.repeat(
                size,
                lambda i: put(i, j, where(i > j, reduced(i, j) / pivot, where(i < j, 0, pivot))),
            )
            return [is_definite & (pivot > 0)]

        (is_definite,) = code.repeat(size, add_column, [code.constant("bool", True)])

        # As in XLA, a matrix that is not positive definite gives NaN throughout.
        def void_row(i: Node) -> None:
            code.repeat(size, lambda j: put(i, j, where(is_definite, at(factor, i, j), math.nan)))

        code.repeat(size, void_row)

    for_each_in_loop(code, matrix.shape[:-2], factorise)
    return factor


def _triangular_solve(operation: Operation, matrix: Array, targets: Array) -> Array:
    """By substitution. x·M = b is solved as Mᵀ·xᵀ = bᵀ."""
    code, given, size = matrix.code, operation.attributes, matrix.shape[-1]
    matrix, targets, is_right = indexable(matrix), indexable(targets), not given["left_side"]
    is_transposed = is_right != (given["transpose_a"] != "NO_TRANSPOSE")
    solution = Stored.blank(code, targets.shape, targets.dtype)

    def row(turn: Node) -> Node:
        return turn if given["lower"] != is_transposed else size - 1 - turn

    def solve(system: Position) -> None:
        batch, column = system[:-1], code.index(system[-1])

        def coefficient(i: Node, k: Node) -> Node:
            return matrix.at(_place(batch, row(i), row(k), is_transposed))

        def place(i: Node) -> Position:
            return _place(batch, row(i), column, is_right)

        def add_unknown(i: Node) -> None:
            rest = _less_sum(
                targets.at(place(i)), i, lambda k: coefficient(i, k) * solution.at(place(k))
            )
            found = rest if given["unit_diagonal"] else rest / coefficient(i, i)
            solution.write([(place(i), rounded_to(found, targets.dtype))])

        code.repeat(size, add_unknown)

    for_each_in_loop(code, (*targets.shape[:-2], targets.shape[-2 if is_right else -1]), solve)
    return solution


RULES: dict[str, Callable[..., Array]] = {
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
}
