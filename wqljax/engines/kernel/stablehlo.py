"""Read a StableHLO module into plain objects, with every call inlined and no dead operation."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from wqljax.engines.kernel import UnsupportedError

NUMPY_TYPES: dict[str, Any] = {
    "bool": np.dtype(bool),
    "bf16": np.dtype(jnp.bfloat16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
# Indices have 32 bits.
MOST_ENTRIES = 2**31 - 1
# The custom call that stands for the hash behind every random draw.
THREEFRY = "threefry2x32"
_THREEFRY_ROTATIONS, _THREEFRY_PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA
_CALLS = {"call": "callee", "composite": "decomposition"}
_IDENTITIES = ("optimization_barrier", "sharding_constraint")
_LINEAR_ALGEBRA = {
    "LuDecomposition": "solve, inv and det",
    "Qr": "qr and lstsq",
    "Eigh": "eigh and svd",
}


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: str
    # Set once it is known to equal another.
    same_as: "Value | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False, slots=True)
class Region:
    arguments: list[Value]
    operations: list["Operation"]
    results: list[Value]
    # What it reads of the regions around it.
    captured: list[Value] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    name: str
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, Any]
    regions: list[Region]

    @property
    def inputs(self) -> list[Value]:
        return self.operands + [x for region in self.regions for x in region.captured]


def read(module: ir.Module) -> Region:
    """The main function. This rewrites `module`."""
    with module.context:
        _register_passes()
        # Special functions, such as erf and lgamma, become arithmetic.
        passes = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        passmanager.PassManager.parse(passes).run(module.operation)
        return _tidied(_Reader(module).main())


_register_passes = functools.cache(stablehlo.register_stablehlo_passes)


class _Reader:
    def __init__(self, module: Any) -> None:
        named = (x.operation for x in module.body.operations if x.operation.name == "func.func")
        self._functions = {x.attributes["sym_name"].value: x for x in named}
        self._function = functools.cache(self._read_function)
        self._type, self._attribute = functools.cache(_type), functools.cache(_attribute)

    def main(self) -> Region:
        return self._copy(self._function("main"), {})

    def _read_function(self, name: str) -> Region:
        return self._region(self._functions[name].regions[0], {})

    def _region(self, region: Any, values: dict[Any, Value]) -> Region:
        def define(sources: Any) -> list[Value]:
            made = {source: Value(*self._type(source.type)) for source in sources}
            values.update(made)
            return list(made.values())

        block = region.blocks[0]
        arguments, operations = define(block.arguments), []
        for view in block.operations:
            source = view.operation
            name, given = source.name.partition(".")[2], source.attributes
            # The types come first, since MLIR aborts on reading a constant of some that we lack.
            results, entries = define(source.results), map(given.__getitem__, range(len(given)))
            attributes = {x.name: self._attribute(x.attr) for x in entries}
            if name == "custom_call":
                name, attributes = _standard_form(attributes["call_target_name"], results)
            operands = [values[operand] for operand in source.operands]
            regions = [self._region(inner, values) for inner in source.regions]
            operations.append(Operation(name, operands, results, attributes, regions))
        return Region(arguments, operations[:-1], operations[-1].operands)

    def _copy(self, region: Region, copies: dict[Value, Value]) -> Region:
        arguments = _fresh(region.arguments, copies)
        operations = list(self._inlined(region, copies))
        return Region(arguments, operations, [copies[x] for x in region.results])

    def _inlined(self, region: Region, copies: dict[Value, Value]) -> Iterator[Operation]:
        for old in region.operations:
            operands = [copies[x] for x in old.operands]
            if old.name in _CALLS or old.name == THREEFRY:
                function = (
                    _threefry(*(x.shape for x in operands))
                    if old.name == THREEFRY
                    else self._function(old.attributes[_CALLS[old.name]])
                )
                inner = dict(zip(function.arguments, operands, strict=True))
                yield from self._inlined(function, inner)
                copies.update(
                    zip(old.results, map(inner.__getitem__, function.results), strict=True)
                )
            elif old.name == "case" and len(old.regions) == 1:
                yield from self._inlined(arm := old.regions[0], copies)
                copies.update(zip(old.results, [copies[x] for x in arm.results], strict=True))
            elif old.name in _IDENTITIES or _keeps_type(old):
                copies.update(zip(old.results, operands, strict=True))
            else:
                regions = [self._copy(inner, copies) for inner in old.regions]
                new = Operation(
                    old.name, operands, _fresh(old.results, copies), old.attributes, regions
                )
                _drop_unchanged(new)
                yield new


def _standard_form(target: str, results: list[Value]) -> tuple[str, dict[str, Any]]:
    """The operation that does what a custom call does."""
    if target == THREEFRY:
        return THREEFRY, {}
    if target != "AllocateBuffer":
        source = (
            f", as in jnp.linalg.{_LINEAR_ALGEBRA[target]}" if target in _LINEAR_ALGEBRA else ""
        )
        raise UnsupportedError(f"the operation {target}{source}")
    zero = np.zeros((), NUMPY_TYPES[results[0].dtype])
    return "constant", {"value": np.broadcast_to(zero, results[0].shape)}


@functools.lru_cache(maxsize=64)
def _threefry(*shapes: tuple[int, ...]) -> Region:
    """The Threefry-2x32 hash of a key's two words and a counter's, in the order that JAX has."""
    operations: list[Operation] = []

    def make(name: str, shape: tuple[int, ...], *operands: Value, **attributes: Any) -> Value:
        operations.append(Operation(name, list(operands), [Value(shape, "u32")], attributes, []))
        return operations[-1].results[0]

    @functools.cache
    def operand(x: Value | int, shape: tuple[int, ...]) -> Value:
        if isinstance(x, int):
            return make("constant", (), value=np.array(x, np.uint32))
        if x.shape in ((), shape):
            return x
        return make("broadcast_in_dim", shape, x, broadcast_dimensions=list(range(len(shape))))

    def apply(name: str, x: Value, y: Value | int) -> Value:
        shape = x.shape if isinstance(y, int) else np.broadcast_shapes(x.shape, y.shape)
        return make(name, shape, operand(x, shape), operand(y, shape))

    first, second, x, y = arguments = [Value(shape, "u32") for shape in shapes]
    keys = first, second, apply("xor", apply("xor", first, second), _THREEFRY_PARITY)
    x, y = apply("add", x, first), apply("add", y, second)
    for group in range(1, 6):
        for bits in _THREEFRY_ROTATIONS[1 - group % 2]:
            x = apply("add", x, y)
            y = apply(
                "or", apply("shift_left", y, bits), apply("shift_right_logical", y, 32 - bits)
            )
            y = apply("xor", x, y)
        x = apply("add", x, keys[group % 3])
        y = apply("add", apply("add", y, keys[(group + 1) % 3]), group)
    return Region(arguments, operations, [x, y])


def _fresh(values: list[Value], copies: dict[Value, Value]) -> list[Value]:
    for value in values:
        copies[value] = Value(value.shape, value.dtype)
    return [copies[value] for value in values]


def _keeps_type(operation: Operation) -> bool:
    if operation.name not in ("convert", "reshape"):
        return False
    (before,), (after,) = operation.operands, operation.results
    return (before.shape, before.dtype) == (after.shape, after.dtype)


def _drop_unchanged(operation: Operation) -> None:
    """JAX passes a loop's constants through it. As captured values they need no copy."""
    if operation.name == "while":
        test, body = operation.regions
        for k, first in enumerate(operation.operands):
            if _original(body.results[k]) is body.arguments[k]:
                for value in (test.arguments[k], body.arguments[k], operation.results[k]):
                    value.same_as = first
        lists = [operation.operands, test.arguments, body.arguments, body.results]
    elif operation.name == "case":
        lists = [arm.results for arm in operation.regions]
        for result, *given in zip(operation.results, *lists, strict=True):
            if len(set(map(_original, given))) == 1:
                result.same_as = given[0]
    else:
        return
    changes = [result.same_as is None for result in operation.results]
    for values in (*lists, operation.results):
        values[:] = [value for value, is_kept in zip(values, changes, strict=True) if is_kept]


