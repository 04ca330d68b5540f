"""Each number of a small array as a vector of its own, over the lanes.

XLA then sees only loops over the lanes, which it vectorises well. Slices, stacks and reshapes are
settled while tracing, and a number that nobody uses is never read.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from wqljax.experiments.mapped import LAST, Mapped

# Work on a larger array fills the vector unit by itself, and a run does it best alone.
LARGEST_SMALL_ARRAY = 64


class Split(Mapped):
    def __init__(self, vectors: Iterable[Array], shape: Sequence[int]) -> None:
        super().__init__(None, LAST)
        self.vectors, self.shape = list(vectors), tuple(shape)

    @property
    def array(self) -> Array:
        return jnp.stack(self.vectors).reshape(*self.shape, -1) if self.shape else self.vectors[0]


def vectors_of(value: Mapped, lanes: int) -> list[Array]:
    """In row-major order."""
    if isinstance(value, Split):
        return value.vectors
    array = value.along(LAST, lanes)
    return [array] if array.ndim == 1 else list(array.reshape(-1, lanes))


def can_split(equation: JaxprEqn, values: Sequence[Mapped]) -> bool:
    """Whether the equation's arrays are small, and those with lanes are split or single."""
    avals: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    return all(0 < aval.size <= LARGEST_SMALL_ARRAY for aval in avals) and any(
        isinstance(x, Split) or (x.axis is not None and not aval.shape)
        for x, aval in zip(values, avals, strict=False)
    )


def stays_split(equation: JaxprEqn, values: Sequence[Mapped]) -> bool:
    """For an elementwise equation. A lane's number times a row of constants makes a whole array."""
    has_split_array = any(isinstance(x, Split) and x.shape for x in values)
    return can_split(equation, values) and (has_split_array or not _shape(equation))


def each(
    compute: Callable[..., Array], equation: JaxprEqn, values: Sequence[Mapped], lanes: int
) -> Split:
    """An elementwise equation, one number at a time."""
    (vectors, places), shape = _numbered(equation, values, lanes), _shape(equation)
    operands = zip(*(np.broadcast_to(x, shape).flat for x in places), strict=True)
    return Split((compute(*(vectors[at] for at in where)) for where in operands), shape)


def move(equation: JaxprEqn, values: Sequence[Mapped], lanes: int) -> Split:
    """One of `MOVES`, made on the numbers' places."""
    vectors, places = _numbered(equation, values, lanes)
    moved = MOVES[equation.primitive.name](equation, *places)
    return Split((vectors[at] for at in moved.flat), _shape(equation))


def _numbered(
    equation: JaxprEqn, values: Sequence[Mapped], lanes: int
) -> tuple[list[Array], list[np.ndarray]]:
    """All the operands' vectors, and for each operand, where its own are among them."""
    vectors: list[Array] = []
    places = []
    for atom, value in zip(equation.invars, values, strict=True):
        own = vectors_of(value, lanes)
        places.append(np.arange(len(own)).reshape(getattr(atom.aval, "shape", ())) + len(vectors))
        vectors += own
    return vectors, places


def _shape(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape


def _slice(equation: JaxprEqn, x: np.ndarray) -> np.ndarray:
    start, stop, strides = map(equation.params.get, ("start_indices", "limit_indices", "strides"))
    bounds: Any = (start, stop, strides or [1] * x.ndim)
    return x[tuple(map(slice, *bounds))]


def _broadcast(equation: JaxprEqn, x: np.ndarray) -> np.ndarray:
    shape, kept = _shape(equation), equation.params["broadcast_dimensions"]
    added = [axis for axis in range(len(shape)) if axis not in kept]
    return np.broadcast_to(np.expand_dims(x, added), shape)


MOVES: dict[str, Any] = {
    "slice": _slice,
    "broadcast_in_dim": _broadcast,
    "squeeze": lambda equation, x: x,
    "reshape": lambda equation, x: x.transpose(equation.params["dimensions"] or range(x.ndim)),
    "concatenate": lambda equation, *x: np.concatenate(x, equation.params["dimension"]),
    "stack": lambda equation, *x: np.stack(x, equation.params["axis"]),
}
