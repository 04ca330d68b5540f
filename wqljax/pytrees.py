"""Frozen, keyword-only dataclasses that JAX treats as pytrees."""

import dataclasses
import functools
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field of a `frozen` class as fixing a shape or a code path."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(static,))
def frozen(cls: type[T]) -> type[T]:
    """Make a class a frozen, keyword-only dataclass and a pytree.

    Its fields are leaves, which a sweep batches, unless they are marked `static`.

    >>> import wqljax as wq
    >>> @wq.frozen
    ... class Settings:
    ...     epsilon: float = 0.1
    ...     heads: int = wq.static(default=10)
    >>> jax.tree.leaves(Settings())
    [0.1]
    """
    made: Any = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    fields = dataclasses.fields(made)
    floats = [field.name for field in fields if re.match(r"(<class ')?float\b", str(field.type))]
    construct = made.__init__

    # 1 and 1.0 must be one setting, or they would compile apart and could round apart.
    @functools.wraps(construct)
    def construct_with_floats(self: Any, **settings: Any) -> None:
        construct(self, **settings)
        for name in floats:
            value = getattr(self, name)
            if isinstance(value, numbers.Integral) and not isinstance(value, bool):
                self.__dict__[name] = float(value)

    made.__init__ = construct_with_floats
    register_fields(
        cls,
        leaves=[field.name for field in fields if not field.metadata.get("static")],
        statics=[field.name for field in fields if field.metadata.get("static")],
    )
    return cls


def assemble(cls: type[T], **fields: Any) -> T:
    """Build an instance without running its checks."""
    instance = object.__new__(cls)
    instance.__dict__.update(fields)
    return instance


def register_fields(cls: type, leaves: Sequence[str], statics: Sequence[str] = ()) -> None:
    """Register a pytree that JAX rebuilds unchecked: it fills leaves with batches and markers."""
    keys = [jax.tree_util.GetAttrKey(name) for name in leaves]

    def flatten(instance: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children = [(key, getattr(instance, key.name)) for key in keys]
        return children, tuple(getattr(instance, name) for name in statics)

    def unflatten(fixed: tuple[Any, ...], children: Iterable[Any]) -> Any:
        return assemble(cls, **dict(zip([*leaves, *statics], [*children, *fixed], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


# MERGED: Reads and writes at indices that are known to be in range, for the inner loop.


@jax.jit
def entry(table: Any, *index: Any) -> Array:
    """`table[index]`."""
    rest = table.shape[len(index) :]
    block = lax.dynamic_slice(table, _corner(table, index), (1,) * len(index) + rest)
    return lax.squeeze(block, range(len(index)))


@jax.jit
def with_entry(table: Array, value: Array, *index: Any) -> Array:
    """`table.at[index].set(value)`."""
    block = lax.expand_dims(value, range(len(index)))
    return lax.dynamic_update_slice(table, block, _corner(table, index))


def _corner(table: Any, index: tuple[Any, ...]) -> list[Array]:
    # Unsigned indices need no wrapping from the end, and half the clamping.
    return [jnp.asarray(at, jnp.uint32) for at in (*index, *[0] * (table.ndim - len(index)))]
