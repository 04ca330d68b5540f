"""The vmap engine, in public JAX alone: for TPUs, and for what the kernel generator lacks."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from wqljax.engines.recent import Recent
from wqljax.engines.tracing import Traced

_EVERYWHERE, _BY_RUN = PartitionSpec(), PartitionSpec("runs")
_COMPILED: Recent[Any] = Recent()


class Vmapped:
    """XLA compiles it for each size of batch, at the first call with one."""

    engine = "vmap"

    def __init__(self, traced: Traced) -> None:
        self._traced, self.workers = traced, len(jax.local_devices())

    def __call__(self, shared: Any, run: Any, state: Any, /) -> Any:
        leaves = jax.tree.leaves((shared, run, state))
        runs = len(leaves[-1])
        # XLA drops a batch axis of length 1, and the scalar code that is left rounds differently.
        devices = jax.local_devices()[: math.gcd(max(runs // 2, 1), self.workers)]
        mesh = Mesh(np.array(devices), ("runs",))
        given = {
            k: jax.device_put(x, NamedSharding(mesh, self._spec(k)))
            for k, x in enumerate(leaves)
            if not isinstance(x, int) and x.size
        }
        bounds = {k: x for k, x in enumerate(leaves) if isinstance(x, int)}
        key = (self._traced.key, tuple(self._traced.arguments), tuple(bounds.items()), runs, mesh)
        compiled = _COMPILED.get(key, lambda: self.lowerable(mesh, bounds).lower(given).compile())
        # Unlike the wait in a copy to the host, this one hears Ctrl-C.
        return self._traced.unflatten(jax.block_until_ready(compiled(given)))

    def lowerable(self, mesh: Mesh, bounds: dict[int, int]) -> Any:
        """A jitted function of {place: array}, for the arguments that are not empty or bounds.

        With a constant bound, an accelerator runs a loop without the host reading its test.
        """
        shapes = self._traced.arguments

        def one_run(given: dict[int, Any]) -> list[Any]:
            # jax 0.11 crashes on an empty argument that is split among devices.
            empty = {k: jnp.zeros(x.shape, x.dtype) for k, x in enumerate(shapes) if not x.size}
            leaves = given | bounds | empty
            return self._traced.function(*(leaves[k] for k in range(len(shapes))))

        def spread(given: dict[int, Any]) -> list[Any]:
            specs: Any = {"in_specs": ({k: self._spec(k) for k in given},), "out_specs": _BY_RUN}
            axes = {k: None if k < self._traced.shared else 0 for k in given}
            batched = jax.vmap(one_run, (axes,))
            return jax.shard_map(batched, mesh=mesh, check_vma=False, **specs)(given)

        return jax.jit(spread)

    def _spec(self, place: int) -> PartitionSpec:
        return _EVERYWHERE if place < self._traced.shared else _BY_RUN
