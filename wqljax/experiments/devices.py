"""JAX's CPU devices."""

import jax

from wqljax.checks import check_count
from wqljax.engines.processors import usable_cores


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
