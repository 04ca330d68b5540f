"""StableHLO's operations that move entries: views of an array, and writes to a part of one.

Every index is clamped before it reaches memory, also where the operation then discards the entry.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wqljax.engines.kernel import half_precision
from wqljax.engines.kernel.arrays import (
    UNROLLED,
    Array,
    Lazy,
    Position,
    Stored,
    Unrolled,
    filled,
    for_each,
    indexable,
    positions,
    ravel,
    storage_type,
    unravel,
)
from wqljax.engines.kernel.elementwise import convert
from wqljax.engines.kernel.half_precision import node_type
from wqljax.engines.kernel.scalars import BITS, Code, Index, Node, split_offset, where
from wqljax.engines.kernel.stablehlo import Operation

Combine = Callable[..., list[Node]]
# A gather that has more entries to choose among reads them from memory.
_MOST_CHOICES = 16


def _view(
    operation: Operation, entry: Callable[[Position], Node], *sources: Array, **options: bool
) -> Lazy:
    (result,) = operation.results
    return Lazy(sources[0].code, result.shape, result.dtype, entry, sources, **options)


def constant(code: Code, operation: Operation) -> Array:
    contents, dtype = operation.attributes["value"], operation.results[0].dtype
    if contents.size and not any(contents.strides):
        return filled(contents.shape, dtype, code.constant(node_type(dtype), contents.flat[0]))
    if contents.size > UNROLLED:
        return Stored.constant(code, contents, dtype)
    nodes = [code.constant(node_type(dtype), x) for x in contents.flat]
    return Unrolled(code, contents.shape, dtype, nodes)


def iota(code: Code, operation: Operation) -> Array:
    axis, (result,) = operation.attributes["iota_dimension"], operation.results
    return Lazy(
        code, result.shape, result.dtype, lambda at: convert(code.index(at[axis]), result.dtype)
    )


def _broadcast(operation: Operation, x: Array) -> Array:
    axes = operation.attributes["broadcast_dimensions"]
    if x.size == 1:
        return filled(operation.results[0].shape, x.dtype, x.nodes()[0])
    if x.size == operation.results[0].size and axes == sorted(axes):
        return _reshape(operation, x)
    pairs = list(zip(axes, x.shape, strict=True))
    return _view(operation, lambda at: x.at(tuple(0 if n == 1 else at[k] for k, n in pairs)), x)


def _reshape(operation: Operation, x: Array) -> Array:
    shape, code = operation.results[0].shape, x.code
    if isinstance(x, Stored):
        return Stored(code, shape, x.dtype, x.buffer)
    if isinstance(x, Unrolled):
        return Unrolled(code, shape, x.dtype, x.nodes())

    def entry(at: Position) -> Node:
        is_squeeze = [n for n in shape if n > 1] == [n for n in x.shape if n > 1]
        if not is_squeeze or (at, shape) in code.flat_indices:
            return x.at(unravel(code, ravel(code, at, shape), x.shape))
        kept = (index for index, n in zip(at, shape, strict=True) if n > 1)
        return x.at(tuple(next(kept) if n > 1 else 0 for n in x.shape))

    return _view(operation, entry, x, keeps_places=True)


def _transpose(operation: Operation, x: Array) -> Array:
    order = operation.attributes["permutation"]
    return _view(operation, lambda at: x.at(tuple(at[order.index(k)] for k in range(len(at)))), x)


def _reverse(operation: Operation, x: Array) -> Array:
    axes = operation.attributes["dimensions"]

    def entry(at: Position) -> Node:
        return x.at(tuple(x.shape[k] - 1 - i if k in axes else i for k, i in enumerate(at)))

    return _view(operation, entry, x)


def _slice(operation: Operation, x: Array) -> Array:
    starts, strides = operation.attributes["start_indices"], operation.attributes["strides"]

    def entry(at: Position) -> Node:
        return x.at(tuple(i * k + first for i, k, first in zip(at, strides, starts, strict=True)))

    return _view(operation, entry, x)


def concatenate(operation: Operation, *parts: Array) -> Array:
    """Part by part, since one loop over the result would compute every part at every entry."""
    axis, (result,), code = operation.attributes["dimension"], operation.results, parts[0].code
    if result.size <= UNROLLED:
        grids = [np.array(x.nodes(), object).reshape(x.shape) for x in parts]
        return Unrolled(
            code, result.shape, result.dtype, np.concatenate(grids, axis).ravel().tolist()
        )
    target, first = Stored.blank(code, result.shape, result.dtype), 0
    for part in parts:
        _write_at(target, replaced((0,) * len(part.shape), axis, first), part)
        first += part.shape[axis]
    return target


def padded(x: Array, fill: Node, at: Position, lows: Sequence[int], steps: Sequence[int]) -> Node:
    """The entry of `x` with `lows` entries before it, and its own `steps` apart."""
    inside, source = x.code.constant("bool", x.size > 0), []
    for index, low, step, length in zip(at, lows, steps, x.shape, strict=True):
        index = x.code.index(index - low)
        inside &= (index >= 0) & (index <= (length - 1) * step)
        inside &= (index % step).eq(0) if step > 1 else True
        source.append(clamped(index / step, length - 1))
    return (
        fill
        if inside.is_constant and not inside.value
        else where(inside, x.at(tuple(source)), fill)
    )


def _pad(operation: Operation, x: Array, fill: Array) -> Array:
    lows, gaps = (operation.attributes[name] for name in ("edge_padding_low", "interior_padding"))
    node, steps = fill.at(()), [gap + 1 for gap in gaps]
    return _view(operation, lambda at: padded(x, node, at, lows, steps), x, is_free=False)


def _bitcast(operation: Operation, x: Array) -> Array:
    dtype = operation.results[0].dtype
    old, new = (BITS[storage_type(name)] for name in (x.dtype, dtype))

    def bits(at: Position) -> Node:
        return half_precision.encode(x.at(at), x.dtype).view(f"u{old}")

    def entry(at: Position) -> Node:
        if old == new:
            found = bits(at)
        elif old > new:
            found = bits(at[:-1]) >> (x.code.index(at[-1]) * new).to(f"u{old}")
        else:
            parts = (bits((*at, k)).to(f"u{new}") << k * old for k in range(new // old))
            found = functools.reduce(operator.or_, parts)
        return half_precision.decode(found.to(f"u{new}").view(storage_type(dtype)), dtype)

    return _view(operation, entry, x, keeps_places=old == new)


def _dynamic_slice(operation: Operation, x: Array, *starts: Array) -> Array:
    corner = _corner(x, operation.results[0].shape, starts)
    return _view(operation, lambda at: x.at(_shifted(corner, at)), x)


def _corner(x: Array, shape: tuple[int, ...], starts: Sequence[Array]) -> Position:
    return tuple(clamped(start.at(()), x.length(k) - shape[k]) for k, start in enumerate(starts))


class _Windows:
    """The dimension numbers of a gather or a scatter, which are the same under other names."""

    def __init__(self, numbers: dict[str, Any], names: str, indices: Array, rank: int) -> None:
        lists = [numbers.get(name, []) for name in (*names.split(), "index_vector_dim")]
        self._window_axes, dropped, self._indexed, self._batches, self._index_batches, vector = (
            lists
        )
        self._indices, self._vector_axis, self._rank = indices, (vector or [0])[0], rank
        self._spanned = [k for k in range(rank) if k not in (*dropped, *self._batches)]

    def sizes(self, shape: tuple[int, ...]) -> list[int]:
        sizes = dict(zip(self._spanned, (shape[k] for k in self._window_axes), strict=True))
        return [sizes.get(axis, 1) for axis in range(self._rank)]

    def locate(self, at: Position) -> tuple[dict[int, Node], Position]:
        """For an entry of the windows: its window's start on each indexed axis, and its offset."""
        batch, vector = (
            [i for k, i in enumerate(at) if k not in self._window_axes],
            self._vector_axis,
        )
        has_vector = vector < len(self._indices.shape)

        def in_indices(k: int) -> Position:
            return (*batch[:vector], k, *batch[vector:]) if has_vector else tuple(batch)

        offsets = dict(zip(self._spanned, (at[k] for k in self._window_axes), strict=True))
        offsets.update(
            zip(self._batches, (in_indices(0)[k] for k in self._index_batches), strict=True)
        )
        starts = {axis: self._indices.at(in_indices(k)) for k, axis in enumerate(self._indexed)}
        return starts, tuple(offsets.get(axis, 0) for axis in range(self._rank))


