"""The text of one LLVM function while it is written, and the types and names of its values."""

import itertools
from collections.abc import Iterable

from wqljax.engines.kernel.scalars import BITS, Node

_FLOATS = {"f32": "float", "f64": "double"}


def element_type(dtype: str) -> str:
    return _FLOATS.get(dtype) or f"i{BITS[dtype]}"


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(element: str, lanes: int) -> str:
    """A type, as the name of an intrinsic has it."""
    short = {"float": "f32", "double": "f64"}.get(element, element)
    return short if lanes == 1 else f"v{lanes}{short}"


def integers(values: Iterable[int]) -> str:
    return "<" + ", ".join(f"i32 {value}" for value in values) + ">"


class Text:
    """A node that is in `varying` is a vector of `width` lanes. Any other is a scalar."""

    def __init__(self, width: int, varying: set[Node], declarations: set[str]) -> None:
        self.width, self.varying = width, varying if width > 1 else set()
        self.declarations = declarations
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        # Each node's name, with the line after which it exists, and its name as a vector.
        self._names: dict[Node, tuple[str, int]] = {}
        self._splats: dict[Node, str] = {}

    def __str__(self) -> str:
        return "\n".join(self._entry + self._lines)

    def add(self, line: str) -> None:
        self._lines.append(line)

    def let(self, expression: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def let_first(self, expression: str) -> str:
        """At the function's entry, where every block can read it."""
        name = f"%v{next(self._numbers)}"
        self._entry.append(f"{name} = {expression}")
        return name

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def call(self, returns: str, name: str, *arguments: tuple[str, str]) -> str:
        """Call an intrinsic with (type, value) pairs."""
        types = ", ".join(kind for kind, _ in arguments)
        self.declarations.add(f"declare {returns} @llvm.{name}({types})")
        call = f"call {returns} @llvm.{name}({', '.join(map(' '.join, arguments))})"
        if returns != "void":
            return self.let(call)
        self.add(call)
        return ""

    def shuffle(self, kind: str, first: str, second: str, lanes: list[int]) -> str:
        picks = f"<{len(lanes)} x i32> {integers(lanes)}"
        return self.let(f"shufflevector {kind} {first}, {kind} {second}, {picks}")

    def lanes(self, node: Node) -> int:
        return self.width if node in self.varying else 1

    def type_of(self, node: Node, lanes: int | None = None) -> str:
        return vector_type(element_type(node.dtype), lanes or self.lanes(node))

    def define(self, node: Node, name: str) -> None:
        self._names[node] = name, len(self._lines) - 1

    def value(self, node: Node, lanes: int | None = None) -> str:
        """Its name. With more lanes than its own, it is repeated in each."""
        is_repeated = (lanes or 1) > self.lanes(node)
        if node.is_constant:
            literal = f"0x{node.value:016X}" if node.is_float else str(node.value)
            return f"splat ({element_type(node.dtype)} {literal})" if is_repeated else literal
        name, line = self._names[node]
        if not is_repeated:
            return name
        if node not in self._splats:
            self._splats[node] = self.splat(element_type(node.dtype), name, self._lines, line)
        return self._splats[node]

    def splat(
        self, element: str, name: str, lines: list[str] | None = None, after: int = -1
    ) -> str:
        """A vector of the scalar, made after that one of `lines`; by default, at the entry."""
        kind, made = vector_type(element, self.width), f"%v{next(self._numbers)}"
        (lines or self._entry)[after] += (
            f"\n{made}.0 = insertelement {kind} poison, {element} {name}, i32 0"
            f"\n{made} = shufflevector {kind} {made}.0, {kind} poison, "
            f"<{self.width} x i32> zeroinitializer"
        )
        return made
