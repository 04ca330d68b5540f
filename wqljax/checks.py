"""Checks of user input, shared by every layer. Each raises a ValueError that names the argument.

A value that JAX is tracing cannot be inspected, so the checks of numbers let it pass.
"""

import contextlib
import difflib
import inspect
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

# Wide enough for thousands of probabilities that were normalised in float32.
SUM_TOLERANCE = 1e-5


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a mistyped name. It suggests the nearest known name and lists them all."""
    known = list(known)
    lowered = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), lowered, n=1)
    hint = f"; did you mean {lowered[nearest[0]]!r}?" if nearest else "."
    return f"unknown {kind} {name!r}{hint} Choose from: {', '.join(known) or 'nothing'}"


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(unknown_name(name, value, choices))


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}")


def check_flags(function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Refuse text for a boolean parameter of `function`, since a word such as "no" is truthy."""
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.default, bool) and isinstance(arguments.get(name), str | list):
            check_flag(name, arguments[name])


def check_count(name: str, value: Any, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
    """Return `value` as an int. A whole float is accepted, since people write 1e5 steps."""
    whole = isinstance(value, numbers.Real) and float(value).is_integer()
    if isinstance(value, bool) or not (whole or hasattr(value, "__index__")):
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    count = int(value) if whole else operator.index(value)
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {count}")
    if count > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {count:,}")
    return count


def store_count(owner: Any, name: str, minimum: int = 1, maximum: int = 2**31 - 1) -> None:
    """Check the field `name` of a frozen dataclass with `check_count`, and store it as an int."""
    if not is_traced(value := getattr(owner, name)):
        owner.__dict__[name] = check_count(name, value, minimum, maximum)


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, ends: str = "[]"
) -> None:
    """`value` must be one finite number from `low` to `high`.

    `ends` holds the interval's brackets: "[)" includes `low` and excludes `high`.
    """
    if is_traced(value):
        return
    number = np.asarray(value)
    if number.ndim or number.dtype.kind not in "iuf" or not np.isfinite(number):
        raise ValueError(f"{name} must be one finite number, got {value!r}")
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below):
        closing = ")" if high == math.inf else ends[1]
        raise ValueError(f"{name} must lie in {ends[0]}{low:g}, {high:g}{closing}, got {value}")


def check_fractions(name: str, values: Any) -> None:
    """Every one of `values` must lie in [0, 1]."""
    if is_traced(values):
        return
    flat = np.ravel(np.asarray(values))
    outside = flat[~((flat >= 0) & (flat <= 1))]
    if outside.size:
        raise ValueError(f"{name} must lie in [0, 1], got {outside[0]:g}")


def check_delta(delta: Any) -> None:
    check_number("delta", delta, 0, 1, "()")


def check_value_range(q_min: Any, q_max: Any) -> None:
    if not is_traced(q_min, q_max) and np.any(np.asarray(q_min) > np.asarray(q_max)):
        raise ValueError(f"q_min ({q_min}) is above q_max ({q_max})")


def check_weights(name: str, weights: Any, axis: int) -> None:
    """`weights` must be non-negative and sum to 1 along `axis`."""
    if is_traced(weights):
        return
    weights = np.asarray(weights, dtype=np.float64)
    if not np.all(weights >= 0):
        raise ValueError(f"{name} must not be negative or NaN, got {weights.min()}")
    sums = np.ravel(weights.sum(axis))
    wrong = np.abs(sums - 1) > SUM_TOLERANCE
    if wrong.any():
        raise ValueError(f"{name} must sum to 1, got a sum of {sums[wrong][0]:.7g}")


def check_index(name: str, value: Any, size: int) -> None:
    """`value` must index an axis of this size. JAX would silently clamp it otherwise."""
    if is_traced(value):
        return
    index = np.asarray(value)
    if index.ndim or index.dtype.kind not in "iu" or not 0 <= index < size:
        raise ValueError(f"{name} must be one integer from 0 to {size - 1}, got {value!r}")


@contextlib.contextmanager
def rule(text: str) -> Iterator[None]:
    """For `check_agent`: report any error within as an AssertionError that names the rule."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"broken rule: {text}. {error}") from error


def expect(holds: Any, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)
