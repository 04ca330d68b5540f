"""Print a scheduled program as an LLVM function of one run, or of a run in each vector lane.

In lanes, a branch or a loop that runs may take differently is made under a mask. Every lane
computes, and only those of the mask store or keep a result. No instruction has a fast-math flag, so
LLVM may neither fuse nor reorder arithmetic, and the width changes no bit.
"""

import collections
from collections.abc import Sequence

from wqljax.engines.kernel import llvm_memory
from wqljax.engines.kernel.llvm_text import Text, element_type, mangled
from wqljax.engines.kernel.scalars import BITS, Arm, Block, Branch, Loop, Node, Store
from wqljax.engines.kernel.schedule import Schedule

# Subnormal numbers count as 0, as in XLA. Stds decay to them, and many CPUs are then very slow.
FLUSHING = '"denormal-fp-math"="preserve-sign" "denormal-fp-math-f32"="preserve-sign"'
# For floats, signed integers and unsigned ones.
_INSTRUCTIONS = {
    **{name: (f"f{name}", name, name) for name in ("add", "sub", "mul")},
    **{name: (f"f{name}", f"s{name}", f"u{name}") for name in ("div", "rem")},
    **{name: (name, name, name) for name in ("and", "or", "xor", "shl")},
    **{name: (f"fcmp o{name}", f"icmp s{name}", f"icmp u{name}") for name in ("lt", "le")},
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "neg": ("fneg", "", ""),
}
_INTRINSICS = {"abs": ("fabs", "", ""), "min": ("", "smin", "umin"), "max": ("", "smax", "umax")}
# In lanes, an arm of up to this many nodes costs less than a test for skipping it.
_SHORT_ARM = 16
# LLVM turns a choice that it takes to be this lopsided into a branch.
_AS_BRANCH = ', !prof !{!"branch_weights", i32 1, i32 1000}'


class Module:
    """Functions of one program, with what they declare. `space` is that of the GPU's memory."""

    def __init__(self, schedule: Schedule, space: str = "") -> None:
        self._schedule, self._space = schedule, space
        self.declarations: set[str] = set()
        self.functions: list[str] = []

    def add_function(self, name: str, width: int, group: int, attributes: str) -> None:
        """Its arguments are those that `llvm_memory.Memory` describes."""
        text, pointer = Text(width, self._schedule.varying, self.declarations), f"ptr {self._space}"
        memory = llvm_memory.Memory(text, self._schedule, group, pointer)
        _Printer(text, memory, self._schedule, predicts=group == 1).block(self._schedule.root, None)
        self.functions.append(
            f"define internal void @{name}({pointer} %table, i64 %first, i64 %runs, "
            f"{pointer} %scratch, i64 %member) nounwind {FLUSHING} {attributes} "
            f"{{\n{text}\nret void\n}}"
        )

    def __str__(self) -> str:
        constants = llvm_memory.constant_arrays(self._schedule, self._space)
        tags = llvm_memory.alias_tags(self._schedule)
        return "\n".join([*constants, *self.functions, *sorted(self.declarations), *tags, ""])


