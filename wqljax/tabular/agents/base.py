"""What the built-in agents share: checked inputs, and speed in a plain Python loop."""

import abc
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from wqljax import checks
from wqljax.core.numerics import count_power
from wqljax.core.policies import on_offer
from wqljax.core.posterior import Posterior
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import entry, with_entry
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


# MERGED: Where an agent starts, for a user who does not know the task's values.


def derived_prior(
    on_range: Callable[[Any, Any], Posterior],
    spec: TaskSpec,
    delta: Any,
    q_min: Any = None,
    q_max: Any = None,
) -> Posterior:
    """`on_range(q_min, q_max)`, with each missing end derived from the spec.

    A prior's upper bound lies below the top of its range (at 87% for a Gaussian with delta 0.1),
    and an agent that starts pessimistic may never explore. So a derived top is raised until the
    upper bound covers the highest value that the rewards allow.
    """
    low, highest = ends_or_value_range(q_min, q_max, spec)
    if q_max is not None:
        return on_range(low, q_max)

    span = jnp.asarray(highest - low, float)
    # The margin keeps rounding from leaving the bound just short.
    span += 2e-6 * jnp.maximum(span, abs(highest))
    fraction = on_range(0.0, 1.0).upper_bound(delta)
    width = span / jnp.clip(fraction, 0.5, 1)
    # A bound in the lower half of the range (delta above 0.5) calls for a shift as well.
    low += jnp.maximum(0.5 - fraction, 0) * width
    return on_range(low, low + width)


def reward_top_and_span(spec: TaskSpec, r_max: Any = None) -> tuple[Any, Any]:
    """The two parts that r_max plays in a theory of rewards in [0, r_max]: bound, and scale.

    Both take in 0, which is what a step pays once an episode has terminated.
    """
    lowest, highest = spec.reward_range
    top = max(highest, 0) if r_max is None else r_max
    return top, top - min(lowest, 0)


def check_r_max(r_max: Any) -> None:
    if r_max is not None:
        checks.check_number("r_max", r_max, 0, 1e30)


def check_ends(q_min: Any, q_max: Any, spec: TaskSpec | None = None) -> None:
    """The ends of a prior's range. With `spec`, also against an end that is derived from it."""
    for name, end in (("q_min", q_min), ("q_max", q_max)):
        if end is not None:
            checks.check_number(name, end, -1e36, 1e36)
    if q_min is not None and q_max is not None:
        checks.check_value_range(q_min, q_max)
    elif spec is not None:
        try:
            checks.check_value_range(*ends_or_value_range(q_min, q_max, spec))
        except ValueError as error:
            derived = "q_min" if q_min is None else "q_max"
            raise ValueError(f"{error}, with {derived} derived from the task") from None


def ends_or_value_range(q_min: Any, q_max: Any, spec: TaskSpec) -> tuple[Any, Any]:
    lowest, highest = spec.value_range
    return lowest if q_min is None else q_min, highest if q_max is None else q_max


# MERGED: Visit counts, and the step sizes that follow from them.

StepSize = float | Callable[[Array], Array] | None


def count_visit(visits: Array, *index: Any, by: Any = 1) -> tuple[Array, Array]:
    """The counts with this visit added, and the new count as a float."""
    visits = with_entry(visits, entry(visits, *index) + by, *index)
    # Read back, not reused: a late read of the old counts would make XLA copy them all.
    return visits, entry(visits, *index).astype(float)


def step_size_at(count: Array, step_size: StepSize, power: Any) -> Any:
    """`step_size`, a constant or a schedule, or if it is None, count^-power."""
    if step_size is None:
        return count_power(count, -power)
    if callable(step_size):
        # Outside [0, 1] a step would unsort particles or make a std negative.
        return jnp.clip(step_size(count), 0, 1)
    return step_size


def theory_counts(count: Array, discount: Any) -> tuple[Any, Array]:
    """The a and b + n of MWQL's step size a / (b + n), which starts at 1."""
    a = (2 + discount) / (2 * (1 - discount))
    return a, a + (count - 1)


def check_step_size(step_size: StepSize, power: Any, power_is_given: bool) -> None:
    if power_is_given:
        checks.check_number("step_size_power", power, 0, math.inf, "[)")
    if step_size is None:
        return
    if power_is_given:
        raise ValueError("give either step_size or step_size_power, not both")
    if not callable(step_size):
        checks.check_number("step_size", step_size, 0, 1, "(]")
    elif jax.tree_util.all_leaves([step_size]):
        raise ValueError(
            "step_size is a bare function, which results cannot record; use "
            "wq.schedules.Polynomial, or a @wq.frozen class with a __call__(self, visits)"
        )


# MERGED: [S, A] records of what each state offers, for agents that plan over states they are not


def with_offer(offered: Array, observation: Any, mask: Any) -> Array:
    return with_entry(offered, on_offer(mask, offered.shape[1:]), observation)


def with_next_offer(offered: Array, transition: Transition) -> Array:
    """A step that terminates says nothing of what its next state offers."""
    if transition.next_mask is None:
        return offered
    row, reached = on_offer(transition.next_mask, offered.shape[1:]), transition.next_observation
    row = jnp.where(transition.terminated, entry(offered, reached), row)
    return with_entry(offered, row, reached)
