"""How much memory arrays take, and how much there is."""

import math
from pathlib import Path
from typing import Any

import jax

_MEMBERSHIPS, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name: cgroup v2 has none.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def bytes_of(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def size_text(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def free_host_memory() -> int:
    """Within the limit of a container or a cluster's job, which is often far below the host's."""
    import psutil

    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(0, x - used) for x in _limits())])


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
