"""Build and call vector_wql.cc, the hand-written peer on every core. It needs g++ with OpenMP."""

import ctypes
import functools
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from wqljax.mdps.simulator import Simulator
from wqljax.mdps.tasks.paper import PaperTask

# The most runs that the C++ code keeps in flight.
BATCH = 64
# The vectors in flight, and whether to read by gathers. The fastest pair depends on the processor.
BUILDS = [(2, 0), (2, 1), (4, 0), (4, 1)]


def padded_tables(paper: PaperTask) -> tuple[list[int], list[np.ndarray], int]:
    """The sizes (states, actions, outcomes), the tables of a hand-written kernel, and the start."""
    mdp = paper.build()
    simulator = Simulator.of(mdp)
    terminal = np.zeros(mdp.num_states, np.int32)
    terminal[simulator.next_state[simulator.terminates]] = 1
    cumulative = ((simulator.outcomes.thresholds + 1.0) / 2**32).astype(np.float32)
    sizes = [mdp.num_states, mdp.num_actions, simulator.outcomes.width]
    return (
        sizes,
        [simulator.next_state, cumulative, simulator.reward, terminal],
        int(mdp.initial.argmax()),
    )


@functools.cache
def _compiled(vectors: int, gather: int) -> Callable[..., float]:
    source = Path(__file__).with_suffix(".cc")
    flags = ["-O3", "-march=native", "-fno-strict-aliasing", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        words = ["g++", *flags, f"-DG={vectors}", f"-DGATHER={gather}", str(source)]
        subprocess.run([*words, "-o", f"{folder}/peer.so"], check=True)
        sweep = ctypes.CDLL(f"{folder}/peer.so").sweep
    sweep.restype = ctypes.c_double
    return sweep


def prepare(paper: PaperTask) -> Callable[[int, int], float]:
    """A function of (runs, steps) that returns the mean reward a step, from the fastest build."""
    sizes, tables, start = padded_tables(paper)
    rest = (start, ctypes.c_float(paper.q_max), paper.build().horizon)

    def run(sweep: Callable[..., float], runs: int, steps: int) -> float:
        if runs % BATCH:
            raise ValueError(f"the hand-written kernel needs a multiple of {BATCH} runs")
        return sweep(*sizes, *(table.ctypes for table in tables), *rest, steps, runs)

    def seconds(sweep: Callable[..., float]) -> float:
        return min(timeit.repeat(lambda: run(sweep, 2 * BATCH, 10_000), number=1, repeat=5))

    builds = (_compiled(*build) for build in BUILDS)
    return functools.partial(run, min(builds, key=seconds))