_GATHER = (
    "offset_dims collapsed_slice_dims start_index_map operand_batching_dims "
    "start_indices_batching_dims"
)
_SCATTER = (
    "update_window_dims inserted_window_dims scatter_dims_to_operand_dims input_batching_dims "
    "scatter_indices_batching_dims"
)


def _gather(operation: Operation, x: Array, indices: Array) -> Array:
    x, sizes = indexable(x, _MOST_CHOICES), operation.attributes["slice_sizes"]
    indices = indexable(indices) if operation.results[0].size > UNROLLED else indices
    windows = _Windows(operation.attributes["dimension_numbers"], _GATHER, indices, len(x.shape))

    def entry(at: Position) -> Node:
        starts, offsets = windows.locate(at)
        corner = [clamped(starts.get(k, 0), n - sizes[k]) for k, n in enumerate(x.shape)]
        return x.at(_shifted(corner, offsets))

    return _view(operation, entry, x, indices, is_free=False)


def update_slice(target: Array, update: Array, starts: Sequence[Array]) -> Array:
    """A stored `target` is overwritten."""
    corner = _corner(target, update.shape, starts)
    if not isinstance(target, Stored):
        for at in positions(update.shape):
            target = _with_entry(target, _shifted(corner, at), update.at(at))
        return target
    _write_at(target, corner, update)
    return target


