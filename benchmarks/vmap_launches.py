"""Compile the vmap engine for an H100 that need not be there, and count what one step launches.

    python -m benchmarks.vmap_launches [--agent NAME...]

It needs jax-cuda13-plugin, jax-cuda13-pjrt, nvidia-cuda-nvcc and nvidia-nvvm beside jax 0.11.
"""

import argparse
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

import wqljax as wq
from benchmarks.programs import EVERY_AGENT, job_of
from wqljax.engines.vmap import Vmapped

RUNS = 512
_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" device_description_str: "H100"
"""


class Step(NamedTuple):
    """The least that a step does: each loop inside it is taken to make one turn."""

    kernels: int
    copies: int
    # Times that the host reads a loop's test or a branch's index from the device.
    waits: int


def step_in(text: str, steps: int) -> Step:
    """From optimised HLO, whose step loop has `steps` turns."""
    bodies = dict(re.findall(r"^%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))

    def counts(line: str) -> np.ndarray:
        found = re.search(r" (fusion|custom-call|sort|copy|while|conditional|call)\(", line)
        kind = found[1] if found else ""
        if kind not in ("while", "conditional", "call"):
            return np.array([kind not in ("", "copy"), kind == "copy", 0])
        is_known = "known_trip_count" in line
        # The test of a loop with a known number of turns is never run.
        called = re.findall(
            rf"(?:body|to_apply{'' if is_known else '|condition'})=%([\w.-]+)", line
        )
        inner = sum(counts(x) for name in called for x in bodies[name].splitlines())
        return inner + np.array([0, 0, kind != "call" and not is_known])

    (loop,) = re.findall(rf'.* while\(.*"known_trip_count":\{{"n":"{steps}"\}}.*', text)
    return Step(*counts(loop).tolist())


def compiled_for(device: Any, agent: wq.Agent) -> Step:
    job = job_of(agent, wq.mdps.six_arms())
    engine, mesh = Vmapped(job.traced.advance), Mesh(np.array([device]), ("runs",))
    text = engine.traced_for(mesh, job.span(0, 1), RUNS).lower().compile().as_text()
    return step_in(text, job.epoch_steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--agent", nargs="+", choices=EVERY_AGENT, default=list(EVERY_AGENT))
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1")
    print(f"jax {jax.__version__}, {RUNS} runs on six_arms, for one step\n")
    print("| agent | kernels | copies | host waits |\n|---|--:|--:|--:|")
    for name in options.agent:
        step = compiled_for(topology.devices[0], EVERY_AGENT[name]())
        print(f"| {name} | {' | '.join(map(str, step))} |", flush=True)


if __name__ == "__main__":
    main()
