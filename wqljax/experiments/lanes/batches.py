"""A device's share of a batch, cut into sets of lanes."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wqljax.experiments.lanes.evaluation import Lanes
from wqljax.experiments.lanes.survey import suits_lanes
from wqljax.experiments.mapped import FIRST, Mapped

# Lanes come in multiples of this.
_VECTOR = 8
# More would not fit the first-level cache.
_MOST_LANES = 64


def over_runs(function: Callable[[Any, Any], Any], shared: Any, batch: Any, zero: Array) -> Any:
    """`function(shared, run)` for each run: in lanes if that is quicker, and else in turn."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(
        shared, jax.tree.map(lambda x: x[0], batch)
    )
    common, own = jax.tree.leaves(shared), jax.tree.leaves(batch)
    restore = functools.partial(jax.tree.unflatten, jax.tree.structure(shapes))
    if suits_lanes(traced.jaxpr, [False] * len(common) + [True] * len(own)):
        # Some operations have no rule for `vmap`.
        with contextlib.suppress(NotImplementedError):
            return restore(_in_lanes(traced, list(map(Mapped, common)), own, zero))
    return restore(
        lax.map(lambda run: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *common, *run), own)
    )


def _in_lanes(traced: Any, common: list[Mapped], own: list[Array], zero: Array) -> list[Array]:
    runs = len(own[0])
    if runs < _VECTOR:

        def alone(run: list[Array]) -> list[Array]:
            return [x.array for x in Lanes(1, zero).call(traced, [*common, *map(Mapped, run)])]

        return lax.map(alone, own)
    sets = math.ceil(runs / _MOST_LANES)
    lanes = Lanes(_VECTOR * math.ceil(runs / sets / _VECTOR), zero)

    def together(members: list[Array]) -> list[Array]:
        results = lanes.call(traced, [*common, *(Mapped(x, FIRST) for x in members)])
        return [x.along(FIRST, lanes.count) for x in results]

    # Spare lanes repeat the last run.
    members = np.minimum(np.arange(sets * lanes.count), runs - 1).reshape(sets, -1)
    outputs = lax.map(lambda at: together([x[at] for x in own]), jnp.asarray(members))
    return [x.reshape(members.size, *x.shape[2:])[:runs] for x in outputs]
