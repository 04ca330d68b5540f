"""Checks of what a pure JAX environment returns.

Compiled code cannot raise an error. So a run notes the first step of each kind of fault, and the
host reports them after the epoch.
"""

import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.envs.base import DeviceTask
from wqljax.deep.spec import ENCODING_REQUIREMENTS, Spec, as_array, encode
from wqljax.environments.faults import FaultyEnvironmentError

WRAPPER_RULE = "a wrapper that changes observations must change info['final_observation'] too"
# How far an observation may pass a bound by rounding, relative to that bound.
_ROUNDING = 1e-6
# gymnax's own environments that leave their declared bounds, which their users cannot mend.
_KNOWN_TO_LEAVE_BOUNDS = ("MemoryChain-bsuite", "MetaMaze-misc", "GaussianBandit-misc")


class Fault(enum.IntEnum):
    """Of several at one step, the first is reported."""

    REWARD, OBSERVATION, STALE_FINAL, MISFIT, NO_ACTION, EVALUATION, OUT_OF_BOUNDS = range(7)


_MESSAGES = {
    Fault.REWARD: "{env} returned a reward that is NaN or infinite",
    Fault.OBSERVATION: "{env} returned an observation that holds NaN or infinity",
    Fault.MISFIT: "with encoding={encoding!r} an observation must hold {requirement}, and one of "
    "{env}'s did not",
    Fault.STALE_FINAL: f"{{env}} gave two different next observations: {WRAPPER_RULE}",
    Fault.NO_ACTION: "{env} returned an action_mask with no legal action, in a state that is not "
    "terminal",
    Fault.EVALUATION: "in evaluation, {env} returned a reward or an observation that is not finite "
    "or not in its Discrete space, or an action_mask with no legal action",
    Fault.OUT_OF_BOUNDS: "{env} returned an observation outside the bounds that its space "
    "declares. The training goes on; rescale=True and PriorPull rely on those bounds",
}
NEVER = np.uint32(2**32 - 1)
# The first step of each kind of fault, for a run that has had none.
NO_FAULTS = np.full(len(Fault), NEVER)


def encode_checked(
    observation: Any, mask: Any, spec: Spec, encoding: str
) -> tuple[Any, dict[Fault, Array]]:
    """One observation in the agent's encoding, and whether it has each fault that it could have."""
    encoded, fits = encode(observation, spec, encoding)
    found = {Fault.MISFIT: ~fits}
    if mask is not None:
        found[Fault.NO_ACTION] = ~mask.any()
    # Whatever fits another encoding is finite.
    if encoding == "raw" or spec.discrete:
        values = as_array(observation).ravel()
        found[Fault.OBSERVATION] = ~jnp.isfinite(values).all()
        low, high = spec.bounds()
        if not spec.discrete and np.isfinite([*low, *high]).any():
            low, high = (x + sign * _ROUNDING * (1 + abs(x)) for x, sign in [(low, -1), (high, 1)])
            found[Fault.OUT_OF_BOUNDS] = ((values < low) | (values > high)).any()
    return encoded, found


def with_faults(first_steps: Any, found: Mapping[Fault, Array], steps: Array) -> Array:
    """Note the faults that were found at these steps, which have the shape of each one's flags."""
    flags = jnp.stack([found.get(fault, jnp.zeros(steps.shape, bool)) for fault in Fault])
    now = jnp.where(flags, steps.astype(jnp.uint32), NEVER)
    return jnp.minimum(first_steps, now.reshape(len(Fault), -1).min(1))


def are_equal(first: Array, second: Array) -> Array:
    """Compare two observations, which a wrapper may have rounded differently."""
    if first.shape != second.shape:
        raise ValueError(
            f"an observation is {list(first.shape)} and the final one {list(second.shape)}: "
            f"{WRAPPER_RULE}"
        )
    if jnp.issubdtype(first.dtype, jnp.floating):
        return jnp.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)
    return jnp.array_equal(first, second)


def check_faults(
    first_steps: np.ndarray, label: Callable[[int], str], task: DeviceTask, agent: DeepAgent
) -> str | None:
    """Raise for the earliest of a batch's faults [runs, kinds]. `label` names a row's run.

    An observation outside its bounds only gives a warning, whose text is returned.
    """
    env, encoding = task.name, "raw" if task.spec.discrete else agent.encoding

    def earliest(kinds: list[Fault]) -> str | None:
        steps = first_steps[:, kinds]
        row, column = divmod(int(steps.argmin()), len(kinds))
        if steps[row, column] == NEVER:
            return None
        cause = _MESSAGES[kinds[column]].format(
            env=env, encoding=encoding, requirement=ENCODING_REQUIREMENTS[encoding]
        )
        return f"{label(row)}, step {steps[row, column]:,}: {cause}"

    if message := earliest([x for x in Fault if x != Fault.OUT_OF_BOUNDS]):
        raise FaultyEnvironmentError(message)
    uses_bounds = agent.rescale or getattr(agent, "regularizer", None) is not None
    is_news = uses_bounds or env not in _KNOWN_TO_LEAVE_BOUNDS
    return earliest([Fault.OUT_OF_BOUNDS]) if is_news else None
