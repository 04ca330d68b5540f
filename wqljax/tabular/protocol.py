"""What a tabular agent is, and what it learns from."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jax import Array

from wqljax.mdps.spec import TaskSpec

METHODS = ("init", "act", "update", "q_values")


class Transition(NamedTuple):
    """One step of experience.

    Attributes:
        next_observation: the state that was reached, even when the task then resets.
        terminated: the episode ended and nothing more can be earned: do not bootstrap.
        truncated: the episode was cut off by a time limit: do bootstrap.
        next_mask: the actions on offer in `next_observation`, or None for all.
        next_action: the action chosen in `next_observation`, for on-policy agents, or None.
    """

    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    terminated: Any = False
    truncated: Any = False
    next_mask: Any = None
    next_action: Any = None


@runtime_checkable
class Agent(Protocol):
    """Four pure methods. Any object that has them can be swept; there is nothing to inherit.

    An agent may also have:

    - `validate(spec)`, which a sweep calls with plain settings before anything compiles;
    - `posteriors(state)`, the [S, A] `Gaussian` or `Particles` that a sweep can record;
    - `greedy_scores(state)`, the [S, A] scores that `greedy_return` follows in place of `q_values`.
      If it has an argument `mask`, it gets the [S, A] actions on offer, where some are not;
    - `observe_mask(state, observation, mask)`, the state after seeing what `observation` offers.
      On a task where some actions are not on offer, a sweep calls it before each step;
    - `for_run_length(steps)`, the agent that a sweep of that length runs in its place;
    - `on_policy = True`, to receive `next_action` in each transition.
    """

    def init(self, key: Array, spec: TaskSpec) -> Any:
        """The state before any experience: a pytree of arrays."""

    def act(self, key: Array, state: Any, observation: Any, mask: Any = None) -> Array:
        """An integer action, among those that `mask` offers."""

    def update(self, key: Array, state: Any, transition: Transition) -> Any:
        """The state after learning from one transition, with the same shapes and types."""

    def q_values(self, state: Any) -> Array:
        """[S, A] point estimates of the action values."""


def takes_mask(method: Callable[..., Any]) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(x.name == "mask" or x.kind is x.VAR_KEYWORD for x in parameters)


def check_protocol(agent: object) -> None:
    if isinstance(agent, type):
        raise TypeError(f"expected an agent, got its class: write {agent.__name__}()")
    missing = [name for name in METHODS if not callable(getattr(agent, name, None))]
    if missing:
        raise TypeError(f"{type(agent).__name__} is not an agent: it lacks {', '.join(missing)}")
