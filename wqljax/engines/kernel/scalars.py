"""The scalar program of one run: numbers, memory, loops and branches.

Arithmetic has no place in the program until `schedule` gives it one, and equal expressions are one
node. No node can trap, so any may be computed early, or in a lane that does not need it.
"""

import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from wqljax.engines.kernel import UnsupportedError

# "index" is a signed position in an array, which never overflows.
BITS = {"bool": 1, "index": 32, "f32": 32, "f64": 64} | {
    f"{kind}{bits}": bits for kind in "iu" for bits in (8, 16, 32, 64)
}
# LLVM would take minutes over more.
_MOST_NODES = 200_000
COMPARISONS = ("lt", "le", "eq", "ne")
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", *COMPARISONS)},
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "min": min,
    "max": max,
    "div": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "rem": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    "convert": int,
    "bitcast": int,
}
_COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "min", "max", "eq", "ne"))


@dataclasses.dataclass(eq=False)
class Buffer:
    """Memory. A "run" buffer is an argument or a result, of which each run has its own."""

    kind: Literal["shared", "run", "scratch", "constant"]
    dtype: str
    shape: tuple[int, ...]
    is_writable: bool = False
    # Whether the code works for any length of the first axis.
    is_resizable: bool = False
    contents: np.ndarray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Block:
    """The body of the program, of a loop or of a branch."""

    def __init__(self, parent: "Block | None", is_loop: bool = False) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.loop_depth: int = parent.loop_depth + is_loop if parent else 0
        self.statements: list[Statement] = []
        # What is known to be in memory here. A loop may have overwritten it by its second turn.
        self.known: dict[Buffer, dict[Any, Node]] = {}
        if parent and not is_loop:
            self.known = {buffer: dict(nodes) for buffer, nodes in parent.known.items()}
        # The statement that runs this block, and after scheduling, all that it holds in order.
        self.owner: Loop | Branch | None = None
        self.body: list[Node | Statement] = []


def _operator(op: str, swapped: bool = False) -> Callable[["Node", Any], "Node"]:
    def method(self: "Node", other: Any) -> "Node":
        other = self.like(other)
        return self.code.apply(op, *((other, self) if swapped else (self, other)))

    return method


class Node:
    """One number. `scope` is the outermost block that has all that it depends on."""

    __slots__ = ("args", "code", "dtype", "op", "order", "scope", "value")

    def __init__(
        self, code: "Code", op: str, dtype: str, args: tuple["Node", ...], value: Any, scope: Block
    ) -> None:
        self.code, self.op, self.dtype, self.args, self.value = code, op, dtype, args, value
        self.scope, self.order = scope, next(code.counter)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("lt", True), _operator("le", True)
    eq, ne = _operator("eq"), _operator("ne")
    # Of integers only.
    min, max = _operator("min"), _operator("max")
    # An integer divisor must not be 0 or -1, and a shift must be shorter than the type.
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __mod__, __lshift__, __rshift__ = _operator("rem"), _operator("shl"), _operator("shr")

    def __neg__(self) -> "Node":
        return self.apply("neg") if self.is_float else 0 - self

    def __abs__(self) -> "Node":
        return self.apply("abs") if self.is_float else self.max(-self)

    def __invert__(self) -> "Node":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a node has no value until the kernel runs")

    @property
    def is_float(self) -> bool:
        return self.dtype[0] == "f"

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def number(self) -> Any:
        """Of a constant."""
        return np.uint64(self.value).view(np.float64) if self.is_float else self.value

    def apply(self, op: str) -> "Node":
        return self.code.apply(op, self)

    def like(self, value: Any) -> "Node":
        return value if isinstance(value, Node) else self.code.constant(self.dtype, value)

    def to(self, dtype: str) -> "Node":
        """The same number in another type. A float must lie within an integer type's range."""
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return self.ne(0)
        if self.is_constant and dtype[0] == "f" and not self.is_float and BITS[self.dtype] <= 32:
            return self.code.constant(dtype, self.value)
        if not self.is_float and dtype[0] != "f" and BITS[dtype] == BITS[self.dtype]:
            return self.view(dtype)
        return self.code.apply("convert", self, dtype=dtype)

    def view(self, dtype: str) -> "Node":
        """The same bits in another type."""
        source = self.args[0] if self.op == "bitcast" else self
        return source if dtype == source.dtype else self.code.apply("bitcast", source, dtype=dtype)


