"""For one region: the order of its operations, and which large results are kept in memory."""

import collections
import dataclasses
import math
from typing import Any

from wqljax.engines.kernel import elementwise, indexing, reductions
from wqljax.engines.kernel.arrays import UNROLLED
from wqljax.engines.kernel.stablehlo import Operation, Region, Value

# An array of up to this many entries is held in registers, even by a loop that writes to it.
IN_REGISTERS = 8
# What reads an array once with constant indices, and what reads its entries again and again.
_UNROLLED_READER, _REPEATED = "unrolled", "repeated"
_MOST_ENTRIES_FOR_UNROLLED_READER = 8 * UNROLLED


@dataclasses.dataclass(frozen=True)
class Order:
    # Each operation, with the values that nothing after it reads.
    steps: list[tuple[Operation, set[Value]]]
    # Large results that would be computed too often if they were left to their readers.
    kept: set[Value]
    needed: set[Value]


def order_of(region: Region) -> Order:
    operations = _reads_before_writes(region.operations)
    steps, needed = [], set(region.results)
    for operation in reversed(operations):
        inputs = operation.inputs
        steps.append((operation, {*inputs, *operation.results} - needed))
        needed.update(inputs)
    return Order(steps[::-1], _kept(operations, region.results), needed)


def _overwritten(operation: Operation) -> list[Value]:
    """What the operation may write in place."""
    if operation.name in ("dynamic_update_slice", "scatter"):
        values = operation.operands[: len(operation.results)]
    elif operation.name == "while":
        values = operation.operands
    elif operation.name == "case":
        shapes = {result.shape for result in operation.results}
        values = [value for value in operation.inputs if value.shape in shapes]
    else:
        return []
    return [value for value in values if value.size > IN_REGISTERS]


def _reads_before_writes(operations: list[Operation]) -> list[Operation]:
    """Delay each write until all other readers of the old array are done, where they can be."""
    readers = collections.Counter(x for operation in operations for x in set(operation.inputs))
    unmade = {result for operation in operations for result in operation.results}
    ordered: list[Operation] = []
    is_stuck = False
    while operations:
        delayed: list[Operation] = []
        for operation in operations:
            inputs = set(operation.inputs)
            must_wait = not is_stuck and any(readers[x] > 1 for x in _overwritten(operation))
            is_stuck = False
            if must_wait or not unmade.isdisjoint(inputs):
                delayed.append(operation)
                continue
            ordered.append(operation)
            unmade.difference_update(operation.results)
            readers.subtract(inputs)
        is_stuck, operations = len(delayed) == len(operations), delayed
    return ordered


def _kept(operations: list[Operation], returned: list[Value]) -> set[Value]:
    """Follow each large array to the loops that would compute it. Two may share the work, which
    keeps a random draw, with its two chains of operations, from storing every link.
    """
    uses: dict[Value, set[Any]] = collections.defaultdict(set, {x: {x} for x in returned})
    kept = set()
    for operation in reversed(operations):
        onward: set[Any] = set()
        for result in operation.results:
            loops = uses[result] - {_UNROLLED_READER}
            # What is returned gets stored anyway.
            is_shared = len(uses[result]) > 1 if result in returned else len(loops) > 2
            if result.size > UNROLLED and (_REPEATED in loops or is_shared):
                kept.add(result)
            onward |= {result} if result in kept else uses[result]
        for k, value in enumerate(operation.inputs):
            if value.size > UNROLLED:
                uses[value] |= _uses_by(operation, k, onward)
    return kept


def _uses_by(operation: Operation, k: int, onward: set[Any]) -> set[Any]:
    """The loops in which the operation's k-th input is read, given those that read its results."""
    name, size, given = operation.name, operation.results[0].size, operation.inputs[k].size
    if name in ("dot_general", "reduce_window", "triangular_solve", "case") or k >= len(
        operation.operands
    ):
        return {_REPEATED}
    if name in ("broadcast_in_dim", "gather") and size > given:
        return {_REPEATED}
    is_view = name in indexing.VIEWS or (
        name == "reduce" and reductions.is_unrolled(size, math.ceil(given / max(size, 1)))
    )
    if name in elementwise.NAMES or name == "reshape":
        return onward
    if not is_view:
        return {operation}
    if size <= UNROLLED:
        return {operation if name in ("dynamic_slice", "gather") else _UNROLLED_READER}
    is_modest = given <= _MOST_ENTRIES_FOR_UNROLLED_READER
    return {use if use == _UNROLLED_READER and is_modest else (operation, use) for use in onward}
