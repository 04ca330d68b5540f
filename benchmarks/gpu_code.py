"""Assemble every agent's GPU kernel, and count its registers, spills and instructions.

    python -m benchmarks.gpu_code [--task NAME] [--agent NAME...]

It needs no GPU, only ptxas and nvdisasm, which the `dev` extra installs on Linux.
"""

import argparse
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.programs import EVERY_AGENT, job_of
from wqljax.engines.kernel import build, cuda
from wqljax.engines.tracing import Traced
from wqljax.mdps.tasks.paper import PAPER_TASKS

ARCHITECTURES = (80, 90)
_END_OF_HEADER = ".address_size 64"
# The entry point, its parameters and the constant arrays.
_SYMBOL = re.compile(rf"\b({cuda.ENTRY}|c\d+\b)")


class Assembled(NamedTuple):
    ptx: str
    registers: int
    spilled_bytes: int
    # The instructions in the step loop, with all of its branches and each inner loop counted once.
    instructions: int


def tool(name: str) -> str | None:
    """NVIDIA's wheels put their programs beside their libraries, not on the path."""
    installed = sorted(Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/bin/{name}"))
    return str(installed[0]) if installed else shutil.which(name)


def _output_of(name: str, *arguments: str, folder: str) -> str:
    if (program := tool(name)) is None:
        raise FileNotFoundError(f"{name} was not found: install the `dev` extra, on Linux")
    done = subprocess.run([program, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} failed: {done.stderr}")
    return done.stdout + done.stderr


def assembled(
    traces: Sequence[Traced], architecture: int, optimisation: int = 3
) -> list[Assembled]:
    """`optimisation` is the level of ptxas. The driver compiles at level 3.

    The kernels go into one module, since nvdisasm takes over half a second to start.
    """
    texts = [build.kernel_for(x, cuda.Gpu(architecture)).code.decode() for x in traces]
    module = "".join(texts[0].partition(_END_OF_HEADER)[:2])
    for k, ptx in enumerate(texts):
        module += _SYMBOL.sub(rf"k{k}_\g<0>", ptx.partition(_END_OF_HEADER)[2])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.ptx").write_text(module)
        flags = ["-v", f"-O{optimisation}", f"-arch=sm_{architecture}", "-o", "kernels.cubin"]
        report = _output_of("ptxas", *flags, "kernels.ptx", folder=folder)
        listing = _output_of("nvdisasm", "-c", "kernels.cubin", folder=folder)

    def one(k: int, ptx: str) -> Assembled:
        own_report = report.split(f"entry function 'k{k}_{cuda.ENTRY}'")[1]
        registers, spills = (
            re.findall(rf"(\d+) {x}", own_report) for x in ("registers", "bytes spill stores")
        )
        own_listing = listing.split(f"\n.text.k{k}_{cuda.ENTRY}:")[1].partition(".section")[0]
        return Assembled(ptx, int(registers[0]), int(spills[0]), step_instructions(own_listing))

    return [one(k, ptx) for k, ptx in enumerate(texts)]


def step_instructions(listing: str) -> int:
    """The longest loop is the one over epochs, and the next is the one over steps."""
    count, labels, loops = 0, {}, {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = count
        elif re.match(r"\s+/\*[0-9a-f]+\*/", line):
            count += 1
            if (jump := re.search(r"BRA.*`\((\.L\w+)\)", line)) and jump[1] in labels:
                loops[jump[1]] = count - labels[jump[1]]
    return sorted(loops.values())[-2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=PAPER_TASKS, default="six_arms")
    parser.add_argument("--agent", nargs="+", choices=EVERY_AGENT, default=list(EVERY_AGENT))
    options = parser.parse_args()
    mdp = PAPER_TASKS[options.task].build()
    traces = [job_of(EVERY_AGENT[name](), mdp).traced.advance for name in options.agent]
    print(f"On {options.task}. Each cell is for sm_80, and then for sm_90.\n")
    print("| agent | registers | spilled bytes | instructions a step |\n|---|--:|--:|--:|")
    for name, *kernels in zip(
        options.agent, *(assembled(traces, x) for x in ARCHITECTURES), strict=True
    ):
        both = [kernel[1:] for kernel in kernels]
        cells = [f"{older:,} / {newer:,}" for older, newer in zip(*both, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