Index = Node | int


def where(condition: Node, chosen: Any, otherwise: Any) -> Node:
    """One of the last two may be a plain number."""
    typed = chosen if isinstance(chosen, Node) else otherwise
    chosen, otherwise = typed.like(chosen), typed.like(otherwise)
    if condition.is_constant or chosen is otherwise:
        return chosen if condition.value else otherwise
    if condition.op == "xor" and condition.args[1].is_constant:
        return where(condition.args[0], otherwise, chosen)
    return condition.code.node("select", typed.dtype, (condition, chosen, otherwise))


def split_offset(index: Index) -> tuple[Node | None, int]:
    """The part of an index that is known only when the kernel runs, and the rest."""
    if isinstance(index, int):
        return None, index
    if index.is_constant:
        return None, index.value
    if index.op == "add" and index.args[1].is_constant:
        return index.args[0], index.args[1].value
    return index, 0


@dataclasses.dataclass(frozen=True)
class Place:
    """What a load reads, past its base index. Loads of one `version` see the same memory."""

    buffer: Buffer
    offset: int
    version: int


@dataclasses.dataclass(eq=False)
class Store:
    """Of neighbouring entries, from base + offset on."""

    order: int
    buffer: Buffer
    base: Node | None
    offset: int
    values: list[Node]


@dataclasses.dataclass(eq=False)
class Exit:
    """Leave the loop unless the condition holds."""

    order: int
    condition: Node


@dataclasses.dataclass(eq=False)
class Loop:
    order: int
    block: Block
    exit: Exit
    initial: Sequence[Node]
    carries: Sequence[Node]
    following: Sequence[Node]
    # The number of turns, where it is known.
    turns: int | None
    results: Sequence[Node] = ()


@dataclasses.dataclass(eq=False)
class Arm:
    condition: Node
    block: Block
    values: Sequence[Node]


@dataclasses.dataclass(eq=False)
class Branch:
    """The condition of exactly one arm holds."""

    order: int
    arms: list[Arm]
    results: Sequence[Node] = ()


Statement = Store | Exit | Loop | Branch


