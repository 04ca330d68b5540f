"""A user's pure JAX simulator, presented as `environments.gymnax` presents an environment."""

import dataclasses
import inspect
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.checks import check_count
from wqljax.environments.gymnax import Step, filled_if_terminal
from wqljax.experiments.identity import describe_with_data

_RETURNS = {
    "reset": ("state", "observation"),
    "step": ("state", "observation", "reward", "terminated"),
}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """It does not reset after an episode's end, and it has no time limit of its own."""

    name: str
    simulator: Any
    record: str
    num_actions: int
    masked: bool
    max_episode_steps: None = None
    action_start: int = 0

    def instance(self, key: Array) -> "Source":
        return self

    def reset(self, key: Array) -> tuple[Any, Any, Any]:
        state, observation = self._call("reset", key)
        return state, observation, self._mask(state)

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Step]:
        state, observation, reward, terminated = self._call("step", key, state, action)
        if jnp.size(reward) != 1 or jnp.size(terminated) != 1:
            raise ValueError(
                f"{self.name}.step must return one reward and one flag `terminated`; got the "
                f"shapes {list(jnp.shape(reward))} and {list(jnp.shape(terminated))}"
            )
        reward, terminated = jnp.float32(reward).reshape(()), jnp.bool(terminated).reshape(())
        mask, never = filled_if_terminal(self._mask(state), terminated), jnp.zeros((), bool)
        return state, Step(observation, observation, reward, terminated, never, mask, mask)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            returned = getattr(self.simulator, method)(*arguments)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                f"{self.name}.{method} is compiled, so it must use jax.numpy, and jnp.where in "
                "place of `if`. For plain Python, write a Gymnasium environment"
            ) from error
        if not isinstance(returned, tuple) or len(returned) != len(_RETURNS[method]):
            raise TypeError(f"{self.name}.{method} must return ({', '.join(_RETURNS[method])})")
        return jax.tree.map(jnp.asarray, returned)

    def _mask(self, state: Any) -> Array | None:
        if not self.masked:
            return None
        if (mask := jnp.asarray(self.simulator.action_mask(state))).shape != (self.num_actions,):
            raise ValueError(
                f"{self.name}.action_mask must have shape [{self.num_actions}], "
                f"got {list(mask.shape)}"
            )
        return mask != 0


def find(simulator: Any) -> Source | None:
    """Check an object that has `reset` and `step`, without running it. None for any other."""
    if inspect.isclass(simulator) or not all(hasattr(simulator, x) for x in _RETURNS):
        return None
    name = str(getattr(simulator, "name", type(simulator).__name__))
    if not hasattr(simulator, "num_actions"):
        raise TypeError(
            f"{name} is no Gymnasium or gymnax environment, and as a JAX simulator it lacks the "
            "attribute num_actions"
        )
    private = {x: y for x, y in getattr(simulator, "__dict__", {}).items() if x.startswith("_")}
    source = Source(
        name=name,
        simulator=simulator,
        record=json.dumps(describe_with_data({"simulator": simulator, "private": private})),
        num_actions=check_count("num_actions", simulator.num_actions),
        masked=hasattr(simulator, "action_mask"),
    )

    def first_states(key: Array, action: Array) -> tuple[Any, Any]:
        state = source.reset(key)[0]
        return state, source.step(key, state, action)[0]

    states = jax.eval_shape(first_states, jax.random.key(0), np.int32(0))
    first, second = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in states)
    if first != second:
        raise TypeError(
            f"{name}.step must return a state like the one that reset made: reset made {first}, "
            f"but step returned {second}"
        )
    return source
