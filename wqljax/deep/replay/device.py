"""A ring of transitions on the device, with uniform sampling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from wqljax.deep.agents.base import indices
from wqljax.deep.spec import Batch


class Replay(NamedTuple):
    transitions: Batch
    # How many were ever added.
    added: Array

    @classmethod
    def empty(cls, like: Batch, capacity: int) -> "Replay":
        """Room for transitions like those of the batch `like`."""
        slots = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), like)
        return cls(slots, jnp.zeros((), jnp.int32))

    @property
    def capacity(self) -> int:
        return len(self.transitions.action)

    def add(self, batch: Batch) -> "Replay":
        count = len(batch.action)
        places = (self.added + jnp.arange(count)) % self.capacity

        def write(slots: Array, new: Array) -> Array:
            return slots.at[places].set(new, mode="promise_in_bounds", unique_indices=True)

        return Replay(jax.tree.map(write, self.transitions, batch), self.added + count)

    def sample(self, key: Array, count: int) -> Batch:
        places = indices(key, (count,), jnp.minimum(self.added, self.capacity))
        return jax.tree.map(lambda x: x.at[places].get(mode="promise_in_bounds"), self.transitions)
