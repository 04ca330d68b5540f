"""What the built-in agents share: checked inputs, and speed in a plain Python loop."""

import abc
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array

from wqljax import checks
from wqljax.tabular.protocol import Transition


class BuiltInAgent(abc.ABC):
    """A subclass is `frozen`, and the first array of its state begins with the axes [S, A]."""

    def __post_init__(self) -> None:
        if jax.tree_util.all_leaves([self]):
            raise TypeError(f"put @wq.frozen above class {type(self).__name__}, as its base has it")

    def act(self, key: Array, state: Any, observation: Any, mask: Any = None) -> Array:
        """An action, among those that `mask` offers."""
        checks.check_index("observation", observation, _sizes(state)[0])
        return _act(self, key, state, observation, mask)

    def update(self, key: Array, state: Any, transition: Transition) -> Any:
        """The state after learning from one transition."""
        num_states, num_actions = _sizes(state)
        checks.check_index("observation", transition.observation, num_states)
        checks.check_index("action", transition.action, num_actions)
        checks.check_index("next_observation", transition.next_observation, num_states)
        checks.check_number("reward", transition.reward)
        return _update(self, key, state, transition)

    def _without_episodes(self) -> str:
        """What goes wrong, if anything, in a run whose one episode never ends."""
        return ""

    @abc.abstractmethod
    def _act(self, key: Array, state: Any, observation: Any, mask: Any) -> Array: ...

    @abc.abstractmethod
    def _update(self, key: Array, state: Any, transition: Transition) -> Any: ...

    def _changed(self, name: str) -> bool:
        """Whether a setting is known to differ from our default, whatever a subclass's is."""
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("wqljax."))
        value, default = getattr(self, name), getattr(ours, name)
        if default is None:
            return value is not None
        return checks.is_traced(value) or bool(value != default)

    def _refuse(self, names: Iterable[str], form: str) -> None:
        for name in filter(self._changed, names):
            raise ValueError(f"{name} does not belong to {type(self).__name__} with {form}")


def _jit_unless_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for a plain Python loop; bare in a sweep, where jit could reuse an old trace."""
    compiled = jax.jit(function)
    return lambda *arguments: (function if checks.is_traced(arguments) else compiled)(*arguments)


_act = _jit_unless_traced(lambda agent, *arguments: agent._act(*arguments))
_update = _jit_unless_traced(lambda agent, *arguments: agent._update(*arguments))


def _sizes(state: Any) -> tuple[int, int]:
    return jax.tree.leaves(state)[0].shape[:2]