class Code:
    """Builds a program. Statements go to the end of the current block."""

    def __init__(self) -> None:
        self.counter = itertools.count()
        self.root = self.block = Block(None)
        self._nodes: dict[Any, Node] = {}
        self._version = 0
        # For an index along several axes that was made from a flat one, the flat one.
        self.flat_indices: dict[Any, Node] = {}

    def node(self, op: str, dtype: str, args: tuple[Node, ...], value: Any = None) -> Node:
        key = (op, dtype, args, value)
        if (found := self._nodes.get(key)) is None:
            if len(self._nodes) >= _MOST_NODES:
                raise UnsupportedError(f"programs of more than {_MOST_NODES:,} scalar operations")
            scope = self.root
            for arg in args:
                scope = arg.scope if arg.scope.depth > scope.depth else scope
            found = self._nodes[key] = Node(self, op, dtype, args, value, scope)
        return found

    def constant(self, dtype: str, value: Any) -> Node:
        """A float's node holds its bits as a float64, since -0.0 == 0.0 and NaN != NaN."""
        if dtype[0] == "f":
            rounded = np.float64(np.float32(value) if dtype == "f32" else value)
            return self.node("constant", dtype, (), int(rounded.view(np.uint64)))
        lowest = -(1 << BITS[dtype] - 1) if dtype[0] == "i" else 0
        return self.node("constant", dtype, (), (int(value) - lowest) % (1 << BITS[dtype]) + lowest)

    def index(self, index: Index) -> Node:
        return self.constant("index", index) if isinstance(index, int) else index

    def apply(self, op: str, *args: Node, dtype: str | None = None) -> Node:
        dtype = dtype or ("bool" if op in COMPARISONS else args[0].dtype)
        if op in _COMMUTATIVE and args[0].is_constant:
            args = args[::-1]
        if args[-1].is_constant and not args[0].is_float and dtype[0] != "f":
            if args[0].is_constant and op in _ON_INTEGERS:
                return self.constant(dtype, _ON_INTEGERS[op](*(arg.value for arg in args)))
            if len(args) == 2 and (simpler := _simplified(op, *args)) is not None:
                return simpler
        return self.node(op, dtype, args)

    def load(self, buffer: Buffer, index: Index) -> Node:
        base, offset = split_offset(index)
        args = () if base is None else (base,)
        if not buffer.is_writable:
            return self.node("load", buffer.dtype, args, Place(buffer, offset, 0))
        known = self.block.known.setdefault(buffer, {})
        if (base, offset) not in known:
            place = Place(buffer, offset, self._version)
            known[base, offset] = Node(self, "load", buffer.dtype, args, place, self.block)
        return known[base, offset]

    def store(self, buffer: Buffer, index: Index, values: list[Node]) -> None:
        base, offset = split_offset(index)
        self._add(Store(next(self.counter), buffer, base, offset, values))
        self.block.known[buffer] = {(base, offset + k): x for k, x in enumerate(values)}

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        self._version += 1
        yield block
        self.block = outer

    def loop(
        self,
        initial: Sequence[Node],
        condition: Callable[..., Node],
        body: Callable[..., Sequence[Node] | None],
        turns: int | None = None,
    ) -> Sequence[Node]:
        """`while condition(*carries): carries = body(*carries)`. Returns the last carries."""
        with self.inside(Block(self.block, is_loop=True)) as block:
            carries = self._results("carry", block, initial)
            goes_on = condition(*carries)
            self._add(exit := Exit(next(self.counter), goes_on))
            following = body(*carries) or ()
        loop = Loop(next(self.counter), block, exit, initial, carries, following, turns)
        return self._close(loop, [block], initial)

    def repeat(
        self, turns: int, body: Callable[..., Sequence[Node] | None], initial: Sequence[Node] = ()
    ) -> Sequence[Node]:
        """`for i in range(turns): carries = body(i, *carries)`."""
        return self.loop(
            [self.index(0), *initial],
            lambda i, *_: i < turns,
            lambda i, *carries: [i + 1, *(body(i, *carries) or ())],
            turns,
        )[1:]

    def branch(self, arms: list[Arm]) -> Sequence[Node]:
        """The values of the arm that is taken."""
        branch = Branch(next(self.counter), arms)
        return self._close(branch, [arm.block for arm in arms], arms[0].values)

    def _close(self, owner: Loop | Branch, blocks: list[Block], like: Sequence[Node]) -> list[Node]:
        for block in blocks:
            block.owner = owner
        self._add(owner)
        self.block.known.clear()
        owner.results = self._results("result", blocks[0], like)
        return owner.results

    def _results(self, op: str, block: Block, like: Sequence[Node]) -> list[Node]:
        return [Node(self, op, x.dtype, (), (block, k), self.block) for k, x in enumerate(like)]

    def _add(self, statement: Statement) -> None:
        self.block.statements.append(statement)
        self._version += 1


def _simplified(op: str, x: Node, constant: Node) -> Node | None:
    """Integer identities. Constants move outward, so that neighbouring loads share a base."""
    value, ones = constant.value, constant.like(-1).value
    neutral = {"mul": 1, "div": 1, "and": ones} | dict.fromkeys(("add", "or", "xor"), 0)
    if value == neutral.get(op) or (op in ("shl", "shr") and value == 0):
        return x
    if (op in ("mul", "and") and value == 0) or (op == "or" and value == ones):
        return constant
    if op == "min" and x.dtype[0] == "u" and value == 0:
        return constant
    if op == "sub":
        return x + -value
    if op == "mul" and x.op == "add" and x.args[1].is_constant:
        return x.args[0] * value + x.args[1] * value
    if op in ("add", "xor", "min", "max") and x.op == op and x.args[1].is_constant:
        return x.code.apply(op, x.args[0], x.code.apply(op, x.args[1], constant))
    if op in ("eq", "ne") and x.op == "convert" and x.args[0].dtype == "bool" and value in (0, 1):
        return x.args[0] if (op == "eq") == value else ~x.args[0]
    return None
