"""The vmap engine, in public JAX alone: for TPUs, and for what the kernel generator lacks."""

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
    """XLA compiles it for each size of batch and each loop bound, at the first call with them."""

    engine, copy_seconds = "vmap", 0.0

    def __init__(self, traced: Traced) -> None:
        self._traced, self.workers = traced, len(jax.local_devices())

    def __call__(self, shared: Any, run: Any, state: Any, /) -> Any:
        leaves, bounds = jax.tree.leaves((shared, run, state)), _bounds(shared)
        runs = len(leaves[-1])
        # As many devices as can take equal shares of two runs or more.
        counts = [n for n in range(2, min(self.workers, runs // 2) + 1) if runs % n == 0]
        mesh = Mesh(np.array(jax.local_devices()[: max(counts, default=1)]), ("runs",))
        key = (self._traced.key, tuple(self._traced.arguments), tuple(bounds.items()), runs, mesh)
        compiled = _COMPILED.get(key, lambda: self.traced_for(mesh, shared, runs).lower().compile())
        given = {
            k: jax.device_put(leaves[k], NamedSharding(mesh, spec))
            for k, spec in self._specs(bounds).items()
        }
        # Unlike the wait in a copy to the host, this one hears Ctrl-C.
        return self._traced.unflatten(jax.block_until_ready(compiled(given)))

    def traced_for(self, mesh: Mesh, shared: Any, runs: int) -> jax.stages.Traced:
        """With a constant bound, an accelerator runs a loop without the host reading its test."""
        shapes, bounds = self._traced.arguments, _bounds(shared)
        specs = self._specs(bounds)

        def one_run(given: dict[int, Any]) -> list[Any]:
            empty = {k: jnp.zeros(x.shape, x.dtype) for k, x in enumerate(shapes) if not x.size}
            leaves = given | bounds | empty
            return self._traced.function(*(leaves[k] for k in range(len(shapes))))

        def like(k: int, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
            shape = (runs, *shapes[k].shape) if spec == _BY_RUN else shapes[k].shape
            return jax.ShapeDtypeStruct(shape, shapes[k].dtype, sharding=NamedSharding(mesh, spec))

        batched = jax.vmap(one_run, ({k: 0 if x == _BY_RUN else None for k, x in specs.items()},))
        spread = jax.shard_map(
            batched, mesh=mesh, in_specs=(specs,), out_specs=_BY_RUN, check_vma=False
        )
        return jax.jit(spread).trace({k: like(k, spec) for k, spec in specs.items()})

    def _specs(self, bounds: dict[int, int]) -> dict[int, PartitionSpec]:
        """Of the arguments that XLA is given. jax 0.11 crashes on an empty one that is split."""
        return {
            k: _EVERYWHERE if k < self._traced.shared else _BY_RUN
            for k, like in enumerate(self._traced.arguments)
            if like.size and k not in bounds
        }


def _bounds(shared: Any) -> dict[int, int]:
    return {k: x for k, x in enumerate(jax.tree.leaves(shared)) if isinstance(x, int)}
