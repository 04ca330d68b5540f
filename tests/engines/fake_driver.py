"""A stand-in for cuda.bindings.driver. It runs the GPU's LLVM IR on the CPU, thread by thread."""

import contextlib
import ctypes
import functools
import re
import sys
import threading
import types

import jax
import llvmlite.binding as llvm

from wqljax.engines import processors
from wqljax.engines.kernel import build, cpu, cuda

SUCCESS, LAUNCH_FAILED = 0, 719
_THREAD = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, *[ctypes.c_uint64] * 5)
# The LLVM IR of each PTX that was made.
_TEXTS = {}


def for_the_cpu(text):
    """The entry point takes the block's and the thread's numbers as its first two arguments."""
    text = re.sub(r"\n[^\n]*@llvm\.nvvm\.read[^\n]*", "", text)
    entry = f"void @{cuda.ENTRY}("
    return text.replace(f"ptx_kernel {entry}", f"{entry}i32 %block.32, i32 %thread.32, ")


@functools.cache
def compiled(text):
    machine = cpu.host().machine()
    module = build.optimised(for_the_cpu(text), machine, llvm.create_context(), is_thorough=False)
    return build.Kernel(machine.emit_object(module), [], [], 0)


class FakeDriver:
    CUdevice_attribute = types.SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=0,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=1,
    )

    def __init__(self, monkeypatch):
        self.capability, self.fails_from, self.corrupts = (8, 6), None, False
        # Each launch's device, blocks, and first and last run.
        self.launches = []
        self._allocations, self._current = [], threading.local()
        emit, memory = cuda.Gpu.emit, cuda._Device._memory

        def emit_and_keep(target, schedule):
            ptx = emit(target, schedule)
            _TEXTS[ptx] = cuda.kernel_text(schedule)
            return ptx

        @contextlib.contextmanager
        def poisoned_memory(device, size):
            with memory(device, size) as first:
                ctypes.memset(first, 0xFF, size + 64)
                self._allocations.append(whole := range(first, first + size + 1))
                yield first
                self._allocations.remove(whole)
                assert ctypes.string_at(first + size, 64) == b"\xff" * 64

        monkeypatch.setattr(cuda.Gpu, "emit", emit_and_keep)
        monkeypatch.setattr(cuda._Device, "_memory", poisoned_memory)
        monkeypatch.setattr(cuda, "_device", functools.cache(cuda._Device))
        monkeypatch.setattr(processors, "nvidia_gpus", jax.local_devices)
        monkeypatch.setitem(sys.modules, "cuda.bindings", types.SimpleNamespace(driver=self))

    def cuInit(self, flags):
        return (SUCCESS,)

    def cuDeviceGet(self, ordinal):
        return SUCCESS, ordinal

    def cuDeviceGetAttribute(self, attribute, device):
        return SUCCESS, self.capability[attribute]

    def cuDevicePrimaryCtxRetain(self, device):
        return SUCCESS, device

    def cuCtxSetCurrent(self, context):
        self._current.device = context
        return (SUCCESS,)

    def cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        return SUCCESS, (self._current.device, compiled(_TEXTS[image[:-1]]))

    def cuModuleGetFunction(self, module, name):
        return SUCCESS, (module[0], cpu._load(module[1], (name.decode(),)))

    def cuMemcpyHtoD(self, target, source, size):
        assert self._is_on_device(target, size)
        ctypes.memmove(target, source, size)
        return (SUCCESS,)

    def cuMemcpyDtoH(self, target, source, size):
        assert self._is_on_device(source, size)
        ctypes.memmove(target, source, size)
        if self.corrupts:
            ctypes.c_uint8.from_address(target).value ^= 1
        return (SUCCESS,)

    def cuLaunchKernel(self, function, *rest):
        (device, library), (blocks, *shape, shared_bytes, stream, (values, kinds), extra) = (
            function,
            rest,
        )
        assert device == self._current.device
        assert (shape, shared_bytes, stream, extra) == ([1, 1, cuda.BLOCK, 1, 1], 0, 0, 0)
        assert kinds == (ctypes.c_uint64,) * 5
        table, start, end, scratch, block_bytes = values
        assert self._is_on_device(ctypes.c_uint64.from_address(table).value, 0)
        assert self._is_on_device(scratch, blocks * block_bytes)
        self.launches.append((device, blocks, start, end))
        for block in reversed(range(blocks)):
            for thread in range(cuda.BLOCK):
                _THREAD(library[cuda.ENTRY])(block, thread, *values)
        return (SUCCESS,)

    def cuCtxSynchronize(self):
        has_failed = self.fails_from is not None and len(self.launches) >= self.fails_from
        return (LAUNCH_FAILED if has_failed else SUCCESS,)

    def _is_on_device(self, address, size):
        return any(address in x and address + size in x for x in tuple(self._allocations))
