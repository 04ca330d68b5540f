"""What a deep agent is told of its task, and what it learns from."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from wqljax.checks import check_count

# gymnax writes "unbounded" as the largest float32.
_LARGEST_BOUND = 1e30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The observation space and the number of actions.

    Attributes:
        observation_shape: of one observation.
        low, high: each feature's bounds, as one number or an array; kept flat, in a tuple.
        discrete: an observation is one integer, which the network sees as a one-hot vector.
            `observation_shape` is then (the number of values,).
    """

    observation_shape: tuple[int, ...]
    num_actions: int
    low: Any = -np.inf
    high: Any = np.inf
    discrete: bool = False

    def __post_init__(self) -> None:
        shape = tuple(check_count("an observation's size", n) for n in self.observation_shape)
        low, high = (0, 1) if self.discrete else (self.low, self.high)
        self.__dict__.update(
            observation_shape=shape,
            num_actions=check_count("num_actions", self.num_actions),
            low=_flat_bounds(low, shape),
            high=_flat_bounds(high, shape),
        )

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """`low` and `high` as flat arrays, of length 1 where all features share a bound."""
        return np.array(self.low, np.float32), np.array(self.high, np.float32)

    def rescaled(self, observations: Any) -> Any:
        """A batch, with each feature that has two bounds mapped onto [-1, 1]."""
        low, high = self.bounds()
        is_bounded = np.isfinite(low) & np.isfinite(high) & (low < high)
        low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
        flat = observations.reshape(len(observations), -1)
        return ((flat - (low + high) / 2) * (2 / (high - low))).reshape(observations.shape)


class Batch(NamedTuple):
    """Transitions along a leading axis.

    Attributes:
        next_observation: the true one, even where the environment then reset.
        terminated: nothing more can be earned. False after a time limit, which bootstraps.
    """

    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    terminated: Any


def _flat_bounds(bound: Any, shape: tuple[int, ...]) -> tuple[float, ...]:
    values = np.asarray(bound, float)
    if values.size != np.prod(shape):
        values = np.broadcast_to(values, shape)
    values = np.where(abs(values) > _LARGEST_BOUND, np.copysign(np.inf, values), values).ravel()
    return tuple((values[:1] if np.all(values == values[0]) else values).tolist())
