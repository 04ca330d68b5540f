"""How much memory arrays take, and how much there is."""

import math
import sys
from pathlib import Path
from typing import Any

import jax

from wqljax.checks import check_count
from wqljax.engines.processors import usable_cores

_HOST_STATUS, _OWN_STATUS = Path("/proc/meminfo"), Path("/proc/self/status")
_MEMBERSHIPS, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name: cgroup v2 has none.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def bytes_of(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def size_text(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def free_host_memory() -> int:
    """Within the limit of a container or a cluster's job, which is often far below the host's."""
    if sys.platform != "linux":
        import psutil

        return psutil.virtual_memory().available
    # Read directly, so that a sweep needs no psutil on a bare accelerator machine.
    available, used = _size_in(_HOST_STATUS, "MemAvailable"), _size_in(_OWN_STATUS, "VmRSS")
    return min([available, *(max(0, limit - used) for limit in _limits())])


def free_device_memory() -> int:
    """On the fullest of this process's accelerators."""
    statistics = [device.memory_stats() for device in jax.local_devices()]
    # An allocator that takes memory only on demand reports no limit.
    known = [x["bytes_limit"] - x["bytes_in_use"] for x in statistics if x and x.get("bytes_limit")]
    return min(known) if known else free_host_memory()


def _size_in(file: Path, name: str) -> int:
    (line,) = (line for line in file.read_text().splitlines() if line.startswith(f"{name}:"))
    return 1024 * int(line.split()[1])


def _limits() -> list[int]:
    limits = []
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller in _LIMIT_FILES:
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                file = _CONTROL_GROUPS / controller / level / _LIMIT_FILES[controller]
                limits += [file.read_text().strip()] if file.exists() else []
    return [int(limit) for limit in limits if limit != "max"]


# MERGED: JAX's CPU devices.


def use_cpu_devices(count: int | None = None) -> int:
    """Give JAX one CPU device per core, or `count` of them, and return how many.

    Deep trainings and the vmap engine spread their runs over the devices. A sweep's kernel uses
    every core without this call, and `count` threads after it. Call it before any JAX computation,
    since JAX fixes its devices at the first. A GPU or TPU is still preferred.
    """
    count = usable_cores() if count is None else check_count("count", count)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        running = len(jax.local_devices(backend="cpu"))
        if running != count:
            raise RuntimeError(
                f"JAX has already started with {running} CPU device(s); call "
                "wq.use_cpu_devices() first, before any JAX computation (in a notebook, restart). "
                "Importing gymnax starts JAX too"
            ) from None
    return count
