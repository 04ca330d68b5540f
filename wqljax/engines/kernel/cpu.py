"""Kernels on a CPU: a run in each lane of a vector, and a thread on each core."""

import ctypes
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np

from wqljax.engines.kernel import UnsupportedError, build
from wqljax.engines.kernel.llvm_ir import Module
from wqljax.engines.kernel.schedule import Schedule, share_in_table_loops
from wqljax.engines.kernel.stablehlo import MOST_ENTRIES
from wqljax.engines.processors import cpu_threads
from wqljax.engines.tracing import Traced

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
# A full vector of runs takes about as long as this many runs one at a time.
_FEWEST_RUNS_IN_LANES = 4
_MOST_SCRATCH_BYTES_IN_LANES = 2**28
# Shares of a program's work that are in loops over long arrays.
_SHARE_WORTH_VECTORISING, _MOST_DIVERGING_SHARE = 0.25, 0.5
# More than one, so that a slow core or a slow run holds up little.
_TASKS_PER_THREAD = 16
_CACHE_LINE = 64
_LIBRARY_NUMBERS = itertools.count()

# How to make a thread treat subnormal numbers as 0, and how to undo it.
_FLUSHING = {
    "x86": (
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
        "%old = alloca i32\n%new = alloca i32\ncall void @llvm.x86.sse.stmxcsr(ptr %old)\n"
        f"store i32 {0x9FC0}, ptr %new\ncall void @llvm.x86.sse.ldmxcsr(ptr %new)",
        "call void @llvm.x86.sse.ldmxcsr(ptr %old)",
    ),
    "arm": (
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
        "%old = call i64 @llvm.aarch64.get.fpcr()\n"
        f"call void @llvm.aarch64.set.fpcr(i64 {1 << 24})",
        "call void @llvm.aarch64.set.fpcr(i64 %old)",
    ),
}
_FAMILIES = {"x86_64": "x86", "aarch64": "arm", "arm64": "arm"}


@dataclasses.dataclass(frozen=True)
class Cpu:
    """A target. Its code has the entry point `alone`, and `in_lanes` if that pays."""

    triple: str
    name: str
    features: str
    width: int
    # Code that each run passes through once is compiled quickly, not well.
    is_hot: bool = True

    def machine(self) -> llvm.TargetMachine:
        options: Any = {"opt": 2 * self.is_hot, "reloc": "pic", "codemodel": "small", "jit": True}
        return build.llvm_target(self.triple).create_target_machine(
            self.name, self.features, **options
        )

    def emit(self, schedule: Schedule) -> bytes:
        return self.machine().emit_object(self.module(schedule))

    def module(self, schedule: Schedule) -> llvm.ModuleRef:
        """Both entry points at once, so that no number of runs needs new code."""
        machine, context = self.machine(), llvm.create_context()
        is_thorough = self.is_hot and share_in_table_loops(schedule) > _SHARE_WORTH_VECTORISING
        module = build.optimised(
            self._text(schedule, "alone", 1), machine, context, is_thorough=is_thorough
        )
        # A lane that needs no pass over its table would wait for those that do. Alone, a run has
        # the vector unit for that pass.
        if (
            self.is_hot
            and self.width > 1
            and share_in_table_loops(schedule, diverging=True) < _MOST_DIVERGING_SHARE
        ):
            text = self._text(schedule, "in_lanes", self.width)
            module.link_in(build.optimised(text, machine, context, is_thorough=False))
        return module

    def _text(self, schedule: Schedule, name: str, width: int) -> str:
        if (family := _FAMILIES.get(self.triple.partition("-")[0])) is None:
            raise UnsupportedError(f"the processor {self.triple}")
        declarations, flush, restore = _FLUSHING[family]
        module = Module(schedule)
        module.add_function(f"{name}.body", width, width, 'noinline "min-legal-vector-width"="512"')
        return f"""{module}
{declarations}
define void @{name}(ptr %table, i64 %start, i64 %end, ptr %scratch) nounwind {{
entry:
{flush}
br label %turn
turn:
%first = phi i64 [%start, %entry], [%next, %turn]
call void @{name}.body(ptr %table, i64 %first, i64 %end, ptr %scratch, i64 0)
%next = add i64 %first, {width}
%more = icmp slt i64 %next, %end
br i1 %more, label %turn, label %done
done:
{restore}
ret void
}}"""


