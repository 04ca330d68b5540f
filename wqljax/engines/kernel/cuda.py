"""Kernels on NVIDIA GPUs: the CPU's code for one run, with a thread for each run.

The driver compiles the PTX. Device memory comes from JAX, which by default has taken most of it.
"""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np

from wqljax.engines.kernel import build
from wqljax.engines.kernel.llvm_ir import FLUSHING, Module
from wqljax.engines.kernel.schedule import Schedule
from wqljax.engines.tracing import Compiled, Traced

ENTRY = "run_threads"
# A block is one warp, so that a few hundred runs already spread over many multiprocessors.
BLOCK = 32
# PTX for one of these also runs on every later GPU.
_ARCHITECTURES = (90, 80, 75)
_MOST_SCRATCH_BYTES = 2**30
_ALIGNMENT = 256
# The first launch is checked on a full block and a part of one, for this many steps.
_TRIAL_RUNS, _TRIAL_STEPS = BLOCK + 3, 64


class GpuError(RuntimeError):
    """The kernel could not be launched, or its numbers are not those of the CPU."""


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A target, such as Gpu(90) for sm_90."""

    architecture: int

    def emit(self, schedule: Schedule) -> bytes:
        triple = "nvptx64-nvidia-cuda"
        machine = build.llvm_target(triple).create_target_machine(f"sm_{self.architecture}", opt=2)
        module = build.optimised(
            kernel_text(schedule), machine, llvm.create_context(), is_thorough=False
        )
        return machine.emit_assembly(module).encode()


def kernel_text(schedule: Schedule) -> str:
    """Each block has `block_bytes` of scratch memory. Threads past the last run do nothing."""
    space = "addrspace(1)"
    module, pointer = Module(schedule, space), f"ptr {space}"
    module.add_function("one_run", 1, BLOCK, "alwaysinline")
    return f"""{module}
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
define ptx_kernel void @{ENTRY}(i64 %table, i64 %start, i64 %end, i64 %scratch, i64 %block_bytes)
{FLUSHING} {{
%block.32 = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
%thread.32 = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
%block = zext i32 %block.32 to i64
%thread = zext i32 %thread.32 to i64
%before = mul i64 %block, {BLOCK}
%place = add i64 %before, %thread
%run = add i64 %start, %place
%is_real = icmp slt i64 %run, %end
br i1 %is_real, label %work, label %done
work:
%offset = mul i64 %block, %block_bytes
%address = add i64 %scratch, %offset
%own = inttoptr i64 %address to {pointer}
%entries = inttoptr i64 %table to {pointer}
call void @one_run({pointer} %entries, i64 %run, i64 %end, {pointer} %own, i64 %thread)
br label %done
done:
ret void
}}"""


class GpuKernel:
    """It leaves its arguments as they were, so that a call that fails can be made on the CPU."""

    engine = "cuda-kernel"

    def __init__(self, traced: Traced, devices: Sequence[Any], on_cpu: Compiled) -> None:
        self._traced, self._devices, self._on_cpu = traced, devices, on_cpu
        self.workers, self.copy_seconds = len(devices), 0.0

    def __call__(self, shared: Any, run: Any, state: Any, /) -> Any:
        runs, began = len(jax.tree.leaves((run, state))[0]), time.perf_counter()
        size = math.ceil(runs / self.workers)
        shares = [slice(first, first + size) for first in range(0, runs, size)]

        gpus = list(map(_device, self._devices[: len(shares)]))
        kernels = [build.kernel_for(self._traced, gpu.target) for gpu in gpus]
        for gpu, kernel in zip(gpus, kernels, strict=True):
            if kernel not in gpu.checked:
                self._check(gpu, kernel, shared, (run, state))
                gpu.checked.add(kernel)

        def launch(gpu: _Device, kernel: build.Kernel, rows: slice) -> Any:
            return gpu.run(kernel, self._traced, (shared, *_rows_of((run, state), rows)))

        pool = ThreadPoolExecutor(len(shares), "wqljax-gpu")
        try:
            parts = list(pool.map(launch, gpus, kernels, shares))
        finally:
            pool.shutdown(wait=False)
        whole = parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *parts)
        self.copy_seconds = time.perf_counter() - began - max(gpu.busy_seconds for gpu in gpus)
        return whole

    def _check(self, gpu: "_Device", kernel: build.Kernel, shared: Any, own: Any) -> None:
        shared = jax.tree.map(lambda x: min(x, _TRIAL_STEPS) if isinstance(x, int) else x, shared)
        rows = slice(_TRIAL_RUNS)
        found = gpu.run(kernel, self._traced, (shared, *_rows_of(own, rows)))
        expected = self._on_cpu(shared, *_rows_of(own, rows))
        for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            # Processors differ in the bits of a NaN.
            if not np.all((ours == theirs) | ((ours != ours) & (theirs != theirs))):
                raise GpuError(
                    f"in a trial of {_TRIAL_STEPS} steps, its numbers differed from the CPU's"
                )


def _rows_of(tree: Any, rows: slice) -> Any:
    """A copy."""
    return jax.tree.map(lambda x: np.asarray(x)[rows].copy(), tree)


class _Device:
    """One GPU, through the context that JAX uses too."""

    def __init__(self, device: Any) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise GpuError(
                "cuda-bindings is not installed; install wqljax's `cuda` extra"
            ) from error
        self._driver, self._device = driver, device
        self._call("cuInit", 0)
        handle = self._call("cuDeviceGet", device.local_hardware_id)
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)
        parts = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
        attributes = (getattr(driver.CUdevice_attribute, name) for name in parts)
        major, minor = (self._call("cuDeviceGetAttribute", x, handle) for x in attributes)
        older = [x for x in _ARCHITECTURES if x <= 10 * major + minor]
        if not older:
            raise GpuError(f"it needs compute capability 7.5 or later, not {major}.{minor}")
        self.target = Gpu(older[0])
        self.checked: set[build.Kernel] = set()
        # Of the last launches.
        self.busy_seconds = 0.0
        self._function = functools.cache(self._load)

    def run(self, kernel: build.Kernel, traced: Traced, arguments: Any) -> Any:
        """One allocation holds the table, the arrays, and the scratch memory."""
        buffers = build.Buffers(kernel, traced, arguments)
        arrays, block_bytes = buffers.arrays, BLOCK * kernel.scratch_bytes
        blocks = min(
            math.ceil(buffers.runs / BLOCK), max(1, _MOST_SCRATCH_BYTES // (block_bytes or 1))
        )
        sizes = [16 * len(arrays), *(x.nbytes for x in arrays), blocks * block_bytes]
        offsets = list(itertools.accumulate((x + -x % _ALIGNMENT for x in sizes), initial=0))
        with self._memory(offsets[-1]) as first:
            table, *addresses, scratch = (first + offset for offset in offsets[:-1])
            given = zip(addresses, arrays[: len(traced.arguments)], strict=False)
            for address, array in ((table, buffers.table(addresses)), *given):
                if array.size:
                    self._call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
            function, began = self._function(kernel), time.perf_counter()
            for start in range(0, buffers.runs, blocks * BLOCK):
                end = min(start + blocks * BLOCK, buffers.runs)
                values = (table, start, end, scratch, block_bytes)
                shape = (math.ceil((end - start) / BLOCK), 1, 1, BLOCK, 1, 1)
                parameters = values, (ctypes.c_uint64,) * len(values)
                self._call("cuLaunchKernel", function, *shape, 0, 0, parameters, 0)
            self._call("cuCtxSynchronize")
            self.busy_seconds = time.perf_counter() - began
            for k in kernel.results:
                if arrays[k].size:
                    self._call(
                        "cuMemcpyDtoH", arrays[k].ctypes.data, addresses[k], arrays[k].nbytes
                    )
        return buffers.results()

    @contextlib.contextmanager
    def _memory(self, size: int) -> Iterator[int]:
        """The address of that many bytes. The device's context is current meanwhile."""
        try:
            # Of few sizes, since XLA compiles the filling of each.
            step = 1 << max(20, size.bit_length() - 3)
            words = (size + -size % step) // 4
            held = jnp.zeros(words, jnp.uint32, device=self._device).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            raise GpuError(f"{size:,} bytes could not be allocated: {error}") from error
        self._call("cuCtxSetCurrent", self._context)
        yield held.unsafe_buffer_pointer()

    def _load(self, kernel: build.Kernel) -> Any:
        module = self._call("cuModuleLoadData", kernel.code + b"\0")
        return self._call("cuModuleGetFunction", module, ENTRY.encode())

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self._driver, name)(*arguments)
        except Exception as error:
            # The bindings raise several types if the driver is missing or too old.
            raise GpuError(f"{name} raised {error!r}") from error
        if status != 0:
            raise GpuError(f"{name} returned {getattr(status, 'name', status)}")
        return results[0] if results else None


_device = functools.cache(_Device)
