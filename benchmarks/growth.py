"""How a sweep's time and memory grow with states, runs and steps, and what 100,000 states take.

    python -m benchmarks.growth [--agent NAME] [--states N] [--runs N] [--steps N] [--large N]

Every case has a process of its own, so that its peak memory is its own. The time of a step leaves
out compiling and setting up, which is what a sweep of one epoch takes, the solving included.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax

import wqljax as wq
from benchmarks.large_tasks import MODELS, garnet
from wqljax.cli.agents import find_agent
from wqljax.cli.main import count

EPOCH_STEPS = 1_000
LARGE_RUNS = 16
# The unit in which getrusage reports memory.
_BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 1024


class Cost(NamedTuple):
    compiling: float
    setting_up: float
    stepping: float
    peak_bytes: int


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def sweep_cost(agent: str, mdp: wq.FiniteMDP, runs: int, steps: int) -> Cost:
    options = {"epoch_steps": EPOCH_STEPS, "seeds": runs, "progress": False}
    first, short, long = (
        timed(wq.sweep, find_agent(agent), mdp, steps=length, **options)[0]
        for length in (EPOCH_STEPS, EPOCH_STEPS, EPOCH_STEPS + steps)
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_UNIT
    return Cost(first - short, short, long - short, peak)


def growth_case(agent: str, states: int, runs: int, steps: int) -> Cost:
    return sweep_cost(agent, garnet(states).build(initial=0), runs, steps)


def large_case(agent: str, shape: str, states: int, steps: int) -> str:
    """The cells of the table's row."""
    building, mdp = timed(MODELS[shape](states).build)
    solving, _ = timed(wq.solve, mdp)
    running, _ = timed(
        wq.sweep, find_agent(agent), mdp, steps=steps, seeds=LARGE_RUNS, progress=False
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_UNIT
    return (
        f"{shape} | {mdp.num_states:,} × {mdp.num_actions} | {building:.1f} | {solving:.1f} | "
        f"{running:.1f} | {peak / 1e6:,.0f}"
    )


def hardware() -> str:
    devices = jax.local_devices()
    return f"jax {jax.__version__}, {len(devices)} x {devices[0].device_kind}"


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, initializer=wq.use_cpu_devices) as pool:
        return pool.submit(function, *arguments).result()


def print_growth(agent: str, states: int, runs: int, steps: int) -> None:
    print(
        "| states | runs | steps | ns a step | ratio to the first row | peak memory, MB | ratio "
        "| set-up, s | compile, s |"
    )
    print("|--:" * 9 + "|", flush=True)
    cases = [(1, 1, 1), (10, 1, 1), (1, 10, 1), (1, 1, 10)]
    paces, peaks = [], []
    for factors in cases:
        sizes = [k * size for k, size in zip(factors, (states, runs, steps), strict=True)]
        cost = in_own_process(growth_case, agent, *sizes)
        paces.append(1e9 * cost.stepping / (sizes[1] * sizes[2]))
        peaks.append(cost.peak_bytes / 1e6)
        print(
            "| {:,} | {:,} | {:,} |".format(*sizes),
            f"{paces[-1]:.1f} | {paces[-1] / paces[0]:.2f} |",
            f"{peaks[-1]:,.0f} | {peaks[-1] / peaks[0]:.2f} |",
            f"{cost.setting_up:.1f} | {cost.compiling:.1f} |",
            flush=True,
        )


def print_large(agent: str, states: int, steps: int) -> None:
    print(f"\nA sweep is {LARGE_RUNS} runs of {steps:,} steps. It solves and compiles too.\n")
    print("| task | states × actions | build, s | solve, s | sweep, s | peak memory, MB |")
    print("|---" + "|--:" * 5 + "|", flush=True)
    for shape in MODELS:
        print(f"| {in_own_process(large_case, agent, shape, states, steps)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--agent", default="wql", help="as for `wqljax run`")
    defaults = {"--states": 1_000, "--runs": 256, "--steps": 200_000, "--large": 100_000}
    for flag, default in defaults.items():
        parser.add_argument(flag, type=count, default=default, help=f"default: {default:,}")
    options = parser.parse_args()
    if options.steps % EPOCH_STEPS:
        parser.error(f"--steps must be a multiple of {EPOCH_STEPS:,}")
    print(f"\n{in_own_process(hardware)}, {options.agent} on random tasks with 4 actions\n")
    print_growth(options.agent, options.states, options.runs, options.steps)
    print_large(options.agent, options.large, options.steps)


if __name__ == "__main__":
    main()
