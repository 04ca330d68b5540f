"""Evenly spaced particles, held as their two ends."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from wqljax.core.particles import Particles, evenly_spaced
from wqljax.pytrees import assemble, register_fields


class EvenParticles(Particles):
    """`count` equal particles from `ends[..., 0]` to `ends[..., 1]`.

    Barycenters and WTD work rank by rank and are affine, so they keep such particles evenly spaced,
    and need only the ends. The mean, a quantile and a draw cost the same for any count.
    """

    ends: Array
    count: int
    _weights = None

    @classmethod
    def between(cls, ends: Array, count: int) -> "EvenParticles":
        return assemble(cls, ends=ends, count=count)

    def listed(self) -> Particles:
        return assemble(Particles, values=self.values, _weights=None)

    @property
    def values(self) -> Array:
        return evenly_spaced(self.ends[..., 0], self.ends[..., 1], self.count)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ends.shape[:-1]

    @property
    def num_particles(self) -> int:
        return self.count

    @property
    def mean(self) -> Array:
        return self.at(0.5)

    @property
    def _dtype(self) -> Any:
        return self.ends.dtype

    def _at_rank(self, rank: Array) -> Array:
        return self.at(jnp.clip(rank, 0, self.count - 1).astype(self._dtype) / (self.count - 1))

    def at(self, fraction: Any) -> Array:
        """The point that far from the lowest particle to the highest."""
        low, high = self.ends[..., 0], self.ends[..., 1]
        return low + (high - low) * fraction


register_fields(EvenParticles, ["ends"], ["count"])