@functools.cache
def host() -> Cpu:
    features = llvm.get_host_cpu_features()
    width = 16 if features.get("avx512f") else 8
    return Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), width)


def compile(traced: Traced, *, is_hot: bool = True) -> "CpuKernel":
    return CpuKernel(traced, dataclasses.replace(host(), is_hot=is_hot))


class CpuKernel:
    engine, copy_seconds = "cpu-kernel", 0.0

    def __init__(self, traced: Traced, target: Cpu) -> None:
        self._traced, self._kernel = traced, build.kernel_for(traced, target)
        self._width = target.width if b"in_lanes" in self._kernel.code else 1
        self._loaded = _load(self._kernel, ("alone", "in_lanes")[: 1 + (self._width > 1)])
        self.workers = cpu_threads()

    def __call__(self, shared: Any, run: Any, state: Any, /) -> Any:
        buffers = build.Buffers(self._kernel, self._traced, (shared, run, state))
        table = buffers.table([x.ctypes.data for x in buffers.arrays])
        width = self._width if self._suits_lanes(buffers) else 1
        entry = _ENTRY(self._loaded["alone" if width == 1 else "in_lanes"])
        size = width * math.ceil(buffers.runs / (width * self.workers * _TASKS_PER_THREAD))

        # It holds the arrays and the code, which must outlive a call that Ctrl-C has left.
        def work(first: int) -> None:
            scratch = np.empty(width * self._kernel.scratch_bytes + _CACHE_LINE, np.uint8)
            aligned = scratch.ctypes.data + -scratch.ctypes.data % _CACHE_LINE
            entry(table.ctypes.data, first, min(first + size, buffers.runs), aligned)

        pool = ThreadPoolExecutor(self.workers, "wqljax-kernel")
        try:
            list(pool.map(work, range(0, buffers.runs, size)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return buffers.results()

    def in_place(self, shared: Any, run: Any, state: Any) -> Callable[[], None]:
        """A quick call on this thread, for a function that returns a new `state`.

        It reads the NumPy arrays of `shared` and `state` anew each time, and overwrites the latter.
        """
        buffers = build.Buffers(self._kernel, self._traced, (shared, run, state))
        table = buffers.table([x.ctypes.data for x in buffers.arrays])
        own = jax.tree.leaves(state)
        pairs = zip(own, jax.tree.leaves(buffers.results()), strict=True)
        moved = [(x, y) for x, y in pairs if x.size and x.ctypes.data != y.ctypes.data]
        # A result may lie in the array of another part of the state, which is about to be filled.
        is_tangled = any(np.may_share_memory(x, y) for x in own for _, y in moved)
        scratch = np.empty(self._kernel.scratch_bytes + _CACHE_LINE, np.uint8)
        aligned = scratch.ctypes.data + -scratch.ctypes.data % _CACHE_LINE
        launch = functools.partial(
            _ENTRY(self._loaded["alone"]), table.ctypes.data, 0, buffers.runs, aligned
        )

        # The default holds what the addresses point to.
        def call(_held: Any = (self, buffers, table, scratch)) -> None:
            launch()
            for target, result in [(x, y.copy()) for x, y in moved] if is_tangled else moved:
                target[...] = result

        return call

    def _suits_lanes(self, buffers: build.Buffers) -> bool:
        own = buffers.arrays[self._traced.shared :]
        return (
            buffers.runs > (_FEWEST_RUNS_IN_LANES - 1) * self.workers
            and self._width * self._kernel.scratch_bytes <= _MOST_SCRATCH_BYTES_IN_LANES
            and self._width * max(x.size for x in own) // buffers.runs <= MOST_ENTRIES
        )


@functools.lru_cache(maxsize=256)
def _load(kernel: build.Kernel, names: tuple[str, ...]) -> llvm.ResourceTracker:
    """The addresses of these entry points, which stay valid while the result is held."""
    library = llvm.JITLibraryBuilder().add_object_img(kernel.code).add_current_process()
    for name in names:
        library.export_symbol(name)
    return library.link(_linker(), f"kernel-{next(_LIBRARY_NUMBERS)}")


@functools.cache
def _linker() -> llvm.LLJIT:
    # Unlike the default, JITLink keeps code and constants within reach of 32-bit offsets.
    return llvm.create_lljit_compiler(host().machine(), use_jit_link=True)
