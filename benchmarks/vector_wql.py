"""Build and call vector_wql.c, the hand-written peer on every core. It needs AVX-512 and OpenMP."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from wqljax.mdps.paper import PaperTask
from wqljax.mdps.simulator import Simulator

# The runs that the C code keeps in flight.
BATCH = 64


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
def _library() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", f"{folder}/peer.so", "-lm"], check=True)
        return ctypes.CDLL(f"{folder}/peer.so")


def prepare(paper: PaperTask) -> Callable[[int, int], float]:
    """A function of (runs, steps) that returns the mean reward a step."""
    (sizes, tables, start), sweep = padded_tables(paper), _library().sweep
    rest = (start, ctypes.c_float(paper.q_max), paper.build().horizon)
    sweep.restype = ctypes.c_double

    def run(runs: int, steps: int) -> float:
        if runs % BATCH:
            raise ValueError(f"the hand-written kernel needs a multiple of {BATCH} runs")
        return sweep(*sizes, *(table.ctypes for table in tables), *rest, steps, runs)

    return run
