"""A study of 12 tasks with nothing compiled yet, beside the Numba loop with its compilation.

    python -m benchmarks.cold_start [--rounds N] [--seeds N] [--steps N]

Optimistic Gaussian WQL on Garnet tasks of 20 to 130 states. Each timing has a new process and an
empty cache. It begins after the imports, and covers building and solving the tasks.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import wqljax as wq
from benchmarks import numba_wql
from wqljax import sweep
from wqljax.mdps.tasks.paper import PaperTask

SIZES = range(20, 131, 10)
_Q_MAX, _EPOCH_STEPS = 100, 1_000


def with_sweep(seeds: int, steps: int) -> None:
    tasks = {str(size): wq.mdps.garnet(size) for size in SIZES}
    agent = wq.WQL(q_min=0, q_max=_Q_MAX)
    sweep(agent, tasks, steps=steps, epoch_steps=_EPOCH_STEPS, seeds=seeds, progress=False)


def with_numba(seeds: int, steps: int) -> None:
    for size in SIZES:
        build = functools.partial(wq.mdps.garnet, size)
        task = PaperTask(build=build, q_min=0, q_max=_Q_MAX, steps=steps, epoch_steps=_EPOCH_STEPS)
        numba_wql.prepare(task)(seeds, steps)


def _timed(study: Callable[[int, int], None], seeds: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as empty:
        os.environ["WQLJAX_CACHE_DIR"] = empty
        began = time.perf_counter()
        study(seeds, steps)
        return time.perf_counter() - began


def seconds(study: Callable[[int, int], None], seeds: int, steps: int) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, study, seeds, steps).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=64)
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    print("| sweep, s | Numba, s | ratio |\n|--:|--:|--:|")
    ratios = []
    for _ in range(options.rounds):
        ours, peer = (seconds(x, options.seeds, options.steps) for x in (with_sweep, with_numba))
        ratios.append(ours / peer)
        print(f"| {ours:.1f} | {peer:.1f} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nThe sweep takes {statistics.median(ratios):.2f} of Numba's time, at the median.")


if __name__ == "__main__":
    main()
