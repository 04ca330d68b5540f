"""Check and time a GPU or TPU: the tests that depend on the backend, then sweeps and PDQN.

    python -m benchmarks.accelerator [--seconds 420] [--runs N...] [--no-tests]

It runs from a bare checkout, and on a CPU if JAX finds nothing else. The exit status is 1 if a
test fails or if anything is left undone for lack of time.
"""

import argparse
import functools
import importlib.util
import math
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import wqljax as wq
from benchmarks import cuda_wql
from benchmarks.atari_speed import bare_rounds, bare_updates
from wqljax.engines import processors
from wqljax.mdps.tasks.paper import PAPER_TASKS

CHECKOUT = Path(__file__).parent.parent
MARKER = "backend"
RUNS = (256, 512, 4_096, 16_384, 65_536)
# Of the whole time. What the tests do not use goes to the timings.
_TESTS_SHARE = 0.55
_LONGEST_TIMING = 8.0
# Over all runs. Their results take 1.2 GB.
_MOST_EPOCHS = 10**8
_UPDATES_PER_ROUND = 8

_SWEEPS_HEADING = """Optimistic Gaussian WQL on six_arms, in whole calls of `wq.sweep`.
Million steps a second. The hand-written CUDA kernel needs CuPy, and has one GPU.

| runs | kernel | vmap | kernel / vmap | by hand | kernel / by hand |"""
_PDQN_HEADING = """PDQN on one device: Nature torso, batch 32, ten heads

| updates a call | updates | updates/s | compile, s |"""

# Given the seconds that it may take, the cells of a table's row.
Row = Callable[[float], str]


def pytest_arguments() -> list[str]:
    """Only the files that use the marker, since others import what a bare machine lacks."""
    files = sorted((CHECKOUT / "tests").rglob("test_*.py"))
    marked = [str(x) for x in files if f"pytest.mark.{MARKER}" in x.read_text(encoding="utf-8")]
    return ["-q", "-p", "no:cacheprovider", "-m", MARKER, *marked]


def tests_pass(seconds: float) -> bool:
    words = [sys.executable, "-m", "pytest", *pytest_arguments()]
    try:
        return subprocess.run(words, cwd=CHECKOUT, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"\nThe tests were stopped after {seconds:.0f} seconds: raise --seconds.")
        return False


def seconds_of(run: Callable[[int], Any], count: int) -> float:
    began = time.perf_counter()
    run(count)
    return time.perf_counter() - began


def timing(
    run: Callable[[int], Any], seconds: float, most: int = 10**9
) -> tuple[int, float, float]:
    """The longest `run(count)` that fits: its count and its time, and the time spent compiling."""
    first = seconds_of(run, 1)
    count, took = 1, seconds_of(run, 1)
    compiling, left = max(first - took, 0), seconds - first - took
    # A short trial is mostly overhead, so its estimate is a safe one, and is made again.
    while (longer := min(int(count * min(left, _LONGEST_TIMING) / took), most)) >= 2 * count:
        count, took = longer, seconds_of(run, longer)
        left -= took
    return count, took, compiling


def sweep_rows(all_runs: list[int]) -> list[Row]:
    paper = PAPER_TASKS["six_arms"]
    agent, mdp = wq.WQL(q_min=paper.q_min, q_max=paper.q_max), paper.build()
    gpus = processors.nvidia_gpus()

    def sweep(engine: Any, runs: int, epochs: int) -> None:
        lengths: Any = {"steps": epochs * paper.epoch_steps, "epoch_steps": paper.epoch_steps}
        wq.sweep(agent, mdp, **lengths, seeds=runs, progress=False, engine=engine)

    # A function of (runs, epochs) for each column that this machine can fill.
    columns: dict[str, Callable[[int, int], Any]] = {"vmap": functools.partial(sweep, "vmap")}
    if gpus or processors.on_cpu():
        columns["kernel"] = functools.partial(sweep, "kernel")
    if gpus and importlib.util.find_spec("cupy"):
        by_hand = cuda_wql.prepare(paper)
        columns["by hand"] = lambda runs, epochs: by_hand(runs, epochs * paper.epoch_steps)

    def row(runs: int, seconds: float) -> str:
        rates = dict.fromkeys(("kernel", "vmap", "by hand"), math.nan)
        for name, run in columns.items():
            epochs, took, _ = timing(
                functools.partial(run, runs), seconds / len(columns), _MOST_EPOCHS // runs
            )
            rates[name] = runs * epochs * paper.epoch_steps / took / 1e6
        kernel, vmap, peer = rates.values()
        cells = (
            f"{x:,.2f}".replace("nan", "")
            for x in (kernel, vmap, kernel / vmap, peer, kernel / peer)
        )
        return f"{runs:,} | {' | '.join(cells)}"

    return [functools.partial(row, runs) for runs in all_runs]


def pdqn_rows() -> list[Row]:
    """The paper's optimistic PDQN on Enduro's screens and actions, which needs no emulator."""
    agent = wq.deep.PDQN(
        q_max=100,
        num_particles=10,
        torso=wq.deep.Nature(),
        head_features=512,
        optimizer="rmsprop",
        huber=1.0,
        batch_size=32,
    )
    spec = wq.deep.Spec(observation_shape=(84, 84, 4), num_actions=9, low=0, high=255)

    def row(size: int, seconds: float) -> str:
        began = time.perf_counter()
        run = bare_updates(agent, spec) if size == 1 else bare_rounds(agent, spec, size)
        left = seconds - (time.perf_counter() - began)
        calls, took, compiling = timing(lambda calls: run(calls * size), left)
        return f"{size} | {calls * size:,} | {calls * size / took:,.1f} | {compiling:.1f}"

    return [functools.partial(row, size) for size in (1, _UPDATES_PER_ROUND)]


def print_tables(tables: dict[str, list[Row]], deadline: float) -> bool:
    """Every row gets an even share of the time that is left. Returns whether all were timed."""
    waiting = sum(map(len, tables.values()))
    for heading, rows in tables.items():
        columns = heading.count("|") - 1
        print(f"\n{heading}\n{'|--:' * columns}|", flush=True)
        for row in rows:
            left = deadline - time.perf_counter()
            if left <= 0:
                print("\nOut of time: raise --seconds.")
                return False
            print(f"| {row(left / waiting)} |", flush=True)
            waiting -= 1
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=420, help="for everything; default: 420")
    parser.add_argument("--runs", type=int, nargs="+", default=list(RUNS))
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    deadline = time.perf_counter() + options.seconds

    # Before this process starts JAX, which takes most of a GPU's memory and all of a TPU.
    passed = options.no_tests or tests_pass(_TESTS_SHARE * options.seconds)

    wq.use_cpu_devices()
    devices = jax.local_devices()
    print(f"\njax {jax.__version__}, {len(devices)} x {devices[0].device_kind}")
    if devices[0].platform == "cpu":
        print("JAX found no GPU or TPU. The tests and the figures are a CPU's.")
    tables = {_SWEEPS_HEADING: sweep_rows(options.runs), _PDQN_HEADING: pdqn_rows()}
    finished = print_tables(tables, deadline)
    verdict = "were not run" if options.no_tests else "passed" if passed else "FAILED"
    took = time.perf_counter() - deadline + options.seconds
    print(f"\nThe tests {verdict}. All this took {took:.0f} seconds.")
    return int(not (passed and finished))


if __name__ == "__main__":
    sys.exit(main())