def _write_at(target: Stored, corner: Position, update: Array) -> None:
    def write(some: list[Position]) -> None:
        target.write([(_shifted(corner, at), update.at(at)) for at in some])

    for_each(target.code, update.shape, write)


def scatter(
    operation: Operation,
    targets: list[Array],
    indices: Array,
    updates: list[Array],
    combine: Combine,
) -> list[Array]:
    """Updates are applied in order, and a window that does not fit is skipped."""
    code, shape, targets = indices.code, targets[0].shape, list(targets)
    numbers = operation.attributes["scatter_dimension_numbers"]
    windows = _Windows(numbers, _SCATTER, indices, len(shape))
    sizes = windows.sizes(updates[0].shape)

    def write(some: list[Position]) -> None:
        for at in some:
            starts, offsets = windows.locate(at)
            corner = [clamped(starts.get(k, 0), n - sizes[k]) for k, n in enumerate(shape)]
            place, fits = _shifted(corner, offsets), code.constant("bool", True)
            for axis, start in starts.items():
                fits &= code.index(corner[axis]).to(start.dtype).eq(start)
            old = [target.at(place) for target in targets]
            for k, new in enumerate(combine(*old, *(update.at(at) for update in updates))):
                targets[k] = _with_entry(targets[k], place, where(fits, new, old[k]))

    if targets[0].size:
        for_each(code, updates[0].shape, write)
    return targets


def _with_entry(target: Array, place: Position, node: Node) -> Array:
    if isinstance(target, Stored):
        target.write([(place, node)])
        return target
    flat = target.code.index(ravel(target.code, place, target.shape))
    nodes = [where(flat.eq(k), node, old) for k, old in enumerate(target.nodes())]
    return Unrolled(target.code, target.shape, target.dtype, nodes)


def clamped(index: Index, highest: Index) -> Index:
    """An integer of any type, as an index from 0 to `highest`."""
    if isinstance(index, int):
        return max(0, min(index, highest)) if isinstance(highest, int) else 0
    if BITS[index.dtype] < 32:
        index = index.to("i32")
    if index.dtype[0] == "i":
        index = index.max(0).view(f"u{BITS[index.dtype]}")
    found = index.min(index.code.index(highest).to(index.dtype)).to("index")
    return found.value if found.is_constant else found


def _shifted(corner: Sequence[Index], at: Position) -> Position:
    sums = (first + index for first, index in zip(corner, at, strict=True))
    return tuple(x if split_offset(x)[0] is not None else split_offset(x)[1] for x in sums)


def replaced(at: Position, axis: int, index: Index) -> Position:
    return (*at[:axis], index, *at[axis + 1 :])


VIEWS: dict[str, Callable[..., Array]] = {
    "bitcast_convert": _bitcast,
    "broadcast_in_dim": _broadcast,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "transpose": _transpose,
}
