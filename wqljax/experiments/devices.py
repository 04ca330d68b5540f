"""Put every CPU core to work."""

import os

import jax

from wqljax.checks import check_count


def use_cpu_devices(count: int | None = None) -> int:
    """Give JAX one CPU device per core, or `count` of them, and return how many.

    A sweep spreads its runs over the devices. Call this before any JAX computation, since JAX
    fixes its devices at the first. It changes no result, and a GPU or TPU is still preferred.
    """
    count = _usable_cores() if count is None else check_count("count", count)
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


def _usable_cores() -> int:
    # A cluster job is often pinned to a few of its node's cores.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
