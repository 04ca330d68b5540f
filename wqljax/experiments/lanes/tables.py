"""Reads and writes of one row, at an index that differs between lanes."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from wqljax.experiments.lanes.small_arrays import LARGEST_SMALL_ARRAY, Split, vectors_of
from wqljax.experiments.mapped import FIRST, LAST, Mapped

_COMBINE: dict[str, Any] = {
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}
WRITES = ("dynamic_update_slice", *_COMBINE)
# So few rows are quicker to choose among than to index.
FEW_ROWS = 8
_WRITES_PER_PASS = 4


class Flat(Mapped):
    """Held in one dimension. If a loop reshaped it, XLA would divide in every read."""

    def __init__(self, flat: Array, shape: Sequence[int], axis: int | None) -> None:
        super().__init__(None, axis)
        self.flat, self.shape = flat, shape

    @property
    def array(self) -> Array:
        return self.flat.reshape(self.shape)


def flattened(value: Mapped) -> Flat:
    if isinstance(value, Flat):
        return value
    array = value.array
    return Flat(jnp.ravel(array), jnp.shape(array), value.axis)


def is_one_row(equation: JaxprEqn) -> bool:
    """Whether a read or a write is of `table[i, j, ...]`, with one number for each index."""
    name, shapes = equation.primitive.name, _shapes(equation.invars)
    if name in _COMBINE:
        table, indices, row = shapes
        numbers, depth = equation.params["dimension_numbers"], len(table) - len(row)
        leading = tuple(range(depth))
        return (
            (indices, row) == ((depth,), table[depth:])
            and numbers.scatter_dims_to_operand_dims == numbers.inserted_window_dims == leading
            and (name != "scatter" or equation.params["update_jaxpr"] is None)
        )
    window = shapes[1] if name in WRITES else equation.params["slice_sizes"]
    return math.prod(window[: _depth(shapes[0], window)]) == 1 and math.prod(window) > 0


def is_short(equation: JaxprEqn) -> bool:
    """Whether a row is short enough to have code of its own for each of its numbers."""
    name = equation.primitive.name
    row = equation.invars[2 if name in _COMBINE else 1] if name in WRITES else equation.outvars[0]
    return 0 < math.prod(_shapes([row])[0]) <= LARGEST_SMALL_ARRAY


def read(equation: JaxprEqn, values: Sequence[Mapped], lanes: int) -> Split:
    """`dynamic_slice`."""
    shape, window = _shapes(equation.invars)[0], equation.params["slice_sizes"]
    index = [_widened(x.array) for x in values[1 : 1 + _depth(shape, window)]]
    return Split(_read_row(values[0], index, shape, lanes), window)


def write(equation: JaxprEqn, values: Sequence[Mapped], lanes: int) -> Flat:
    """`dynamic_update_slice`, or `table.at[i, j, ...].set(row)`, `.add(row)` and the like."""
    table, (shape, *others) = values[0], _shapes(equation.invars)
    if equation.primitive.name not in _COMBINE:
        index = [_widened(x.array) for x in values[2 : 2 + _depth(shape, others[0])]]
        return _write_row(table, index, shape, vectors_of(values[1], lanes))
    index = list(map(_widened, vectors_of(values[1], lanes)))
    old = _read_row(table, index, shape, lanes)
    new = list(map(_COMBINE[equation.primitive.name], old, vectors_of(values[2], lanes)))
    if equation.params["mode"] != lax.GatherScatterMode.CLIP:
        for at, size in zip(index, shape, strict=False):
            new = [jnp.where((at >= 0) & (at < size), *both) for both in zip(new, old, strict=True)]
    return _write_row(table, index, shape, new)


def is_in_one_place(equation: JaxprEqn, differ: Sequence[bool]) -> bool:
    """Whether this is a `dynamic_update_slice` at the same index in every lane."""
    return equation.primitive.name == "dynamic_update_slice" and not any(differ[2:])


def write_in_one_place(values: Sequence[Mapped], lanes: int) -> Mapped:
    """All lanes' rows at once. `vmap` would make a scatter of it."""
    table, row, *index = values
    axis = FIRST if table.axis is None else table.axis
    corner = [x.array for x in index]
    lane = jnp.zeros_like(corner[0])
    corner = [lane, *corner] if axis == FIRST else [*corner, lane]
    arrays = table.along(axis, lanes), row.along(axis, lanes)
    return Mapped(lax.dynamic_update_slice(*arrays, corner, allow_negative_indices=False), axis)


def _read_row(table: Mapped, index: list[Array], shape: Sequence[int], lanes: int) -> list[Array]:
    rows, width = math.prod(shape[: len(index)]), math.prod(shape[len(index) :])
    if table.axis == LAST and rows <= FEW_ROWS:
        row, flat = _row_number(index, shape, lanes), flattened(table).flat
        cells = table.vectors if isinstance(table, Split) else jnp.split(flat, rows * width)
        found = cells[:width]
        for number in range(1, rows):
            is_it, others = row == number, cells[number * width : (number + 1) * width]
            found = [lax.select(is_it, *both) for both in zip(others, found, strict=True)]
        return found
    (first, stride), flat = _places(table.axis, index, shape, lanes), flattened(table).flat
    options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return [flat.at[first + k * stride].get(**options) for k in range(width)]


def _write_row(table: Mapped, index: list[Array], shape: Sequence[int], new: list[Array]) -> Flat:
    """Lane by lane, since XLA's scatter cannot run inside a native loop."""
    lanes = len(new[0])
    stored = flattened(Mapped(table.along(FIRST, lanes), FIRST) if table.axis is None else table)
    first, stride = _places(stored.axis, index, shape, lanes)
    first = first.astype(jnp.uint32)

    def write_some(number: Array, flat: Array) -> Array:
        for offset in range(_WRITES_PER_PASS):
            lane = [number * _WRITES_PER_PASS + offset]
            at = lax.dynamic_slice(first, lane, [1])[0]
            for k, vector in enumerate(new):
                value = lax.dynamic_slice(vector, lane, [1])
                flat = lax.dynamic_update_slice(flat, value, [at + k * stride])
        return flat

    passes = np.uint32(lanes // _WRITES_PER_PASS)
    flat = lax.fori_loop(np.uint32(0), passes, write_some, stored.flat)
    return Flat(flat, stored.shape, stored.axis)


def _places(
    axis: int | None, index: list[Array], shape: Sequence[int], lanes: int
) -> tuple[Array, int]:
    """Where each lane's row begins in the flat table, and how far apart its numbers lie."""
    first = _row_number(index, shape, lanes) * math.prod(shape[len(index) :])
    lane = jnp.arange(lanes, dtype=jnp.int32)
    if axis == LAST:
        return first * lanes + lane, lanes
    return (first if axis is None else first + lane * math.prod(shape)), 1


def _row_number(index: list[Array], shape: Sequence[int], lanes: int) -> Array:
    row = jnp.zeros(lanes, jnp.int32)
    for at, size in zip(index, shape, strict=False):
        row = row * size + jnp.clip(at, 0, size - 1).astype(jnp.int32)
    return row


def _widened(index: Array) -> Array:
    """A table's length may not fit a narrow index's own type."""
    return index if jnp.result_type(index).itemsize >= 4 else jnp.asarray(index, jnp.int32)


def _depth(shape: Sequence[int], window: Sequence[int]) -> int:
    """How many leading axes are indexed."""
    return max((axis + 1 for axis in range(len(shape)) if window[axis] != shape[axis]), default=0)


def _shapes(atoms: Any) -> list[tuple[int, ...]]:
    return [atom.aval.shape for atom in atoms]
