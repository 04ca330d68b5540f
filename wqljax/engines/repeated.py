"""Call a compiled step many times on the same arrays, which Python may edit between the calls."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from wqljax.engines.kernel.cpu import CpuKernel
from wqljax.engines.tracing import Compiled


class Repeated:
    """Each call replaces `state`, in place, by the function's result, which has the same shapes.

    Attributes:
        shared, state: NumPy copies of those arguments.
    """

    def __init__(self, compiled: Compiled, shared: Any, run: Any, state: Any) -> None:
        # In C order, so that a kernel works on these very arrays.
        self.shared, self.state = jax.tree.map(lambda x: np.array(x, order="C"), (shared, state))
        self._compiled, self._run = compiled, run
        self._call: Callable[[], None] = self._call_and_copy
        if isinstance(compiled, CpuKernel):
            self._call = compiled.in_place(self.shared, run, self.state)

    def __call__(self) -> None:
        self._call()

    def _call_and_copy(self) -> None:
        # XLA's result may share the memory of an argument, which is about to be overwritten.
        result = jax.tree.map(np.array, self._compiled(self.shared, self._run, self.state))
        jax.tree.map(np.copyto, self.state, result)
