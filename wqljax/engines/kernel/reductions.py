"""StableHLO's operations that combine many entries: reductions, matrix products and sorts.

Each takes its terms in order, so that a result depends on the shapes and on nothing else.
"""

import functools
import math
from collections.abc import Callable, Sequence

from wqljax.engines.kernel.arrays import (
    UNROLLED,
    Array,
    Lazy,
    Position,
    Shape,
    Stored,
    Unrolled,
    for_each_in_loop,
    indexable,
    positions,
    unravel,
)
from wqljax.engines.kernel.elementwise import add, convert
from wqljax.engines.kernel.half_precision import node_type, rounded_to
from wqljax.engines.kernel.indexing import Combine, padded, replaced
from wqljax.engines.kernel.scalars import Index, Node, where
from wqljax.engines.kernel.stablehlo import Operation

# Given a result's position and a term's, the term of each result.
Terms = Callable[[Position, Position], list[Node]]
_MOST_UNROLLED_TERMS = 4 * UNROLLED
_LONGEST_UNROLLED_SORT = 8


def is_unrolled(results: int, terms: int) -> bool:
    """Whether a reduction has no loop over its terms."""
    return terms <= UNROLLED and (terms <= 8 or results * terms <= _MOST_UNROLLED_TERMS)


def _fold(
    operation: Operation,
    sources: Sequence[Array],
    extent: Shape,
    initial: list[Node],
    terms: Terms,
    combine: Combine | None,
) -> list[Array]:
    """Combine the terms at all positions of `extent`. With no `combine`, add them."""
    code, results, count = sources[0].code, operation.results, math.prod(extent)
    shape = results[0].shape
    # A long float32 sum would lose its small terms.
    is_widened = combine is None and initial[0].is_float and count > UNROLLED
    initial = [initial[0].to("f64")] if is_widened else initial

    def step(totals: Sequence[Node], at: Position, term: Position) -> list[Node]:
        if combine is not None:
            return combine(*totals, *terms(at, term))
        return [add(totals[0], terms(at, term)[0].to(totals[0].dtype))]

    def finished(total: Node, k: int) -> Node:
        return total if combine is not None else convert(total, results[k].dtype)

    if is_unrolled(math.prod(shape), count):

        def entry(k: int, at: Position) -> Node:
            totals = initial
            for term in positions(extent):
                totals = step(totals, at, term)
            return finished(totals[k], k)

        return [
            Lazy(code, shape, x.dtype, functools.partial(entry, k), sources, is_free=False)
            for k, x in enumerate(results)
        ]

    targets = [Stored.blank(code, shape, x.dtype) for x in results]

    def write(at: Position) -> None:
        totals = code.repeat(count, lambda i, *x: step(x, at, unravel(code, i, extent)), initial)
        for k, target in enumerate(targets):
            target.write([(at, finished(totals[k], k))])

    for_each_in_loop(code, shape, write)
    return list(targets)


def _is_sum(operation: Operation) -> bool:
    (region,) = operation.regions
    return [(x.name, set(x.operands)) for x in region.operations] == [
        ("add", set(region.arguments))
    ]


def _merged(rank: int, *parts: tuple[Sequence[int], Position], rest: Position) -> Position:
    """A position with each part's indices on its axes, and `rest` on the others."""
    given = {axis: i for axes, indices in parts for axis, i in zip(axes, indices, strict=True)}
    others = iter(rest)
    return tuple(given[axis] if axis in given else next(others) for axis in range(rank))


def _reduce(operation: Operation, operands: list[Array], combine: Combine) -> list[Array]:
    count, axes = len(operands) // 2, sorted(operation.attributes["dimensions"])
    sources, shape = operands[:count], operands[0].shape
    extent, size = tuple(shape[k] for k in axes), operation.results[0].size
    if size > UNROLLED or not is_unrolled(size, math.prod(extent)):
        sources = list(map(indexable, sources))

    def terms(at: Position, term: Position) -> list[Node]:
        return [x.at(_merged(len(shape), (axes, term), rest=at)) for x in sources]

    initial = [x.at(()) for x in operands[count:]]
    return _fold(
        operation, sources, extent, initial, terms, None if _is_sum(operation) else combine
    )


def _dot(operation: Operation, operands: list[Array], _: Combine) -> list[Array]:
    numbers, (result,) = operation.attributes["dot_dimension_numbers"], operation.results
    batches, contracted = (
        [numbers.get(f"{side}_{kind}_dimensions", []) for side in ("lhs", "rhs")]
        for kind in ("batching", "contracting")
    )
    extent, dtype = tuple(operands[0].shape[k] for k in contracted[0]), node_type(result.dtype)
    if result.size > UNROLLED or not is_unrolled(result.size, math.prod(extent)):
        operands = list(map(indexable, operands))
    shared, left_end = len(batches[0]), len(operands[0].shape) - len(extent)

    def terms(at: Position, term: Position) -> list[Node]:
        left, right = (
            x.at(_merged(len(x.shape), (batches[k], at[:shared]), (contracted[k], term), rest=own))
            for k, (x, own) in enumerate(
                zip(operands, (at[shared:left_end], at[left_end:]), strict=True)
            )
        )
        return [convert(left, dtype) * convert(right, dtype)]

    return _fold(operation, operands, extent, [operands[0].code.constant(dtype, 0)], terms, None)


