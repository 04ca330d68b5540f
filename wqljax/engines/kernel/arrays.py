"""Arrays while a program is translated. Each can give the node of the entry at an index."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wqljax.engines.kernel import half_precision
from wqljax.engines.kernel.scalars import Buffer, Code, Index, Node, split_offset, where
from wqljax.engines.kernel.stablehlo import NUMPY_TYPES

# An operation with a result of up to this many entries is unrolled. A larger one becomes a loop.
UNROLLED = 32
# Of a loop's innermost axes, this many entries are unrolled.
_UNROLLED_IN_LOOP = 4

Shape = tuple[int, ...]
Position = tuple[Index, ...]


class Array:
    """`reads` has the buffers that its entries come from. A buffer is marked True if each entry
    reads only its own place there, so that the array may overwrite it.
    """

    # Whether an entry costs no more than a load, and whether a flat index serves as well as any.
    is_free = is_flat = True

    def __init__(self, code: Code, shape: Shape, dtype: str) -> None:
        self.code, self.shape, self.dtype, self.size = code, shape, dtype, math.prod(shape)
        self.reads: dict[Buffer, bool] = {}
        # What computing an entry takes: each operation, after the views that lead to it.
        self.operations: frozenset[tuple[object, ...]] = frozenset()
        # How many calls deep that goes.
        self.depth = 0

    def at(self, position: Position) -> Node:
        raise NotImplementedError

    def length(self, axis: int) -> Index:
        return self.shape[axis]

    def nodes(self) -> list[Node]:
        return list(map(self.at, positions(self.shape)))

    def unrolled(self) -> "Unrolled":
        return Unrolled(self.code, self.shape, self.dtype, self.nodes())


class Unrolled(Array):
    """A node for each entry."""

    is_flat = False

    def __init__(self, code: Code, shape: Shape, dtype: str, nodes: Sequence[Node]) -> None:
        super().__init__(code, shape, dtype)
        self._nodes = list(nodes)

    def nodes(self) -> list[Node]:
        return self._nodes

    def at(self, position: Position) -> Node:
        def among(axis: int, flat: int) -> Node:
            if axis == len(position):
                return self._nodes[flat]
            (base, offset), first = split_offset(position[axis]), flat * self.shape[axis]
            if base is None:
                return among(axis + 1, first + offset)
            found = among(axis + 1, first)
            for k in range(1, self.shape[axis]):
                found = where(base.eq(k - offset), among(axis + 1, first + k), found)
            return found

        return among(0, 0)


class Stored(Array):
    """All of a buffer."""

    def __init__(self, code: Code, shape: Shape, dtype: str, buffer: Buffer) -> None:
        super().__init__(code, shape, dtype)
        self.buffer, self.reads = buffer, {buffer: True}

    @classmethod
    def blank(cls, code: Code, shape: Shape, dtype: str, kind: Any = "scratch") -> "Stored":
        return cls(code, shape, dtype, Buffer(kind, storage_type(dtype), shape, is_writable=True))

    @classmethod
    def constant(cls, code: Code, contents: np.ndarray, dtype: str) -> "Stored":
        buffer = Buffer("constant", storage_type(dtype), contents.shape, contents=contents)
        return cls(code, contents.shape, dtype, buffer)

    def at(self, position: Position) -> Node:
        bits = self.code.load(self.buffer, ravel(self.code, position, self.shape))
        return half_precision.decode(bits, self.dtype)

    def nodes(self) -> list[Node]:
        fix_size(self)
        return super().nodes()

    def length(self, axis: int) -> Index:
        if axis == 0 and self.buffer.is_resizable:
            return self.code.node("rows", "index", (), self.buffer)
        return self.shape[axis]

    def write(self, entries: Sequence[tuple[Position, Node]]) -> None:
        """Neighbouring entries become one store."""
        rows: list[tuple[Index, list[Node]]] = []
        expected = None
        for position, node in entries:
            index = ravel(self.code, position, self.shape)
            base, offset = split_offset(index)
            if (base, offset) != expected:
                rows.append((index, []))
            rows[-1][1].append(half_precision.encode(node, self.dtype))
            expected = (base, offset + 1)
        for index, values in rows:
            self.code.store(self.buffer, index, values)

    def fill(self, source: Array) -> "Stored":
        for array in (self, source):
            fix_size(array)
        for_each(
            self.code,
            self.shape,
            lambda some: self.write([(x, source.at(x)) for x in some]),
            source.is_flat,
        )
        return self


class Lazy(Array):
    """Entries that are computed where they are read, so that a chain of operations is one loop."""

    def __init__(
        self,
        code: Code,
        shape: Shape,
        dtype: str,
        entry: Callable[[Position], Node],
        sources: Sequence[Array] = (),
        *,
        is_free: bool = True,
        keeps_places: bool = False,
    ) -> None:
        super().__init__(code, shape, dtype)
        self._entry = entry
        # A load serves only the block that it was made in.
        self._known: dict[Any, Node] = {}
        self.is_free = is_free and all(x.is_free for x in sources)
        self.is_flat = keeps_places and all(x.is_flat for x in sources)
        self.operations = self.operations.union(*(x.operations for x in sources))
        if not keeps_places:
            self.operations = frozenset((entry, *path) for path in self.operations)
        self.operations |= set() if is_free else {(entry,)}
        self.depth = 1 + max((x.depth for x in sources), default=0)
        for source in sources:
            for buffer, is_own_place in source.reads.items():
                self.reads[buffer] = keeps_places and is_own_place and self.reads.get(buffer, True)

    def at(self, position: Position) -> Node:
        key = (position, self.code.block)
        if key not in self._known:
            self._known[key] = self._entry(position)
        return self._known[key]


class Elementwise(Lazy):
    def __init__(
        self, shape: Shape, dtype: str, rule: Callable[..., Node], sources: Sequence[Array]
    ) -> None:
        def entry(position: Position) -> Node:
            return rule(*[source.at(position) for source in sources])

        super().__init__(
            sources[0].code, shape, dtype, entry, sources, is_free=False, keeps_places=True
        )
        self.depth = max(x.depth + (not isinstance(x, Elementwise)) for x in sources)
        self._chain = [x for x in sources if isinstance(x, Elementwise)]

    def at(self, position: Position) -> Node:
        # Without recursion, since a random draw alone is a chain of over a hundred operations.
        key, waiting = (position, self.code.block), [self]
        while waiting:
            if missing := [x for x in waiting[-1]._chain if key not in x._known]:
                waiting.append(missing[0])
            else:
                Lazy.at(waiting.pop(), position)
        return self._known[key]


def storage_type(dtype: str) -> str:
    return "u16" if dtype in half_precision.TYPES else dtype


def scalar(node: Node, dtype: str) -> Unrolled:
    return Unrolled(node.code, (), dtype, [node])


def filled(shape: Shape, dtype: str, node: Node) -> Lazy:
    return Lazy(node.code, shape, dtype, lambda _: node, keeps_places=True)


def stored(array: Array) -> Stored:
    if isinstance(array, Stored):
        return array
    return Stored.blank(array.code, array.shape, array.dtype).fill(array)


def indexable(array: Array, most_choices: int = _UNROLLED_IN_LOOP) -> Array:
    """For reading at a computed index, where an unrolled array needs a choice for each entry."""
    if not isinstance(array, Unrolled) or not array.size:
        return array
    if len(set(array.nodes())) == 1:
        return filled(array.shape, array.dtype, array.nodes()[0])
    if array.size <= most_choices:
        return array
    if array.dtype in half_precision.TYPES or not all(x.is_constant for x in array.nodes()):
        return stored(array)
    contents = np.array([node.number for node in array.nodes()], NUMPY_TYPES[array.dtype])
    return Stored.constant(array.code, contents.reshape(array.shape), array.dtype)


def fix_size(array: Array) -> None:
    """Note that the code depends on the length of the array's first axis."""
    if isinstance(array, Stored):
        array.buffer.is_resizable = False


