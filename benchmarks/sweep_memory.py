"""The peak memory of a large sweep, from Python and through `wqljax run` with its table and plot.

python -m benchmarks.sweep_memory [--seeds 100000] [--steps 100000] [--epoch-steps 1000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from wqljax.cli.main import count

_SCRIPT = """
import wqljax as wq
wq.use_cpu_devices()
agent, task = wq.WQL(q_min=0, q_max=600_000), wq.mdps.six_arms()
wq.summarize(wq.sweep(agent, task, seeds={seeds}, steps={steps}, epoch_steps={epoch_steps}))
"""
# The unit in which getrusage reports memory.
_BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 1024


def measure(*arguments: str) -> tuple[float, int]:
    """The seconds and the peak resident bytes of a new interpreter."""
    began = time.perf_counter()
    words, checkout = [sys.executable, *arguments], Path(__file__).parent.parent
    with subprocess.Popen(words, cwd=checkout, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), words)
    return time.perf_counter() - began, usage.ru_maxrss * _BYTES_PER_UNIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default in (("--seeds", 100_000), ("--steps", 100_000), ("--epoch-steps", 1_000)):
        parser.add_argument(flag, type=count, default=default, help=f"default: {default:,}")
    sizes = vars(parser.parse_args())
    flags = [f"--{name.replace('_', '-')}={size}" for name, size in sizes.items()]
    print(
        "six_arms: {seeds:,} runs of {steps:,} steps, in epochs of {epoch_steps:,}".format(**sizes)
    )
    print("\n| way | seconds | peak memory |\n|---|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        ways = {
            "`wq.sweep` and `wq.summarize`": ["-c", _SCRIPT.format(**sizes)],
            "`wqljax run`": ["-m", "wqljax", "run", "six_arms", *flags, "--out", folder],
        }
        for way, arguments in ways.items():
            seconds, peak = measure(*arguments)
            print(f"| {way} | {seconds:,.0f} | {peak / 1e9:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
