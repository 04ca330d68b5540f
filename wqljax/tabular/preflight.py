"""Check an agent's shapes by tracing it, so that a mistake is named before anything compiles."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from wqljax.experiments.batching import Group, Skeleton
from wqljax.mdps.spec import TaskSpec
from wqljax.tabular.protocol import Transition, takes_mask

_TRACING_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def check_shapes(group: Group, spec: TaskSpec, masked: bool = False) -> None:
    """Raise TypeError unless the group's agents can run inside a compiled loop.

    `masked` says that some of the task's actions are not on offer.
    """
    numbers = tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in group.numbers)
    _check(group.skeleton, numbers, spec, masked)


# Tracing takes longer than a short sweep runs.
@functools.lru_cache(maxsize=256)
def _check(skeleton: Skeleton, numbers: tuple[Any, ...], spec: TaskSpec, masked: bool) -> None:
    agent = skeleton.fill(numbers)
    name = type(agent).__name__

    def traced(method: str, *arguments: Any, **keywords: Any) -> Any:
        def call(numbers: Any, arguments: Any, keywords: Any) -> Any:
            return getattr(skeleton.fill(numbers), method)(*arguments, **keywords)

        try:
            return jax.eval_shape(call, numbers, arguments, keywords)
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

    if masked and not takes_mask(agent.act):
        raise TypeError(
            f"this task does not offer every action in every state, so {name}.act must take "
            "`mask`: write act(self, key, state, observation, mask=None)"
        )
    mask = jax.ShapeDtypeStruct((spec.num_actions,), "bool") if masked else None
    action = traced("act", key, state, index, **({"mask": mask} if masked else {}))
    if getattr(action, "shape", None) != () or not jnp.issubdtype(action.dtype, jnp.integer):
        raise TypeError(f"{name}.act must return one integer, got {_summary(action)}")

    on_policy = getattr(agent, "on_policy", False)
    step = Transition(index, index, reward, index, flag, flag, mask, index if on_policy else None)
    returned = {"update": traced("update", key, state, step)}
    if masked and hasattr(agent, "observe_mask"):
        returned["observe_mask"] = traced("observe_mask", state, index, mask)
    for method, updated in returned.items():
        if _summary(updated) != _summary(state):
            raise TypeError(
                f"{name}.{method} must return a state like the one it was given: "
                f"init made {_summary(state)}, but {method} returned {_summary(updated)}"
            )

    values, table = traced("q_values", state), (spec.num_states, spec.num_actions)
    if getattr(values, "shape", None) != table:
        raise TypeError(f"{name}.q_values must have shape {list(table)}, got {_summary(values)}")


def _summary(tree: Any) -> str:
    return repr(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)).replace("'", "")
