"""The processors of this machine."""

import functools
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import jax


def usable_cores() -> int:
    # A cluster job is often pinned to a few of its node's cores.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_threads() -> int:
    """One for each core, unless the user has chosen a number of CPU devices."""
    chosen = jax.config.values["jax_num_cpu_devices"]
    return chosen if chosen > 0 else usable_cores()


def on_cpu() -> bool:
    return jax.local_devices()[0].platform == "cpu"


def nvidia_gpus() -> list[jax.Device]:
    # AMD's are "gpu" devices too.
    return [
        x
        for x in jax.local_devices()
        if x.platform == "gpu" and "cuda" in x.client.platform_version.lower()
    ]


@functools.cache
def cpu_model() -> str:
    if sys.platform == "darwin":
        words = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        name = subprocess.run(words, capture_output=True, text=True).stdout.strip()
    else:
        file = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.+)", file.read_text()) if file.exists() else []
        name = names[0] if names else ""
    return name or platform.machine()
