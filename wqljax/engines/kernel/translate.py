"""Turn one run's StableHLO into a scalar program.

StableHLO's arrays never change, and a table must still be updated in place. So a buffer is
overwritten only if no value that is still needed reads it. Otherwise the array is copied first.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from wqljax.engines.kernel import (
    UnsupportedError,
    elementwise,
    indexing,
    linear_algebra,
    reductions,
)
from wqljax.engines.kernel.arrays import (
    UNROLLED,
    Array,
    Elementwise,
    Lazy,
    Stored,
    Unrolled,
    filled,
    fix_size,
    indexable,
    scalar,
    storage_type,
    stored,
)
from wqljax.engines.kernel.ordering import IN_REGISTERS, Order, order_of
from wqljax.engines.kernel.scalars import Arm, Block, Buffer, Code, Node
from wqljax.engines.kernel.stablehlo import Operation, Region, Value

# They never need the length of an operand's first axis as a constant. `Traced.key` leaves out
# the lengths that only such operations see, and a kernel says which it did need.
_FOR_ANY_LENGTH = ("dynamic_slice", "dynamic_update_slice", "while", "case")
_MOST_UNROLLED_NODES, _MOST_REPEATS = 2_000, 3
# Well within Python's limit on recursion.
_DEEPEST = 40


@dataclasses.dataclass(frozen=True)
class Program:
    code: Code
    arguments: list[Buffer]
    # A result may be one of the arguments, updated in place.
    results: list[Buffer]


def translate(main: Region, shared: int, donated: int) -> Program:
    """The first `shared` arguments serve all runs, and the last `donated` may be overwritten."""
    code, buffers, arrays = Code(), [], []
    for k, value in enumerate(main.arguments):
        buffer = Buffer("shared" if k < shared else "run", storage_type(value.dtype), value.shape)
        buffer.is_writable = k >= len(main.arguments) - donated
        buffer.is_resizable = value.size > IN_REGISTERS
        given = Stored(code, value.shape, value.dtype, buffer)
        buffers.append(buffer)
        arrays.append(given if buffer.is_resizable else given.unrolled())

    results: list[Buffer] = []
    for array in _Frame(code, functools.cache(order_of), main, arrays).run():
        if not (isinstance(array, Stored) and array.buffer.is_writable) or array.buffer in results:
            array = Stored.blank(code, array.shape, array.dtype).fill(array)
        array.buffer.kind = "run"
        results.append(array.buffer)
    return Program(code, buffers, results)


class _Frame:
    """One region, while it is translated."""

    def __init__(
        self,
        code: Code,
        order: "functools._lru_cache_wrapper[Order]",
        region: Region,
        arrays: Sequence[Array],
        protected: frozenset[Buffer] = frozenset(),
    ) -> None:
        """`arrays` are the arguments and then what the region captures."""
        self._code, self._order, self._region = code, order, region
        # The values that are still needed, and the buffers that the regions around it still read.
        self._live = dict(zip((*region.arguments, *region.captured), arrays, strict=True))
        self._protected = protected
        self._dying: set[Value] = set()
        # Where a loop's body must leave a result.
        self._homes: dict[Value, Buffer] = {}

    def run(self) -> list[Array]:
        order = self._order(self._region)
        self._live = {value: array for value, array in self._live.items() if value in order.needed}
        for operation, self._dying in order.steps:
            made = self._translate(operation)
            for value in self._dying:
                self._live.pop(value, None)
            for value, array in zip(operation.results, made, strict=True):
                if value not in self._dying:
                    is_small = isinstance(array, Lazy) and array.size <= UNROLLED
                    self._live[value] = array.unrolled() if is_small else array
            for value in operation.results:
                if value in self._live and _is_worth_storing(
                    self._live[value], value in order.kept
                ):
                    self._live[value] = self._in_own_buffer(value)
        return [self._live[value] for value in self._region.results]

    def _translate(self, operation: Operation) -> Sequence[Array]:
        name, code, result = operation.name, self._code, operation.results[0]
        for value in operation.operands if result.size <= UNROLLED else ():
            if name not in ("dynamic_slice", "gather") and _is_too_long(self._live[value]):
                self._live[value] = self._in_own_buffer(value)
        operands = [self._live[value] for value in operation.operands]
        if name in elementwise.NAMES and result.size <= UNROLLED:
            rule = elementwise.rule_for(operation)
            columns = [x.nodes() * (1 if x.shape else result.size) for x in operands]
            return [Unrolled(code, result.shape, result.dtype, list(map(rule, *columns)))]

        for array in operands if name not in _FOR_ANY_LENGTH else ():
            fix_size(array)
        if name == "while":
            return self._while(operation)
        if name == "case":
            return self._case(operation)
        if all(value.size == 0 for value in operation.results):
            return [Unrolled(code, value.shape, value.dtype, []) for value in operation.results]
        if name in ("dynamic_update_slice", "scatter"):
            return self._write(operation)
        if name in ("constant", "iota"):
            return [getattr(indexing, name)(code, operation)]
        if name in reductions.RULES:
            return reductions.RULES[name](operation, operands, self._as_function(operation))
        if name in linear_algebra.RULES:
            return [linear_algebra.RULES[name](operation, *operands)]
        if name == "concatenate":
            return [indexing.concatenate(operation, *operands)]
        if result.size > UNROLLED and name != "gather":
            operands = list(map(indexable, operands))
        if name in indexing.VIEWS:
            return [indexing.VIEWS[name](operation, *operands)]
        if name in elementwise.NAMES:
            operands = [x if x.shape else filled(result.shape, x.dtype, x.at(())) for x in operands]
            return [
                Elementwise(result.shape, result.dtype, elementwise.rule_for(operation), operands)
            ]
        raise UnsupportedError(f"the operation {name}")

    def _as_function(self, operation: Operation) -> indexing.Combine:
        """The region with which an operation combines or compares entries."""
        captured = [
            stored(self._live[x]) if x.size > UNROLLED else self._live[x].unrolled()
            for x in operation.inputs[len(operation.operands) :]
        ]

        def function(*nodes: Node) -> list[Node]:
            (region,) = operation.regions
            given = [
                scalar(x, value.dtype) for x, value in zip(nodes, region.arguments, strict=True)
            ]
            frame = _Frame(self._code, self._order, region, given + captured, _reads(captured))
            return [array.at(()) for array in frame.run()]

        return function

    def _write(self, operation: Operation) -> Sequence[Array]:
        count, values = len(operation.results), operation.operands
        is_long = max(value.size for value in values[count:] or values) > UNROLLED
        targets: list[Array] = []
        for value in values[:count]:
            array = self._live[value]
            in_memory = is_long or _needs_memory(array)
            targets.append(self._claim(value, operation) if in_memory else array.unrolled())
        rest = [indexable(x) if is_long else x for x in map(self._live.__getitem__, values[count:])]
        if operation.name == "scatter":
            combine = self._as_function(operation)
            return indexing.scatter(operation, targets, rest[0], rest[1:], combine)
        fix_size(rest[0])
        return [indexing.update_slice(targets[0], rest[0], rest[1:])]

    def _claim(self, value: Value, operation: Operation) -> Stored:
        """The value, in a buffer that the operation may overwrite."""
        if value in self._dying and operation.inputs.count(value) == 1:
            array = self._in_own_buffer(value)
            del self._live[value]
            return array
        return Stored.blank(self._code, value.shape, value.dtype).fill(self._live[value])

    def _in_own_buffer(self, value: Value) -> Stored:
        """The value, in a writable buffer that no other value reads."""
        array = self._live[value]
        if isinstance(array, Stored) and self._free_up(array.buffer, value):
            return array
        homes = [self._homes[value]] if value in self._homes else []
        for buffer in (*homes, *array.reads):
            fits = (buffer.dtype, buffer.size) == (storage_type(array.dtype), array.size)
            if fits and array.reads.get(buffer, True) and self._free_up(buffer, value):
                return Stored(self._code, array.shape, array.dtype, buffer).fill(array)
        return Stored.blank(self._code, array.shape, array.dtype).fill(array)

    def _free_up(self, buffer: Buffer, claimant: Value) -> bool:
        """Whether the buffer may be overwritten. Its readers get copies, if those are smaller."""
        if not buffer.is_writable or buffer in self._protected:
            return False
        readers = [
            x for x, array in self._live.items() if buffer in array.reads and x is not claimant
        ]
        if sum(value.size for value in readers) >= buffer.size:
            return False
        for value in readers:
            self._live[value] = Stored.blank(self._code, value.shape, value.dtype).fill(
                self._live[value]
            )
        return True

    def _inner(
        self, region: Region, arguments: Sequence[Array], needed: Iterable[Array]
    ) -> "_Frame":
        arrays = [*arguments, *(self._live[value] for value in region.captured)]
        return _Frame(self._code, self._order, region, arrays, self._protected | _reads(needed))

    def _while(self, operation: Operation) -> Sequence[Array]:
        (test, body), values = operation.regions, operation.operands
        in_memory = [_needs_memory(self._live[value]) for value in values]
        pairs = list(zip(values, in_memory, strict=True))
        initial = [
            node for x, is_stored in pairs if not is_stored for node in self._live[x].nodes()
        ]
        homes = [self._claim(x, operation) if is_stored else None for x, is_stored in pairs]
        captured = operation.inputs[len(values) :]
        needed = [
            x for value, x in self._live.items() if value not in self._dying or value in captured
        ]

        def condition(*nodes: Node) -> Node:
            carries = self._assembled(values, homes, nodes)
            return self._inner(test, carries, needed + carries).run()[0].at(())

        def turn(*nodes: Node) -> list[Node]:
            frame = self._inner(body, self._assembled(values, homes, nodes), needed)
            frame._homes = {
                x: home.buffer for x, home in zip(body.results, homes, strict=True) if home
            }
            return _deliver(frame.run(), homes)

        return self._assembled(values, homes, self._code.loop(initial, condition, turn))

    def _case(self, operation: Operation) -> Sequence[Array]:
        code, index = self._code, self._live[operation.operands[0]].at(())
        needed = [array for value, array in self._live.items() if value not in self._dying]
        # An index that is out of range takes the last arm.
        conditions, last = [], code.constant("bool", True)
        for k in range(len(operation.regions) - 1):
            conditions.append(index.eq(k))
            last &= ~conditions[-1]

        blocks, outcomes = [Block(code.block) for _ in operation.regions], []
        for block, region in zip(blocks, operation.regions, strict=True):
            with code.inside(block):
                outcomes.append(self._inner(region, [], needed).run())

        homes: list[Stored | None] = []
        taken = set(self._protected | _reads(needed))
        for value, *arrays in zip(operation.results, *outcomes, strict=True):
            own = [x for x in arrays if isinstance(x, Stored) and x.buffer.is_writable]
            home = next((x for x in own if x.buffer not in taken), None)
            if home is None and value.size > UNROLLED:
                home = Stored.blank(code, value.shape, value.dtype)
            homes.append(home)
            taken.update(home.reads if home else ())

        arms = []
        for condition, block, arrays in zip((*conditions, last), blocks, outcomes, strict=True):
            with code.inside(block):
                arms.append(Arm(condition, block, _deliver(arrays, homes)))
        return self._assembled(operation.results, homes, code.branch(arms))

    def _assembled(
        self, values: list[Value], homes: Sequence[Stored | None], nodes: Sequence[Node]
    ) -> list[Array]:
        """The values of a loop or a branch, of which those with no home are among `nodes`."""
        rest = iter(nodes)
        return [
            home or Unrolled(self._code, x.shape, x.dtype, [next(rest) for _ in range(x.size)])
            for x, home in zip(values, homes, strict=True)
        ]


def _is_worth_storing(array: Array, is_often_read: bool) -> bool:
    """Also if its entries repeat much work, as after a stencil that is applied again and again."""
    distinct = {path[-1] for path in array.operations}
    repeats = len(array.operations) > _MOST_REPEATS * len(distinct)
    return (is_often_read and not array.is_free) or repeats or array.depth > _DEEPEST


def _is_too_long(array: Array) -> bool:
    """Whether to compute it in a loop, before operations with small results unroll all of it."""
    return len(array.operations) * array.size > _MOST_UNROLLED_NODES


def _needs_memory(array: Array) -> bool:
    return array.size > UNROLLED or (isinstance(array, Stored) and array.size > IN_REGISTERS)


def _reads(arrays: Iterable[Array]) -> frozenset[Buffer]:
    return frozenset(buffer for array in arrays for buffer in array.reads)


def _deliver(arrays: Sequence[Array], homes: Sequence[Stored | None]) -> list[Node]:
    """Put each array in its home, as if all at once. Returns the entries of those with none."""
    nodes, pending = [], {}
    for array, home in zip(arrays, homes, strict=True):
        if home is None:
            nodes += array.nodes()
        elif not (isinstance(array, Stored) and array.buffer is home.buffer):
            pending[home] = array

    def is_ready(home: Stored) -> bool:
        others = (array for other, array in pending.items() if other is not home)
        return pending[home].reads.get(home.buffer, True) and home.buffer not in _reads(others)

    while pending:
        if home := next(filter(is_ready, pending), None):
            home.fill(pending.pop(home))
            continue
        # A cycle, such as a swap of two tables. A copy breaks it.
        buffers = {home.buffer for home in pending}
        home, array = next(x for x in pending.items() if not buffers.isdisjoint(x[1].reads))
        pending[home] = Stored.blank(home.code, array.shape, array.dtype).fill(array)
    return nodes
