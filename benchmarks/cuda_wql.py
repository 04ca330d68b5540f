"""Compile and launch cuda_wql.cu, the hand-written peer on one GPU. It needs CuPy."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.vector_wql import padded_tables
from wqljax.mdps.tasks.paper import PaperTask

_BLOCK = 32


def source(sizes: list[int]) -> str:
    constants = "constexpr int S = {}, A = {}, K = {};\n".format(*sizes)
    return constants + Path(__file__).with_suffix(".cu").read_text()


def prepare(paper: PaperTask) -> Callable[[int, int], float]:
    """A function of (runs, steps) that returns the mean reward a step."""
    import cupy

    sizes, tables, start = padded_tables(paper)
    kernel, on_gpu = cupy.RawKernel(source(sizes), "sweep"), list(map(cupy.asarray, tables))
    task = (
        *on_gpu,
        np.int32(start),
        np.float32(paper.q_max),
        np.int32(paper.build().horizon or -1),
    )

    def run(runs: int, steps: int) -> float:
        earned = cupy.empty(runs, np.float32)
        kernel((-(-runs // _BLOCK),), (_BLOCK,), (*task, np.int32(steps), np.int32(runs), earned))
        return float(earned.get().mean())

    return run
