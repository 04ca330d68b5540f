"""A kernel's loads and stores in LLVM IR.

The kernel is given a table of int64 pairs: each buffer's address, and the length of its first axis.
A "run" buffer holds run after run. Scratch memory is laid out [buffer, entry, run of the group],
where a group is the lanes of a vector or the threads of a GPU's warp.
"""

import functools
import itertools
import math

from wqljax.engines.kernel.llvm_text import Text, element_type, integers, mangled, vector_type
from wqljax.engines.kernel.scalars import BITS, Buffer, Node, Store
from wqljax.engines.kernel.schedule import Schedule

# With a group of 16, every buffer in scratch memory then starts a cache line.
_ALIGNMENT = 8
# Narrower vector units have slow gathers or none, and no scatters. An access for each lane is
# quicker there than what LLVM makes of them.
_LEAST_WIDTH_FOR_GATHERS = 16


def item_bytes(buffer: Buffer) -> int:
    return max(1, BITS[buffer.dtype] // 8)


def scratch_offsets(schedule: Schedule) -> list[int]:
    """In bytes for each run. The last is the total."""
    sizes = (-(-x.size * item_bytes(x) // _ALIGNMENT) * _ALIGNMENT for x in schedule.scratch)
    return list(itertools.accumulate(sizes, initial=0))


def constant_arrays(schedule: Schedule, space: str) -> list[str]:
    lines = []
    for k, buffer in enumerate(schedule.constants):
        assert buffer.contents is not None
        content = buffer.contents.tobytes()
        escaped = "\\" + content.hex("\\")
        lines.append(
            f'@c{k} = private {space} constant [{len(content)} x i8] c"{escaped}", align 16'
        )
    return lines


def alias_tags(schedule: Schedule) -> list[str]:
    """Each buffer is a type of its own, which tells LLVM that no two overlap."""
    count = len(schedule.buffers + schedule.scratch + schedule.constants)
    return ['!0 = !{!"buffers"}'] + [
        f'!{2 * k + 1} = !{{!"{k}", !0}}\n!{2 * k + 2} = !{{!{2 * k + 1}, !{2 * k + 1}, i64 0}}'
        for k in range(count)
    ]


class Memory:
    """For a function with the arguments %table, %first, %runs, %scratch and %member.

    The lanes take the runs from %first on. Lanes past the last run repeat it, and so store what it
    stores. With one lane, %member is the run's place in its group.
    """

    def __init__(self, text: Text, schedule: Schedule, group: int, pointer: str) -> None:
        self._text, self._schedule, self._group, self._pointer = text, schedule, group, pointer
        self._width, self._has_gathers = text.width, text.width >= _LEAST_WIDTH_FOR_GATHERS
        self._indices = vector_type("i32", text.width)
        every = schedule.buffers + schedule.scratch + schedule.constants
        self._tags = {buffer: f"!tbaa !{2 * k + 2}" for k, buffer in enumerate(every)}
        self._offsets = dict(zip(schedule.scratch, scratch_offsets(schedule), strict=False))
        self.rows, self._start = functools.cache(self._rows), functools.cache(self._start_of)
        self._lane_offsets = functools.cache(self._lane_offsets_of)

    def load(self, loads: list[Node]) -> None:
        """Define loads that differ only in their offsets."""
        text, buffer = self._text, loads[0].value.buffer
        base, element = loads[0].args[0] if loads[0].args else None, _stored_type(buffer)
        wanted, lanes = sorted(node.value.offset for node in loads), text.lanes(loads[0])
        found: dict[int, str] = {}
        indices = self._lane_indices(buffer, base)
        if indices is None:
            for offset in wanted:
                where = f"{self._pointer} {self._address(buffer, base, offset)}"
                kind, tag = vector_type(element, lanes), self._tags[buffer]
                found[offset] = text.let(f"load {kind}, {where}, align {item_bytes(buffer)}, {tag}")
        else:
            found = self._gather_all(buffer, indices, wanted)
        for node in loads:
            name = found[node.value.offset]
            if buffer.dtype == "bool":
                name = text.let(f"icmp ne {vector_type('i8', lanes)} {name}, zeroinitializer")
            text.define(node, name)

    def store(self, store: Store, mask: str | None) -> None:
        """In the lanes that `mask` marks; by default, in all."""
        text, buffer, width = self._text, store.buffer, self._width
        kind = vector_type(_stored_type(buffer), width)
        values = [text.value(node, width) for node in store.values]
        if buffer.dtype == "bool":
            values = [text.let(f"zext {vector_type('i1', width)} {x} to {kind}") for x in values]
        if (indices := self._lane_indices(buffer, store.base)) is not None:
            self._scatter_all(buffer, indices, store.offset, values, mask)
            return
        for offset, value in enumerate(values, store.offset):
            address = self._address(buffer, store.base, offset)
            where = f"{self._pointer} {address}, align {item_bytes(buffer)}, {self._tags[buffer]}"
            if mask is not None:
                old = text.let(f"load {kind}, {where}")
                value = text.let(f"select <{width} x i1> {mask}, {kind} {value}, {kind} {old}")
            text.add(f"store {kind} {value}, {where}")

    def _field(self, buffer: Buffer, column: int) -> str:
        place = 2 * self._schedule.buffers.index(buffer) + column
        address = self._text.let_first(f"getelementptr i64, {self._pointer} %table, i64 {place}")
        return self._text.let_first(f"load i64, {self._pointer} {address}")

    def _rows(self, buffer: Buffer) -> str:
        if not buffer.is_resizable:
            return str(buffer.shape[0] if buffer.shape else 1)
        return self._text.let_first(f"trunc i64 {self._field(buffer, 1)} to i32")

    def _size(self, buffer: Buffer) -> str:
        return self._text.let_first(f"mul i32 {self.rows(buffer)}, {math.prod(buffer.shape[1:])}")

    def _start_of(self, buffer: Buffer) -> str:
        let, pointer = self._text.let_first, self._pointer
        if buffer.kind == "constant":
            return f"@c{self._schedule.constants.index(buffer)}"
        if buffer.kind == "scratch":
            start = let(
                f"getelementptr i8, {pointer} %scratch, i64 {self._offsets[buffer] * self._group}"
            )
            return let(f"getelementptr {_stored_type(buffer)}, {pointer} {start}, i64 %member")
        start = let(f"inttoptr i64 {self._field(buffer, 0)} to {pointer}")
        if buffer.kind == "shared":
            return start
        before = let(f"mul i64 %first, {let(f'zext i32 {self._size(buffer)} to i64')}")
        return let(f"getelementptr {_stored_type(buffer)}, {pointer} {start}, i64 {before}")

    def _lane_offsets_of(self, buffer: Buffer) -> str:
        text, kind, counting = self._text, self._indices, integers(range(self._width))
        if buffer.kind == "scratch":
            return counting
        left = text.let_first(f"trunc i64 {text.let_first('sub i64 %runs, %first')} to i32")
        last = text.splat("i32", text.let_first(f"sub i32 {left}, 1"))
        is_real = text.let_first(f"icmp ult {kind} {counting}, {last}")
        lanes = text.let_first(
            f"select <{self._width} x i1> {is_real}, {kind} {counting}, {kind} {last}"
        )
        return text.let_first(f"mul {kind} {lanes}, {text.splat('i32', self._size(buffer))}")

    def _stride(self, buffer: Buffer) -> int:
        return self._group if buffer.kind == "scratch" else 1

    def _address(self, buffer: Buffer, base: Node | None, offset: int) -> str:
        """Of an entry whose index is the same in all lanes."""
        text, address = self._text, self._start(buffer)
        entry = f"[{self._stride(buffer)} x {_stored_type(buffer)}]"
        if base is not None:
            address = text.let(
                f"getelementptr {entry}, {self._pointer} {address}, i32 {text.value(base)}"
            )
        if offset:
            address = text.let(f"getelementptr {entry}, {self._pointer} {address}, i32 {offset}")
        return address

    def _lane_indices(self, buffer: Buffer, base: Node | None) -> str | None:
        """Each lane's index from the buffer's start, or None if one plain access serves all."""
        text, kind = self._text, self._indices
        if self._width == 1 or (buffer.kind != "run" and base not in text.varying):
            return None
        if base is None:
            return self._lane_offsets(buffer)
        indices = text.value(base, self._width)
        if buffer.kind == "scratch":
            indices = text.let(f"mul {kind} {indices}, splat (i32 {self._group})")
        if buffer.kind in ("run", "scratch"):
            indices = text.let(f"add {kind} {indices}, {self._lane_offsets(buffer)}")
        return indices

    def _pointers(self, buffer: Buffer, indices: str, offset: int) -> tuple[str, str]:
        start = f"{_stored_type(buffer)}, ptr {self._address(buffer, None, offset)}"
        return f"<{self._width} x ptr>", self._text.let(
            f"getelementptr {start}, {self._indices} {indices}"
        )

    def _has_rows(self, buffer: Buffer) -> bool:
        """Whether a lane's neighbouring entries can be moved as one."""
        return buffer.kind != "scratch" and item_bytes(buffer) == 4

    def _gather_all(self, buffer: Buffer, indices: str, wanted: list[int]) -> dict[int, str]:
        """Nothing is read outside the span of `wanted`, which lies within the buffer."""
        text, width, element = self._text, self._width, _stored_type(buffer)
        found: dict[int, str] = {}
        starts = functools.cache(lambda: self._each_lane(indices))

        def gather(offset: int, element: str) -> str:
            if not self._has_gathers:
                return self._load_each(self._places(buffer, starts(), offset), element)
            if item_bytes(buffer) < 4:
                return self._gather_narrow(buffer, indices, offset)
            return self._gather(self._pointers(buffer, indices, offset), element)

        for offset in wanted:
            if offset in found:
                continue
            near = sum(offset <= other < offset + 4 for other in wanted) * self._has_rows(buffer)
            if near > 1 and wanted[-1] - wanted[0] >= 3:
                first = min(offset, wanted[-1] - 3)
                found.update(enumerate(self._load_rows(buffer, starts(), first), first))
            elif near > 1 and offset + 1 in wanted:
                kind, pairs = f"<{2 * width} x {element}>", gather(offset, "i64")
                both = text.let(f"bitcast <{width} x i64> {pairs} to {kind}")
                for k in (0, 1):
                    found[offset + k] = text.shuffle(
                        kind, both, "poison", [*range(k, 2 * width, 2)]
                    )
            else:
                found[offset] = gather(offset, element)
        return found

    def _gather(self, pointers: tuple[str, str], element: str) -> str:
        kind = vector_type(element, self._width)
        return self._text.call(
            kind,
            f"masked.gather.{mangled(element, self._width)}.v{self._width}p0",
            pointers,
            ("i32", "4"),
            (f"<{self._width} x i1>", "splat (i1 true)"),
            (kind, "poison"),
        )

    def _gather_narrow(self, buffer: Buffer, indices: str, offset: int) -> str:
        """No CPU gathers bytes, so read the aligned word around each, which is in the same page."""
        text, kind, size = self._text, self._indices, item_bytes(buffer)
        address = text.let_first(f"ptrtoint ptr {self._start(buffer)} to i64")
        start = text.let_first(f"inttoptr i64 {text.let_first(f'and i64 {address}, -4')} to ptr")
        past = text.let_first(f"and i32 {text.let_first(f'trunc i64 {address} to i32')}, 3")
        past = text.let_first(f"add i32 {past}, {offset * self._stride(buffer) * size}")
        past = text.splat("i32", past)
        place = text.let(
            f"add {kind} {text.let(f'mul {kind} {indices}, splat (i32 {size})')}, {past}"
        )
        word = text.let(f"lshr {kind} {place}, splat (i32 2)")
        pointers = text.let(f"getelementptr i32, ptr {start}, {kind} {word}")
        found = self._gather((f"<{self._width} x ptr>", pointers), "i32")
        byte = text.let(f"and {kind} {place}, splat (i32 3)")
        found = text.let(f"lshr {kind} {found}, {text.let(f'shl {kind} {byte}, splat (i32 3)')}")
        return text.let(f"trunc {kind} {found} to {vector_type(_stored_type(buffer), self._width)}")

    def _each_lane(self, indices: str) -> list[str]:
        """Through memory, which is quicker than taking lanes out of a register."""
        text = self._text
        slot = text.let_first(f"alloca {self._indices}")
        text.add(f"store volatile {self._indices} {indices}, ptr {slot}")
        places = (text.let(f"getelementptr i32, ptr {slot}, i32 {k}") for k in range(self._width))
        return [text.let(f"load volatile i32, ptr {place}") for place in places]

    def _places(self, buffer: Buffer, starts: list[str], offset: int) -> list[str]:
        """Each lane's address, as a load or a store spells it."""
        start = f"{_stored_type(buffer)}, ptr {self._address(buffer, None, offset)}"
        addresses = [self._text.let(f"getelementptr {start}, i32 {index}") for index in starts]
        return [f"ptr {x}, align {item_bytes(buffer)}, {self._tags[buffer]}" for x in addresses]

    def _load_each(self, places: list[str], element: str) -> str:
        text, kind, found = self._text, vector_type(element, self._width), "poison"
        for lane, place in enumerate(places):
            entry = text.let(f"load {element}, {place}")
            found = text.let(f"insertelement {kind} {found}, {element} {entry}, i32 {lane}")
        return found

    def _store_each(self, places: list[str], element: str, value: str) -> None:
        text, kind = self._text, vector_type(element, self._width)
        for lane, place in enumerate(places):
            entry = text.let(f"extractelement {kind} {value}, i32 {lane}")
            text.add(f"store {element} {entry}, {place}")

    def _load_rows(self, buffer: Buffer, starts: list[str], offset: int) -> list[str]:
        """Four neighbouring entries: a short load for each lane, and then 4 x 4 transpositions."""
        text, width, element = self._text, self._width, _stored_type(buffer)
        kind, places = vector_type(element, width), self._places(buffer, starts, offset)
        rows = [text.let(f"load <4 x {element}>, {place}") for place in places]

        def joined(parts: list[str]) -> str:
            if len(parts) == 1:
                return parts[0]
            half = len(parts) // 2
            low, high = joined(parts[:half]), joined(parts[half:])
            return text.shuffle(f"<{4 * half} x {element}>", low, high, [*range(8 * half)])

        def mixed(a: str, b: str, *picks: int) -> str:
            lanes = [k + pick % 4 + pick // 4 * width for k in range(0, width, 4) for pick in picks]
            return text.shuffle(kind, a, b, lanes)

        a, b, c, d = (joined(rows[k::4]) for k in range(4))
        halves = [(mixed(a, b, *x), mixed(c, d, *x)) for x in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return [mixed(*pair, *x) for pair in halves for x in ((0, 1, 4, 5), (2, 3, 6, 7))]

    def _scatter_all(
        self, buffer: Buffer, indices: str, offset: int, values: list[str], mask: str | None
    ) -> None:
        text, width, stored = self._text, self._width, _stored_type(buffer)
        together = 2 if self._has_rows(buffer) else 1
        starts = None if self._has_gathers or mask else self._each_lane(indices)
        for first in range(0, len(values), together):
            (value, *second), element = values[first : first + together], stored
            if second:
                lanes = [k + half for k in range(width) for half in (0, width)]
                both = text.shuffle(vector_type(stored, width), value, second[0], lanes)
                element = "i64"
                value = text.let(f"bitcast <{2 * width} x {stored}> {both} to <{width} x i64>")
            if starts:
                self._store_each(self._places(buffer, starts, offset + first), element, value)
                continue
            text.call(
                "void",
                f"masked.scatter.{mangled(element, width)}.v{width}p0",
                (vector_type(element, width), value),
                self._pointers(buffer, indices, offset + first),
                ("i32", str(item_bytes(buffer))),
                (f"<{width} x i1>", mask or "splat (i1 true)"),
            )


def _stored_type(buffer: Buffer) -> str:
    return "i8" if buffer.dtype == "bool" else element_type(buffer.dtype)