def _reduce_window(operation: Operation, operands: list[Array], combine: Combine) -> list[Array]:
    count, given, shape = len(operands) // 2, operation.attributes, operands[0].shape
    initial, window = [x.at(()) for x in operands[count:]], tuple(given["window_dimensions"])
    strides, gaps, steps = (
        given.get(name, [1] * len(shape))
        for name in ("window_strides", "window_dilations", "base_dilations")
    )
    padding = given["padding"].tolist() if "padding" in given else [[0, 0]] * len(shape)
    how = None if _is_sum(operation) else combine

    for axis, length in enumerate(shape):
        is_line = window == replaced((1,) * len(shape), axis, length)
        is_plain = operation.results[0].shape == shape and set(strides + gaps + steps) == {1}
        if (
            count == 1
            and is_line
            and is_plain
            and sum(map(any, padding)) == 1
            and 0 in padding[axis]
        ):
            return [_cumulative(operands[0], axis, padding[axis][0] == 0, initial[0], how)]

    sources, lows = list(map(indexable, operands[:count])), [low for low, _ in padding]

    def terms(at: Position, term: Position) -> list[Node]:
        place = tuple(i * s + j * g for i, s, j, g in zip(at, strides, term, gaps, strict=True))
        return [
            padded(x, fill, place, lows, steps) for x, fill in zip(sources, initial, strict=True)
        ]

    return _fold(operation, sources, window, initial, terms, how)


def _cumulative(x: Array, axis: int, backward: bool, first: Node, combine: Combine | None) -> Array:
    """JAX writes cumsum and its kin as a window of the whole axis. One pass is enough."""
    code, length = x.code, x.shape[axis]
    lines = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if combine is None and first.is_float and length > UNROLLED:
        first = first.to("f64")

    def step(line: Position, i: Index, total: Node) -> tuple[Position, Node, Node]:
        at = replaced(line, axis, length - 1 - i if backward else i)
        if combine is not None:
            (total,) = combine(total, x.at(at))
            return at, total, total
        total = add(total, x.at(at).to(total.dtype))
        return at, total, rounded_to(total.to(node_type(x.dtype)), x.dtype)

    if x.size <= UNROLLED:
        found = {}
        for line in positions(lines):
            total = first
            for i in range(length):
                at, total, entry = step(line, i, total)
                found[at] = entry
        return Unrolled(code, x.shape, x.dtype, [found[at] for at in positions(x.shape)])

    target = Stored.blank(code, x.shape, x.dtype)

    def write(line: Position, i: Node, total: Node) -> list[Node]:
        at, total, entry = step(line, i, total)
        target.write([(at, entry)])
        return [total]

    for_each_in_loop(
        code, lines, lambda line: code.repeat(length, functools.partial(write, line), [first])
    )
    return target


def _sort(operation: Operation, operands: list[Array], compare: Combine) -> list[Array]:
    """Stable."""
    code, shape = operands[0].code, operands[0].shape
    axis = operation.attributes.get("dimension", -1) % len(shape)
    length, lines = shape[axis], (*shape[:axis], 1, *shape[axis + 1 :])

    def precedes(a: list[Node], b: list[Node]) -> Node:
        return compare(*(node for pair in zip(a, b, strict=True) for node in pair))[0]

    if length <= _LONGEST_UNROLLED_SORT and operands[0].size <= UNROLLED:
        rows = {at: [x.at(at) for x in operands] for at in positions(shape)}
        # Odd-even transposition: it swaps only neighbours, and so keeps ties in order.
        for line in positions(lines):
            for i in (i for turn in range(length) for i in range(turn % 2, length - 1, 2)):
                here, there = replaced(line, axis, i), replaced(line, axis, i + 1)
                a, b = rows[here], rows[there]
                swaps = precedes(b, a)
                rows[here], rows[there] = _chosen(swaps, b, a), _chosen(swaps, a, b)
        columns = zip(*rows.values(), strict=True)
        return [
            Unrolled(code, shape, x.dtype, nodes)
            for x, nodes in zip(operands, columns, strict=True)
        ]

    ordered = [Stored.blank(code, shape, x.dtype).fill(x) for x in operands]
    before = [Stored.blank(code, shape, x.dtype) for x in operands]

    def merge(line: Position, run: Node, k: Node, taken: Node) -> list[Node]:
        """Entry k of the merge of two sorted runs, of which `taken` came from the left one."""
        start = k & -(2 * run)
        taken = where(k.eq(start), 0, taken)
        left, right = start + taken, k + run - taken
        a, b = (
            [x.at(replaced(line, axis, i.min(length - 1))) for x in before] for i in (left, right)
        )
        has_right = right < (start + 2 * run).min(length)
        takes_right = (taken >= run) | (has_right & precedes(b, a))
        for target, node in zip(ordered, _chosen(takes_right, b, a), strict=True):
            target.write([(replaced(line, axis, k), node)])
        return [taken + (~takes_right).to("index")]

    def merge_all(_: Node, run: Node) -> list[Node]:
        def along(line: Position) -> None:
            code.repeat(length, functools.partial(merge, line, run), [code.index(0)])

        for old, new in zip(before, ordered, strict=True):
            old.fill(new)
        for_each_in_loop(code, lines, along)
        return [2 * run]

    code.repeat((length - 1).bit_length(), merge_all, [code.index(1)])
    return list(ordered)


def _chosen(condition: Node, these: list[Node], those: list[Node]) -> list[Node]:
    return [where(condition, a, b) for a, b in zip(these, those, strict=True)]


RULES: dict[str, Callable[[Operation, list[Array], Combine], list[Array]]] = {
    "dot_general": _dot,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "sort": _sort,
}
