"""Number the observations of an environment, so that they index a table."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.checks import check_count
from wqljax.environments.spaces import Part, is_compound, parts_of, place

# Tables are indexed with 32-bit integers.
MOST_PAIRS = 2**31 - 1
_MOST_NAMED_STATES = 100_000
_REMEDY = (
    "Pass wq.mdps.simulated(env, discretize=f, num_states=n), where f maps an observation to a "
    "number below n; or use wq.deep.train"
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StateIndex:
    """An observation gives some whole numbers, each in its own range. The last changes fastest.

    They are its own entries, or what `discretize` returns for it.
    """

    low: tuple[int, ...]
    sizes: tuple[int, ...]
    discretize: Callable[[Any], Any] | None = None
    # The observation space, if the numbers are its entries.
    space: Any = None

    @classmethod
    def of_space(cls, space: Any, name: str) -> "StateIndex":
        low, high = list[int](), list[int]()
        for part in parts_of(space, name):
            ends = [np.broadcast_to(x, part.shape).ravel() for x in (part.low, part.high)]
            if part.dtype.kind not in "iub" or not np.isfinite(ends).all():
                kind = "unbounded" if part.dtype.kind in "iub" else "continuous"
                raise ValueError(
                    f"{name}'s {place(part.path)} is {kind}, and a table needs finitely many "
                    f"states. {_REMEDY}"
                )
            low += map(int, ends[0])
            high += map(int, ends[1])
        sizes = tuple(top - bottom + 1 for bottom, top in zip(low, high, strict=True))
        if (digits := sum(map(math.log10, sizes))) > math.log10(MOST_PAIRS):
            raise ValueError(
                f"{name} has about 10^{digits:.0f} possible observations, which is too many for a "
                f"table. {_REMEDY}"
            )
        return cls(low=tuple(low), sizes=sizes, space=space)

    @classmethod
    def of_sizes(cls, num_states: Any, discretize: Any = None) -> "StateIndex":
        listed = num_states if isinstance(num_states, Sequence | np.ndarray) else [num_states]
        if not (sizes := tuple(check_count("num_states", size) for size in listed)):
            raise ValueError("num_states must be a number, or a tuple with one for each entry")
        return cls(low=(0,) * len(sizes), sizes=sizes, discretize=discretize)

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @functools.cached_property
    def names(self) -> tuple[str, ...] | None:
        """Such as "(14, 10, 0)". None if a state's index says as much, or there are very many."""
        if self.low == (0,) or self.size > _MOST_NAMED_STATES:
            return None
        ranges = (range(x, x + size) for x, size in zip(self.low, self.sizes, strict=True))
        return tuple(map(_text, itertools.product(*ranges)))

    def __call__(self, observation: Any) -> int:
        """The index, in plain Python. Raises ValueError if there is none."""
        if self.discretize is None and type(observation) in (int, tuple):
            try:
                return self._index_of_hashable(observation)
            except TypeError:
                # A tuple of arrays.
                pass
        return self._index(observation)

    def traced(self, observation: Any) -> tuple[Array, Array, Array]:
        """In compiled code: the index, whether it is valid, and the numbers that gave it."""
        try:
            parts = [jnp.ravel(jnp.asarray(x)) for x in self._entries(observation)]
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                "on a JAX environment, discretize is compiled, so it must use jax.numpy and must "
                "not turn an array into a Python or NumPy value"
            ) from error
        numbers = jnp.concatenate([x.astype(jnp.promote_types(x.dtype, "int32")) for x in parts])
        self._check_length(len(numbers))
        offsets = (numbers - np.array(self.low, np.int32)).astype(jnp.int32)
        is_valid = (offsets >= 0) & (offsets < np.array(self.sizes, np.int32))
        if jnp.issubdtype(numbers.dtype, jnp.floating):
            is_valid &= numbers == jnp.floor(numbers)
        strides = [math.prod(self.sizes[k + 1 :]) for k in range(len(self.sizes))]
        index = (offsets * np.array(strides, np.int32)).sum()
        return jnp.where(is_valid.all(), index, 0), is_valid.all(), numbers.astype(jnp.float32)

    def observation(self, index: int) -> Any:
        """The observation that has this index, or what `discretize` returns for it."""
        numbers = (np.array(np.unravel_index(index, self.sizes)) + self.low).tolist()
        if self.space is None:
            return numbers[0] if len(numbers) == 1 else tuple(numbers)
        values = {}
        for part in self._parts:
            own, numbers = numbers[: part.size], numbers[part.size :]
            values[part.path] = (
                np.array(own, part.dtype).reshape(part.shape) if part.shape else own[0]
            )
        return _assembled(self.space, (), values)

    def complaint(self, numbers: Sequence[Any]) -> str:
        """Why these numbers have no index."""
        high = [bottom + size - 1 for bottom, size in zip(self.low, self.sizes, strict=True)]
        given = "the observation was" if self.discretize is None else "discretize returned"
        whole = "a whole number" if len(high) == 1 else "whole numbers"
        return f"{given} {_text(numbers)}; expected {whole} from {_text(self.low)} to {_text(high)}"

    @functools.cached_property
    def _parts(self) -> list[Part]:
        return parts_of(self.space)

    @functools.cached_property
    def _index_of_hashable(self) -> Callable[[Any], int]:
        return functools.lru_cache(_MOST_NAMED_STATES)(self._index)

    def _entries(self, observation: Any) -> Sequence[Any]:
        if self.space is not None:
            return [part.of(observation) for part in self._parts]
        value = observation if self.discretize is None else self.discretize(observation)
        return value if isinstance(value, tuple | list) else [value]

    def _index(self, observation: Any) -> int:
        numbers: list[Any] = []
        for entry in self._entries(observation):
            numbers += [entry] if type(entry) is int else np.asarray(entry).ravel().tolist()
        self._check_length(len(numbers))
        index = 0
        for number, low, size in zip(numbers, self.low, self.sizes, strict=True):
            if not (isinstance(number, int | float) and low <= number < low + size) or number % 1:
                raise ValueError(self.complaint(numbers))
            index = index * size + int(number) - low
        return index

    def _check_length(self, length: int) -> None:
        if length != len(self.sizes):
            given = "the observation has" if self.discretize is None else "discretize returned"
            wanted = f"num_states is {_text(self.sizes)}"
            wanted = wanted if self.space is None else f"its space has {len(self.sizes)}"
            raise ValueError(f"{given} {length} number(s), but {wanted}")


