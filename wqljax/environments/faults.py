"""The error for an environment that misbehaves, and the checks of what an environment returns."""

import contextlib
import copy
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wqljax.experiments.experiment import ResumableError

# Networks and tables hold float32, in which a larger number is infinite.
_LARGEST = float(np.finfo(np.float32).max)
# How far a float may pass a bound by rounding, in units of float32's precision at that bound.
_ROUNDING_UNITS = 8
# Up to this length, Python compares the numbers sooner than NumPy does.
_LONGEST_SHORT_ARRAY = 16


class FaultyEnvironmentError(ResumableError, ValueError):
    """An environment raised an error, or returned something that it had not declared.

    Attributes:
        copy: which of the environments that step together did so, if that is known.
    """

    copy: int | None = None

    def locate(self, place: str) -> None:
        """Begin the message with the run's seed and step, which only the caller knows."""
        self.args = (f"{place}: {self}",)


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except FaultyEnvironmentError as fault:
        fault.locate(place)
        raise


class InvalidValueError(Exception):
    """Its message follows the words "the environment returned"."""


def checked_reward(reward: Any) -> float:
    try:
        number = float(reward if isinstance(reward, int | float) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise InvalidValueError(f"the reward {reward!r:.80}, which is not a number") from None
    if not abs(number) <= _LARGEST:
        problem = "too large for float32" if math.isfinite(number) else "not finite"
        raise InvalidValueError(f"the reward {number}, which is {problem}")
    return number


def checked_mask(mask: Any, num_actions: int, is_terminal: bool) -> np.ndarray:
    """A terminal state needs no mask, and its targets read none."""
    if is_terminal and (mask is None or not np.any(mask)):
        return np.ones(num_actions, bool)
    if mask is None:
        raise InvalidValueError("no action_mask, though its first reset gave one")
    given = np.asarray(mask)
    if given.shape != (num_actions,):
        raise InvalidValueError(
            f"an action_mask of shape {list(given.shape)}, but it has {num_actions} actions"
        )
    legal = given == 1
    if (count := np.count_nonzero(legal)) != np.count_nonzero(given):
        raise InvalidValueError(f"the action_mask {given!s:.80}, which must hold only 0s and 1s")
    if not count:
        raise InvalidValueError(
            "an action_mask with no legal action, in a state that is not terminal"
        )
    return legal


def observation_checker(space: Any, name: str = "observation") -> Callable[[Any], Any]:
    """A function that checks a value of a Gymnasium space, and returns a copy in its dtype.

    It is a copy because some environments write every observation into the same array.
    """
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return _integer_checker(space, name)
    if isinstance(space, spaces.Box):
        return _array_checker(space, name, space.low, space.high)
    if isinstance(space, spaces.MultiBinary):
        return _array_checker(space, name, 0, 1)
    if isinstance(space, spaces.MultiDiscrete):
        return _array_checker(space, name, space.start, space.start + (space.nvec - 1))
    if isinstance(space, spaces.Dict):
        named = {key: observation_checker(x, f"{name}[{key!r}]") for key, x in space.items()}

        def check_dict(value: Any) -> dict[str, Any]:
            if not isinstance(value, dict) or value.keys() != named.keys():
                raise InvalidValueError(f"{name} = {value!r:.80}, not a dict of {list(named)}")
            return {key: check(value[key]) for key, check in named.items()}

        return check_dict
    if isinstance(space, spaces.Tuple):
        parts = [observation_checker(x, f"{name}[{at}]") for at, x in enumerate(space)]

        def check_tuple(value: Any) -> tuple[Any, ...]:
            if not hasattr(value, "__len__") or len(value) != len(parts):
                raise InvalidValueError(f"{name} = {value!r:.80}, not a tuple of {len(parts)}")
            return tuple(check(x) for check, x in zip(parts, value, strict=True))

        return check_tuple

    def check_other(value: Any) -> Any:
        if not space.contains(value):
            raise _outside(name, value, space)
        return copy.deepcopy(value)

    return check_other


def _integer_checker(space: Any, name: str) -> Callable[[Any], int]:
    first, end = int(space.start), int(space.start) + int(space.n)

    def check(value: Any) -> int:
        if not isinstance(value, int | np.integer):
            given = np.asarray(value)
            if given.shape or given.dtype.kind not in "biuf" or not float(given).is_integer():
                raise _outside(name, value, space)
        if not first <= (number := int(value)) < end:
            raise _outside(name, value, space)
        return number

    return check


def _array_checker(space: Any, name: str, low: Any, high: Any) -> Callable[[Any], np.ndarray]:
    shape, dtype, is_float = space.shape, space.dtype, space.dtype.kind == "f"
    low, high = (np.broadcast_to(x, shape) for x in (low, high))
    least, most = low, high
    if is_float:
        margin = _ROUNDING_UNITS * float(max(np.finfo(dtype).eps, np.finfo(np.float32).eps))
        least, most = (np.clip(x.astype(float), -_LARGEST, _LARGEST) for x in (low, high))
        least = np.maximum(least - margin * np.maximum(1, abs(least)), -_LARGEST)
        most = np.minimum(most + margin * np.maximum(1, abs(most)), _LARGEST)

    is_short = len(shape) == 1 and shape[0] <= _LONGEST_SHORT_ARRAY
    floors, ceilings = (np.ravel(x)[:_LONGEST_SHORT_ARRAY].tolist() for x in (least, most))

    def check(value: Any) -> np.ndarray:
        if is_short and type(value) is np.ndarray and value.dtype == dtype and value.shape == shape:
            numbers = value.tolist()
            if all(map(operator.le, floors, numbers)) and all(map(operator.le, numbers, ceilings)):
                return value.copy()
        try:
            given = np.asarray(value)
        except ValueError:
            raise _outside(name, value, space) from None
        if given.dtype.kind not in "biuf":
            raise _outside(name, value, space)
        if given.shape != shape:
            raise InvalidValueError(
                f"{name} of shape {list(given.shape)}, but its space declares {list(shape)}"
            )
        # NaN fails both comparisons.
        fits = (given >= least) & (given <= most)
        if not is_float and given.dtype.kind == "f":
            fits &= given == np.round(given)
        if np.count_nonzero(fits) == fits.size:
            return given.astype(dtype)
        at = np.unravel_index(np.argmin(fits), shape)
        entry = f"{name}{list(map(int, at)) or ''} = {given[at]!s}"
        if not abs(float(given[at])) <= _LARGEST:
            raise InvalidValueError(f"{entry}, which is not finite in float32")
        raise InvalidValueError(
            f"{entry}, but its space declares {dtype} from {low[at]!s} to {high[at]!s}"
        )

    return check


def _outside(name: str, value: Any, space: Any) -> InvalidValueError:
    return InvalidValueError(f"{name} = {value!r:.80}, which is not in its space, {space!s:.80}")
