"""Steps a second of a sweep, as ratios to a single-core Numba loop timed in the same rounds.

    python -m benchmarks.speed [--cpu-devices N] [--runs N] [--steps N] [--rounds N] [--forms]

It runs from a bare checkout, on a GPU if JAX finds one. A shared machine's speed drifts, so every
timing has a Numba timing on each side of it, and the table gives medians over the rounds.
"""

import argparse
import importlib.util
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

import wqljax as wq
from benchmarks import numba_wql, plain_jax_wql
from examples.q_learning import QLearning
from wqljax.mdps.paper import PAPER_TASKS, PaperTask

TASKS = ("river_swim", "six_arms", "taxi")
# Enough Numba runs for half a second.
NUMBA_RUNS = 64


class Contender(NamedTuple):
    name: str
    run: Callable[[int, int], Any]
    runs: int
    steps: int
    # The length of a first call that compiles all that the timed call needs.
    warm_up_steps: int


def sweeping(name: str, agent: wq.Agent, paper: PaperTask, runs: int, steps: int) -> Contender:
    mdp, sweep = paper.build(), wq.sweep

    def run(runs: int, steps: int) -> Any:
        return sweep(agent, mdp, steps=steps, epoch_steps=paper.epoch_steps, seeds=runs)

    return Contender(name, run, runs, steps, paper.epoch_steps)


def contenders(paper: PaperTask, options: argparse.Namespace) -> list[Contender]:
    runs, steps = options.runs, options.steps
    prior: dict[str, Any] = {"q_min": paper.q_min, "q_max": paper.q_max}
    if options.forms:
        choices = ("optimistic", "posterior")
        forms: Any = itertools.product(("gaussian", "particles"), choices, ("mean", *choices))
        agents = {
            f"{f}, {x}, {e}": wq.WQL(family=f, exploration=x, estimator=e, **prior)
            for f, x, e in forms
        }
        return [sweeping(name, agent, paper, runs, steps) for name, agent in agents.items()]

    found = [sweeping("sweep, WQL", wq.WQL(**prior), paper, runs, steps)]
    if options.sweep_only:
        return found
    found.append(sweeping("sweep, a user's Q-learning", QLearning(), paper, runs, steps))
    # The slow peers get shorter runs: their rates do not depend on the length.
    short = max(1, steps // 100)
    found.append(Contender("plain vmapped JAX", plain_jax_wql.prepare(paper), runs, short, short))
    if importlib.util.find_spec("mushroom_rl"):
        peer = importlib.import_module("benchmarks.mushroom_q_learning").prepare(paper)
        found.append(Contender("MushroomRL Q-learning", peer, 1, 20 * short, 1))
    return found


def seconds(run: Callable[[int, int], Any], runs: int, steps: int) -> float:
    began = time.perf_counter()
    run(runs, steps)
    return time.perf_counter() - began


def measure(task: str, options: argparse.Namespace) -> None:
    paper = PAPER_TASKS[task]
    numba_run = numba_wql.prepare(paper)
    numba_run(1, paper.epoch_steps)
    numba_rates: list[float] = []

    def time_numba() -> float:
        steps = max(options.steps, 100_000)
        numba_rates.append(NUMBA_RUNS * steps / seconds(numba_run, NUMBA_RUNS, steps))
        return numba_rates[-1]

    for name, run, runs, steps, warm_up_steps in contenders(paper, options):
        first_call = seconds(run, runs, warm_up_steps)
        compiling = max(first_call - seconds(run, runs, warm_up_steps), 0)
        rates, ratios, before = [], [], time_numba()
        for _ in range(options.rounds):
            rates.append(runs * steps / seconds(run, runs, steps))
            after = time_numba()
            ratios.append(rates[-1] / statistics.harmonic_mean([before, after]))
            before = after
        spread = f"{statistics.median(ratios):.3g} ({min(ratios):.3g} to {max(ratios):.3g})"
        print_row(task, name, statistics.median(rates), spread, f"{compiling:.1f}")
    print_row(task, "Numba WQL, one core", statistics.median(numba_rates), "1", "")


def print_row(task: str, name: str, rate: float, ratio: str, compiling: str) -> None:
    print(f"| {task} | {name} | {rate / 1e6:.3g} | {ratio} | {compiling} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time sweeps beside their peers.")
    parser.add_argument("--runs", type=int, default=512)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--task", nargs="+", choices=PAPER_TASKS, default=TASKS)
    parser.add_argument("--cpu-devices", type=int, help="default: one per core, then only one")
    parser.add_argument("--sweep-only", action="store_true", help="time only WQL and Numba")
    parser.add_argument("--forms", action="store_true", help="time the 12 forms of WQL instead")
    options = parser.parse_args()
    wq.use_cpu_devices(options.cpu_devices)

    devices = jax.local_devices()
    print(
        f"\njax {jax.__version__}, {len(devices)} x {devices[0].device_kind}, "
        f"{options.runs:,} runs of {options.steps:,} steps, median of {options.rounds} rounds\n"
    )
    print("| task | what | million steps/s | ratio to Numba (range) | compile, s |")
    print("|---|---|--:|--:|--:|")
    for task in options.task:
        measure(task, options)
    if options.forms or options.sweep_only:
        return
    if not importlib.util.find_spec("mushroom_rl"):
        print("\nMushroomRL was not timed: install the `peers` extra.", flush=True)
    if options.cpu_devices is None and devices[0].platform == "cpu" and len(devices) > 1:
        # JAX fixes its devices when it starts, so one device needs a process of its own.
        again = ["-m", "benchmarks.speed", *sys.argv[1:], "--cpu-devices", "1", "--sweep-only"]
        subprocess.run([sys.executable, *again], check=True)


if __name__ == "__main__":
    main()
