"""Choose the engine for a function, and say so when the best one cannot be used."""

import warnings
from typing import Any

from wqljax.engines import processors
from wqljax.engines.kernel import UnsupportedError, cpu, cuda
from wqljax.engines.tracing import Compiled, Traced
from wqljax.engines.vmap import Vmapped

ENGINES = ("kernel", "vmap")


class Selector:
    """For one sweep, which gives each warning once. `engine` is None for the fastest that works."""

    def __init__(self, engine: str | None = None) -> None:
        self._engine = engine
        self._warned: set[str] = set()

    def compile(self, traced: Traced, subject: str, *, is_hot: bool = True) -> Compiled:
        """`subject` is named in messages. A function that each run calls once is not hot, and its
        kernel stays on the CPU.
        """
        gpus = processors.nvidia_gpus()
        if not (gpus or processors.on_cpu()) and self._engine == "kernel":
            raise ValueError("the kernel engine needs a CPU or an NVIDIA GPU; use the vmap engine")
        if not (gpus or processors.on_cpu()) or self._engine == "vmap":
            return Vmapped(traced)
        try:
            on_cpu = cpu.compile(traced, is_hot=is_hot)
        except Exception as error:
            # Whatever the generator's fault, the vmap engine can still run valid JAX.
            is_known = isinstance(error, UnsupportedError)
            cause = f"it does not support {error}" if is_known else f"compiling raised {error!r}"
            problem = f"the kernel engine cannot run {subject}: {cause}"
            self.fall_back(problem, "vmap engine, which is slower")
            return Vmapped(traced)
        return (
            _GpuOrCpu(cuda.GpuKernel(traced, gpus, on_cpu), on_cpu, self)
            if gpus and is_hot
            else on_cpu
        )

    def fall_back(self, problem: str, instead: str) -> None:
        if self._engine == "kernel":
            raise ValueError(problem)
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"{problem}. Falling back to the {instead}", stacklevel=2)


class _GpuOrCpu:
    """The CPU's kernel is the fallback, since a failed launch can leave JAX without its GPU too."""

    def __init__(self, on_gpu: Compiled, on_cpu: Compiled, selector: Selector) -> None:
        self._current, self._on_cpu, self._selector = on_gpu, on_cpu, selector
        self.workers = on_gpu.workers

    @property
    def engine(self) -> str:
        return self._current.engine

    @property
    def copy_seconds(self) -> float:
        return self._current.copy_seconds

    def __call__(self, shared: Any, run: Any, state: Any, /) -> Any:
        try:
            return self._current(shared, run, state)
        except cuda.GpuError as error:
            self._selector.fall_back(f"the GPU kernel failed: {error}", "CPU's kernel")
            self._current = self._on_cpu
            return self._current(shared, run, state)
