"""Group agents that differ only in numeric hyperparameters, and so can share compiled code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class _StaticLeaf:
    """A leaf that is not a number."""

    value: Any = dataclasses.field(compare=False)
    # An arbitrary object may have changed since it was last compiled, so it equals nothing else.
    identity: Any


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """An agent without its numeric hyperparameters. `fill` puts them back."""

    structure: Any
    # For each leaf, a number's shape or the static leaf itself.
    slots: tuple[tuple[int, ...] | _StaticLeaf, ...]

    def fill(self, numbers: Sequence[Any]) -> Any:
        remaining = iter(numbers)
        leaves = [s.value if isinstance(s, _StaticLeaf) else next(remaining) for s in self.slots]
        return jax.tree.unflatten(self.structure, leaves)


@dataclasses.dataclass(frozen=True)
class Group:
    """Variants that have the same skeleton."""

    skeleton: Skeleton
    # Each one's place among all the variants.
    positions: np.ndarray
    # One 32-bit array per numeric leaf, with a leading axis over the group.
    numbers: list[np.ndarray]


def group_variants(variants: Sequence[Any]) -> list[Group]:
    members: dict[Skeleton, dict[int, list[Any]]] = {}
    for position, variant in enumerate(variants):
        leaves, structure = jax.tree.flatten(variant)
        skeleton = Skeleton(structure, tuple(map(_slot, leaves)))
        members.setdefault(skeleton, {})[position] = list(filter(_is_number, leaves))
    return [
        Group(skeleton, np.array(list(rows)), list(map(_stack, zip(*rows.values(), strict=True))))
        for skeleton, rows in members.items()
    ]


def _is_number(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.number | jax.Array):
        return jax.numpy.issubdtype(leaf.dtype, np.number) or leaf.dtype == bool
    return isinstance(leaf, int | float) and not isinstance(leaf, bool)


def _slot(leaf: Any) -> tuple[int, ...] | _StaticLeaf:
    if _is_number(leaf):
        return np.shape(leaf)
    return _StaticLeaf(leaf, leaf if isinstance(leaf, str | bool | np.bool_) else object())


def _stack(column: Sequence[Any]) -> np.ndarray:
    stacked = np.stack([np.asarray(value) for value in column])
    if stacked.dtype == bool:
        return stacked
    fits_int = stacked.dtype.kind in "iu" and np.array_equal(stacked.astype(np.int32), stacked)
    return stacked.astype(np.int32 if fits_int else np.float32)