def gymnax_index(name: str, space: Any) -> StateIndex | None:
    """For gymnax's finite environments whose observation spaces do not show their few states."""
    shape = tuple(getattr(space, "shape", None) or ())
    if name == "DeepSea-bsuite":
        return StateIndex.of_sizes(math.prod(shape) + 1, _deep_sea_cell)
    if name == "Catch-bsuite" and len(shape) == 2:
        return StateIndex.of_sizes((*shape, shape[1]), _ball_and_paddle)
    if name == "FourRooms-misc" and shape == (4,):
        return StateIndex.of_sizes((int(np.max(space.high)) + 1,) * 4)
    return None


def _deep_sea_cell(board: Any) -> Array:
    """The board is one-hot, until the last step leaves it empty."""
    return jnp.where(jnp.any(board), jnp.argmax(board), jnp.size(board))


def _ball_and_paddle(board: Any) -> tuple[Array, Array, Array]:
    """The paddle is in the last row. Once the ball is too, the episode is over."""
    ball = jnp.argmax(board)
    return ball // board.shape[1], ball % board.shape[1], jnp.argmax(board[-1])


def _assembled(space: Any, path: tuple[Any, ...], values: dict[Any, Any]) -> Any:
    if not is_compound(space):
        return values[path]
    if hasattr(space.spaces, "items"):
        return {key: _assembled(x, (*path, key), values) for key, x in space.spaces.items()}
    return tuple(_assembled(x, (*path, key), values) for key, x in enumerate(space.spaces))


def _text(numbers: Sequence[Any]) -> str:
    words = [f"{x:.7g}" if isinstance(x, float) else repr(x) for x in numbers]
    return words[0] if len(words) == 1 else f"({', '.join(words)})"
