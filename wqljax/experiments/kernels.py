"""Compile a function of one run into a function of a batch that is spread over devices.

There are two ways. Accelerators take the batch through `vmap`. On a CPU that spends its time
launching small kernels and gathering from every run's table, so there the whole batch is one
native kernel, which takes the runs in the lanes of the vector unit or else in turn.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from wqljax.experiments.lanes.batches import over_runs

RunFunction = Callable[[Any, Any], Any]

_EVERYWHERE, _BY_RUN = PartitionSpec(), PartitionSpec("runs")
# These operations need XLA's runtime, which a native loop cannot call.
_NEEDS_RUNTIME = re.compile(
    r"(stablehlo|chlo)\.(sort|top_k|fft|convolution|cholesky|triangular_solve|rng|custom_call)"
)
# XLA runs this pass only for several devices, and it changes how later ones rewrite arithmetic.
_SAME_ON_ANY_DEVICE_COUNT: dict[str, Any] = {"xla_disable_hlo_passes": "spmd-cleanup"}
_NATIVE: dict[str, Any] = {
    # The second hands any reduction of some 10,000 numbers to a library, which needs the runtime.
    "xla_disable_hlo_passes": "spmd-cleanup,dot-library-rewriter",
    "xla_cpu_prefer_vector_width": 512,
}


def place(devices: Sequence[Any], shared: Any, batch: Any) -> tuple[Any, Any]:
    """Copy `shared` to every device, and split the leading axis of `batch` among them."""

    def put(tree: Any, spec: PartitionSpec) -> Any:
        where = NamedSharding(_mesh(devices), spec)
        # Even an array that is in place costs `device_put` as long as a thousand steps.
        return jax.tree.map(
            lambda x: x if getattr(x, "sharding", None) == where else jax.device_put(x, where), tree
        )

    return put(shared, _EVERYWHERE), put(batch, _BY_RUN)


def runs_in_turn(devices: Sequence[Any]) -> bool:
    return devices[0].platform == "cpu"


def compile_batch(
    function: RunFunction, devices: Sequence[Any], shared: Any, batch: Any, *, loops: bool
) -> RunFunction:
    """Compile `function(shared, run)`. `loops` says that it goes through many small steps."""

    # jax 0.11 crashes on an empty argument that is split among devices, so each run makes its own.
    def without_empty(batch: Any) -> Any:
        return jax.tree.map(lambda x: x if x.size else None, batch)

    def restore(whole: Any, part: Any) -> Any:
        return part if whole.size else jnp.zeros(whole.shape[1:], whole.dtype)

    def one_run(shared: Any, run: Any) -> Any:
        return function(shared, jax.tree.map(restore, batch, run))

    compiled = _compile(one_run, devices, shared, without_empty(batch), loops=loops)
    return lambda shared, batch: compiled(shared, without_empty(batch))


def _compile(
    function: RunFunction, devices: Sequence[Any], shared: Any, batch: Any, *, loops: bool
) -> RunFunction:
    if runs_in_turn(devices):

        def natively(shared_and_zero: Any, batch: Any) -> Any:
            shared, zero = shared_and_zero
            if loops:
                return over_runs(function, shared, batch, zero)
            return _in_turn(function)(shared, batch)

        zero, _ = place(devices, np.float32(-0.0), ())
        lowered = _spread(_as_one_kernel(natively), devices).lower((shared, zero), batch)
        if not _NEEDS_RUNTIME.search(lowered.as_text()):
            # Some scatters and matrix products turn out to need the runtime as well.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                compiled = lowered.compile(_NATIVE)
                return lambda shared, batch: compiled((shared, zero), batch)[0]
    over_batch = _in_turn if runs_in_turn(devices) and not loops else _side_by_side
    lowered = _spread(over_batch(function), devices).lower(shared, batch)
    return lowered.compile(_SAME_ON_ANY_DEVICE_COUNT if runs_in_turn(devices) else None)


def _side_by_side(function: RunFunction) -> RunFunction:
    return jax.vmap(function, in_axes=(None, 0))


def _in_turn(function: RunFunction) -> RunFunction:
    return lambda shared, batch: jax.lax.map(lambda run: function(shared, run), batch)


def _as_one_kernel(function: RunFunction) -> RunFunction:
    """Mark a call as XLA marks the tiny loops that it compiles whole. Returns (result, unused)."""

    @jax.jit
    def reading_every_argument(*arguments: Any) -> Any:
        # Up to jax 0.11, XLA aborts the process if such a kernel has an argument it never reads.
        return function(*arguments), [leaf.ravel()[:1] for leaf in jax.tree.leaves(arguments)]

    return lambda *arguments: set_xla_metadata(
        reading_every_argument(*arguments), xla_cpu_small_call="true", inlineable="false"
    )


def _spread(function: RunFunction, devices: Sequence[Any]) -> Any:
    specs: Any = {"in_specs": (_EVERYWHERE, _BY_RUN), "out_specs": _BY_RUN}
    return jax.jit(jax.shard_map(function, mesh=_mesh(devices), check_vma=False, **specs))


def _mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), ("runs",))