@functools.lru_cache(maxsize=1024)
def positions(shape: Shape) -> list[Position]:
    return list(itertools.product(*map(range, shape)))


def for_each(
    code: Code, shape: Shape, body: Callable[[list[Position]], None], is_flat: bool = False
) -> None:
    """Call `body` with a few positions at a time, in order, until it has had all."""

    def from_axis(outer: Position) -> None:
        rest = shape[len(outer) :]
        if math.prod(rest) <= (_UNROLLED_IN_LOOP if outer else UNROLLED):
            body([outer + inner for inner in positions(rest)])
        elif is_flat:
            code.repeat(math.prod(shape), lambda i: body([unravel(code, i, shape)]))
        elif rest[0] == 1:
            from_axis((*outer, 0))
        else:
            code.repeat(rest[0], lambda i: from_axis((*outer, i)))

    from_axis(())


def for_each_in_loop(code: Code, shape: Shape, body: Callable[[Position], object]) -> None:
    """For a body that has a loop of its own, and so is not worth unrolling."""

    def turn(flat: Index) -> None:
        body(unravel(code, flat, shape))

    if math.prod(shape) == 1:
        turn(0)
    else:
        code.repeat(math.prod(shape), turn)


def ravel(code: Code, position: Position, shape: Shape) -> Index:
    if (flat := code.flat_indices.get((position, shape))) is not None:
        return flat
    total, constant = None, 0
    for axis, index in enumerate(position):
        (base, offset), stride = split_offset(index), math.prod(shape[axis + 1 :])
        constant += offset * stride
        if base is not None:
            total = base * stride if total is None else total + base * stride
    return constant if total is None else total + constant


def unravel(code: Code, flat: Index, shape: Shape) -> Position:
    if isinstance(flat, int):
        return tuple(flat // math.prod(shape[k + 1 :]) % n for k, n in enumerate(shape))
    position: list[Index] = []
    for axis, length in enumerate(shape):
        index = flat.view("u32") / math.prod(shape[axis + 1 :])
        is_first = math.prod(shape[:axis]) == 1
        position.append(0 if length == 1 else (index if is_first else index % length).view("index"))
    code.flat_indices[tuple(position), shape] = flat
    return tuple(position)
