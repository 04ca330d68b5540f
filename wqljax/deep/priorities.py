"""Prioritised experience replay (Schaul et al. 2016), for NumPy's arrays and for JAX's."""

import math
from typing import Any, NamedTuple

import numpy as np

from wqljax.checks import check_number
from wqljax.pytrees import frozen
from wqljax.schedules import Linear

# The children of a node of the sum tree. A wide tree needs few array operations.
_CHILDREN = 32
# Between these, no sum of priorities overflows in float32, and no ratio of two underflows.
_LOWEST, _HIGHEST = 1e-18, 1e18


@frozen
class PrioritizedReplay:
    """Sample a transition with probability P proportional to (|TD error| + epsilon)^alpha.

    A new transition gets the highest priority so far. In the loss, each of a minibatch's
    transitions has the weight (N P)^-beta, divided by the largest such weight in the minibatch.

    Attributes:
        alpha: 0 samples uniformly, and 1 in proportion to the TD errors.
        beta: from 0, for no correction, to 1, for weights that undo the bias of the sampling. It
            is a number, or a `wq.schedules.Linear` over environment steps.
        epsilon: keeps a transition without error from never being sampled again.
    """

    alpha: float = 0.6
    beta: float | Linear = 0.4
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, low=0)
        beta = self.beta
        for value in (beta.start, beta.end) if isinstance(beta, Linear) else [beta]:
            check_number("beta", value, 0, 1)
        check_number("epsilon", self.epsilon, low=0, ends="()")


def importance_weights(prioritized: PrioritizedReplay, priorities: Any, step: Any) -> Any:
    """Of one minibatch. N and the sum of all priorities cancel in the division by the largest."""
    beta = prioritized.beta(step) if isinstance(prioritized.beta, Linear) else prioritized.beta
    return (priorities.min() / priorities) ** beta


class SumTree(NamedTuple):
    """The priority of each slot of a replay buffer, to the power alpha. 0 is never drawn.

    A node is always summed anew from its children, so rounding errors do not build up. With NumPy
    the methods write in place, and the tree that they return shares its arrays with this one.
    Checkpoints store the field names.
    """

    # Each is [nodes, children], from the slots up to the root's children.
    levels: tuple[Any, ...]
    # The highest priority so far.
    highest: Any

    @classmethod
    def empty(cls, slots: int, xp: Any) -> "SumTree":
        levels = tuple(xp.zeros((nodes, _CHILDREN), xp.float32) for nodes in _level_sizes(slots))
        return cls(levels, xp.float32(1))

    @staticmethod
    def bytes_for(slots: int) -> int:
        return 4 * _CHILDREN * sum(_level_sizes(slots))

    def at(self, places: Any) -> Any:
        return self.levels[0][divmod(places, _CHILDREN)]

    def draw(self, uniforms: Any) -> Any:
        """Slots in proportion to their priorities, from numbers [levels, count] in [0, 1).

        With a number for each level, float32 can tell apart the slots of any buffer.
        """
        xp = uniforms.__array_namespace__()
        places = xp.zeros(uniforms.shape[1], xp.int32)
        for level, uniform in zip(self.levels[::-1], uniforms, strict=True):
            children = level[places]
            ends = children.cumsum(-1)
            # However the sums round, the first child that is not 0 passes, and no 0 does.
            is_reached = (children > 0) & (ends - children <= uniform[:, None] * ends[:, -1:])
            places = places * _CHILDREN + xp.where(is_reached, xp.arange(_CHILDREN), 0).max(-1)
        return places

    def with_errors(self, prioritized: PrioritizedReplay, places: Any, errors: Any) -> "SumTree":
        """A TD error that is not finite says nothing, so its transition counts as new."""
        xp = errors.__array_namespace__()
        with np.errstate(over="ignore"):
            priorities = (abs(errors) + prioritized.epsilon) ** prioritized.alpha
        priorities = xp.where(xp.isfinite(errors), priorities.clip(_LOWEST, _HIGHEST), self.highest)
        highest = xp.maximum(self.highest, priorities.max(initial=0))
        return self.with_priorities(places, priorities)._replace(highest=highest)

    def with_priorities(self, places: Any, priorities: Any) -> "SumTree":
        """A slot that is given several gets their maximum, in whatever order they are written."""
        where = divmod(places, _CHILDREN)
        # XLA would write a constant 0 before the reads that give `priorities`, and so into a copy.
        levels = [_raise_to(_write(self.levels[0], where, 0 * priorities), where, priorities)]
        for level in self.levels[1:]:
            sums, where = levels[-1][where[0]].sum(-1), divmod(where[0], _CHILDREN)
            levels.append(_write(level, where, sums))
        return self._replace(levels=tuple(levels))


def _level_sizes(slots: int) -> list[int]:
    nodes = math.ceil(slots / _CHILDREN)
    return [nodes, *_level_sizes(nodes)] if nodes > 1 else [1]


def _write(array: Any, where: Any, values: Any) -> Any:
    """Values for the same place must be equal."""
    if not isinstance(array, np.ndarray):
        return array.at[where].set(values, mode="promise_in_bounds")
    array[where] = values
    return array


def _raise_to(array: Any, where: Any, values: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array.at[where].max(values, mode="promise_in_bounds")
    np.maximum.at(array, where, values)
    return array
