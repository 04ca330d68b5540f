"""Check an agent's shapes by tracing it, so that a mistake is named before anything compiles."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from wqljax.experiments.batching import Group, Skeleton
from wqljax.mdps.spec import TaskSpec
from wqljax.tabular.protocol import Transition

_TRACING_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def check_shapes(group: Group, spec: TaskSpec) -> None:
    """Raise TypeError unless the group's agents can run inside a compiled loop."""
    numbers = tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in group.numbers)
    _check(group.skeleton, numbers, spec)


# Tracing takes longer than a short sweep runs.
@functools.lru_cache(maxsize=256)
def _check(skeleton: Skeleton, numbers: tuple[Any, ...], spec: TaskSpec) -> None:
    name = type(skeleton.fill(numbers)).__name__

    def traced(method: str, *arguments: Any) -> Any:
        def call(numbers: Any, *arguments: Any) -> Any:
            return getattr(skeleton.fill(numbers), method)(*arguments)

        try:
            return jax.eval_shape(call, numbers, *arguments)
        except (*_TRACING_ERRORS, TypeError) as error:
            if not isinstance(error, _TRACING_ERRORS) and "racer" not in str(error):
                raise
            raise TypeError(
                f"{name}.{method} uses a traced value as a Python one. Mark a setting that fixes a "
                "shape or an `if` with wq.static(), and branch on data with jnp.where"
            ) from error

    key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    index, reward, flag = (jax.ShapeDtypeStruct((), kind) for kind in ("int32", "float32", "bool"))
    state = traced("init", key, spec)

    action = traced("act", key, state, index)
    if getattr(action, "shape", None) != () or not jnp.issubdtype(action.dtype, jnp.integer):
        raise TypeError(f"{name}.act must return one integer, got {_summary(action)}")

    on_policy = getattr(skeleton.fill(numbers), "on_policy", False)
    step = Transition(index, index, reward, index, flag, flag, None, index if on_policy else None)
    updated = traced("update", key, state, step)
    if _summary(updated) != _summary(state):
        raise TypeError(
            f"{name}.update must return a state like the one it was given: "
            f"init made {_summary(state)}, but update returned {_summary(updated)}"
        )

    values, table = traced("q_values", state), (spec.num_states, spec.num_actions)
    if getattr(values, "shape", None) != table:
        raise TypeError(f"{name}.q_values must have shape {list(table)}, got {_summary(values)}")


def _summary(tree: Any) -> str:
    return repr(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)).replace("'", "")