class _Printer:
    """Carries and results pass through stack slots, which LLVM turns into registers."""

    def __init__(
        self, text: Text, memory: llvm_memory.Memory, schedule: Schedule, predicts: bool
    ) -> None:
        self._text, self._memory, self._live = text, memory, schedule.live
        self._predicts = predicts
        self._invariant = schedule.invariant
        self._mask_type = f"<{text.width} x i1>"

    def block(self, block: Block, mask: str | None) -> None:
        self._items(block.body, mask)

    def _items(self, items: Sequence[object], mask: str | None) -> None:
        rows = collections.defaultdict(list)
        for item in items:
            if isinstance(item, Node) and item.op == "load":
                rows[item.args, item.value.buffer, item.value.version].append(item)
        for item in items:
            if isinstance(item, Node):
                if item.op != "load":
                    self._text.define(
                        item, self._hidden_from_loop_optimiser(item, self._compute(item))
                    )
                elif loads := rows.pop((item.args, item.value.buffer, item.value.version), None):
                    self._memory.load(loads)
            elif isinstance(item, Store):
                self._memory.store(item, mask)
            elif isinstance(item, Loop):
                self._loop(item, mask)
            elif isinstance(item, Branch):
                self._branch(item, mask)

    def _compute(self, node: Node) -> str:
        text, op = self._text, node.op
        if op == "rows":
            return text.let(f"add i32 {self._memory.rows(node.value)}, 0")
        lanes, source = text.lanes(node), node.args[-1].dtype
        kind, family = text.type_of(node.args[-1], lanes), "fi".find(source[0])
        if op == "select":
            test = f"{text.type_of(node.args[0])} {text.value(node.args[0])}"
            chosen, otherwise = (text.value(arg, lanes) for arg in node.args[1:])
            hint = _AS_BRANCH if self._predicts and _is_argmax_step(node) else ""
            return text.let(f"select {test}, {kind} {chosen}, {kind} {otherwise}{hint}")
        values = [text.value(arg, lanes) for arg in node.args]
        if op in _INSTRUCTIONS:
            flag = " nsw" if source == "index" and op in ("add", "sub", "mul") else ""
            return text.let(f"{_INSTRUCTIONS[op][family]}{flag} {kind} {', '.join(values)}")
        if op in ("bitcast", "convert"):
            cast = op if op == "bitcast" else _conversion(source, node.dtype)
            return text.let(f"{cast} {kind} {values[0]} to {text.type_of(node)}")
        name = _INTRINSICS[op][family] if op in _INTRINSICS else op
        arguments = [(kind, value) for value in values] + [("i1", "false")] * (op == "ctlz")
        return text.call(kind, f"{name}.{mangled(element_type(source), lanes)}", *arguments)

    def _hidden_from_loop_optimiser(self, node: Node, name: str) -> str:
        """Hide a random key, or its sum with a loop's counter, from LLVM's loop optimiser. That
        spends seconds on ways to regroup their many terms, and finds only slower ones.
        """
        is_sum = node.op == "add" and node.dtype == "u32" and node not in self._text.varying
        if is_sum and (node in self._invariant or any(map(_is_step_counter, node.args))):
            return self._text.let(f'call i32 asm "", "=r,0"(i32 {name}) nounwind memory(none)')
        return name

    def _loop(self, loop: Loop, mask: str | None) -> None:
        text, condition = self._text, loop.exit.condition
        head, body, end = text.label(), text.label(), text.label()
        carries, results = self._slots(loop.carries), self._slots(loop.results)
        self._assign(carries, loop.carries, loop.initial)
        is_masked = condition in text.varying
        if is_masked:
            active = text.let_first(f"alloca {self._mask_type}")
            text.add(f"store {self._mask_type} {mask or 'splat (i1 true)'}, ptr {active}")
            self._assign(results, loop.results, loop.initial)
        text.add(f"br label %{head}\n{head}:")
        self._read(carries, loop.carries)
        mask = text.let(f"load {self._mask_type}, ptr {active}") if is_masked else mask
        # A lane's result is its carry on the turn when it leaves.
        self._assign(results, loop.results, loop.carries, mask if is_masked else None)

        exit = loop.block.body.index(loop.exit)
        self._items(loop.block.body[:exit], mask)
        mask, goes_on = self._narrowed(mask, condition)
        if is_masked:
            text.add(f"store {self._mask_type} {mask}, ptr {active}")
        text.add(f"br i1 {goes_on}, label %{body}, label %{end}\n{body}:")
        self._items(loop.block.body[exit + 1 :], mask)
        self._assign(carries, loop.carries, loop.following)
        text.add(f"br label %{head}\n{end}:")
        self._read(results, loop.results)

    def _branch(self, branch: Branch, mask: str | None) -> None:
        text, results = self._text, self._slots(branch.results)

        def is_short(arm: Arm) -> bool:
            most = _SHORT_ARM if arm.condition in text.varying else 0
            body = arm.block.body
            return len(body) <= most and all(isinstance(x, Node) and x.op != "load" for x in body)

        for number, arm in enumerate(sorted(branch.arms, key=is_short, reverse=True)):
            if number == 0 and is_short(arm):
                self.block(arm.block, mask)
                self._assign(results, branch.results, arm.values)
                continue
            if number == 0:
                for k, slot in results.items():
                    text.add(f"store {text.type_of(branch.results[k])} zeroinitializer, ptr {slot}")
            taken, end = text.label(), text.label()
            inner, is_taken = self._narrowed(mask, arm.condition)
            text.add(f"br i1 {is_taken}, label %{taken}, label %{end}\n{taken}:")
            self.block(arm.block, inner)
            lanes = inner if arm.condition in text.varying else None
            self._assign(results, branch.results, arm.values, lanes)
            text.add(f"br label %{end}\n{end}:")
        self._read(results, branch.results)

    def _narrowed(self, mask: str | None, condition: Node) -> tuple[str | None, str]:
        """The mask of the lanes in which the condition holds too, and whether there is any."""
        text, holds = self._text, self._text.value(condition)
        if condition not in text.varying:
            return mask, holds
        mask = holds if mask is None else text.let(f"and {self._mask_type} {mask}, {holds}")
        return mask, text.call("i1", f"vector.reduce.or.v{text.width}i1", (self._mask_type, mask))

    def _slots(self, nodes: Sequence[Node]) -> dict[int, str]:
        live = {k: node for k, node in enumerate(nodes) if node in self._live}
        return {k: self._text.let_first(f"alloca {self._text.type_of(x)}") for k, x in live.items()}

    def _assign(
        self,
        slots: dict[int, str],
        targets: Sequence[Node],
        sources: Sequence[Node],
        mask: str | None = None,
    ) -> None:
        text = self._text
        for k, slot in slots.items():
            kind, value = text.type_of(targets[k]), text.value(sources[k], text.lanes(targets[k]))
            if mask is not None:
                old = text.let(f"load {kind}, ptr {slot}")
                value = text.let(f"select {self._mask_type} {mask}, {kind} {value}, {kind} {old}")
            text.add(f"store {kind} {value}, ptr {slot}")

    def _read(self, slots: dict[int, str], nodes: Sequence[Node]) -> None:
        for k, slot in slots.items():
            self._text.define(
                nodes[k], self._text.let(f"load {self._text.type_of(nodes[k])}, ptr {slot}")
            )


def _is_step_counter(node: Node) -> bool:
    """A loop over an array has a counter of the type "index", and must stay open to vectorising."""
    return node.op == "bitcast" and (node.args[0].op, node.args[0].dtype) == ("carry", "i32")


def _is_argmax_step(select: Node) -> bool:
    """A lone run on a CPU branches on these. The processor then guesses the next action, and starts
    on the next step size before this update is done.
    """
    test, chosen, _ = select.args
    return (
        select.dtype == "i32" and chosen.is_constant and test.op == "lt" and test.args[0].is_float
    )


def _conversion(source: str, target: str) -> str:
    is_wider = BITS[target] > BITS[source]
    if source[0] == "f" and target[0] == "f":
        return "fpext" if is_wider else "fptrunc"
    if source[0] == "f":
        return "fptosi" if target[0] == "i" else "fptoui"
    if target[0] == "f":
        return "sitofp" if source[0] == "i" else "uitofp"
    return "trunc" if not is_wider else "sext" if source[0] == "i" else "zext"