def _original(value: Value) -> Value:
    while value.same_as is not None:
        value = value.same_as
    return value


def _tidied(region: Region) -> Region:
    results = list(map(_original, region.results))
    needed, kept = dict.fromkeys(results), []
    for operation in reversed(region.operations):
        if any([needed.pop(x, False) is None for x in operation.results]):  # noqa: C419
            operation.operands = list(map(_original, operation.operands))
            operation.regions = list(map(_tidied, operation.regions))
            needed.update(dict.fromkeys(operation.inputs))
            kept.append(operation)
    captured = [value for value in needed if value not in region.arguments]
    return Region(region.arguments, kept[::-1], results, captured)


def _type(source: Any) -> tuple[tuple[int, ...], str]:
    if not isinstance(source, ir.RankedTensorType):
        raise UnsupportedError(f"the type {source}")
    element = str(source.element_type)
    dtype = "bool" if element == "i1" else element.replace("ui", "u")
    if dtype not in NUMPY_TYPES:
        raise UnsupportedError(f"the type {element}")
    if math.prod(source.shape) > MOST_ENTRIES:
        raise UnsupportedError(f"arrays of more than {MOST_ENTRIES:,} entries")
    return tuple(source.shape), dtype


def _attribute(source: Any) -> Any:
    if isinstance(source, ir.DenseElementsAttr):
        return _array(source)
    if isinstance(source, ir.DenseI64ArrayAttr):
        return list(source)
    if isinstance(source, ir.IntegerAttr | ir.BoolAttr | ir.StringAttr | ir.FlatSymbolRefAttr):
        return source.value
    text = str(source)
    if choice := re.fullmatch(r"#stablehlo<\w+ (\w+)>", text):
        return choice[1]
    # Dimension numbers, whose empty lists are not printed.
    fields = re.findall(r"(\w+) = (\[[\d, ]*\]|\d+)", text)
    return {name: [int(x) for x in re.findall(r"\d+", numbers)] for name, numbers in fields}


def _array(source: Any) -> np.ndarray:
    shape, name = _type(source.type)
    dtype = NUMPY_TYPES[name]
    if source.is_splat:
        return np.broadcast_to(np.array(source.get_splat_value().value).astype(dtype), shape)
    # NumPy cannot read the buffers of the next two types.
    if name == "bool":
        return np.array([source[k] for k in range(len(source))], bool).reshape(shape)
    if name == "bf16":
        return _bfloat16s(str(source).partition(">")[0]).reshape(shape)
    return np.array(source, dtype).reshape(shape)


def _bfloat16s(text: str) -> np.ndarray:
    """MLIR prints many as their bytes. Of a few, it prints a NaN or an infinity as its bits."""
    dtype = NUMPY_TYPES["bf16"]
    if '"' in text:
        return np.frombuffer(bytes.fromhex(text.split('"')[1][2:]), dtype)
    words = re.findall(r"-?\d[\w.+-]*", text)
    return np.array(
        [np.uint16(int(x, 16)).view(dtype) if "x" in x else float(x) for x in words], dtype
    )
