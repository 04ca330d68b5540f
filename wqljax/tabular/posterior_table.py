"""A posterior for every (state, action) pair, stored so that an update is one write."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from wqljax.core.gaussian import Gaussian
from wqljax.core.particles import Particles
from wqljax.core.posterior import Posterior
from wqljax.indexing import entry, with_entry
from wqljax.pytrees import assemble, frozen, static


@frozen
class PosteriorTable:
    """Means and stds share one array. Held apart, each would be read while the other is written,
    and XLA would copy them whole at every step.
    """

    # [S, A, 2] means and stds, or [S, A, M] particles.
    numbers: Array
    # [M] particle weights, shared by all pairs; None when they are equal.
    weights: Array | None
    is_gaussian: bool = static()

    @classmethod
    def filled(cls, prior: Posterior, shape: tuple[int, int]) -> "PosteriorTable":
        numbers, weights = _pack(prior).astype(float), None
        if isinstance(prior, Particles) and prior._weights is not None:
            weights = prior._weights.reshape(-1, prior.num_particles)[0].astype(float)
        return cls(
            numbers=jnp.broadcast_to(numbers, (*shape, numbers.shape[-1])),
            weights=weights,
            is_gaussian=isinstance(prior, Gaussian),
        )

    def whole(self) -> Posterior:
        return self._unpack(self.numbers)

    def get(self, *index: Any) -> Posterior:
        """A state's posteriors, or with an action too, one pair's."""
        return self._unpack(entry(self.numbers, *index))

    def set(self, state: Any, action: Any, q: Posterior) -> "PosteriorTable":
        numbers = with_entry(self.numbers, _pack(q), state, action)
        return PosteriorTable(numbers=numbers, weights=self.weights, is_gaussian=self.is_gaussian)

    def _unpack(self, numbers: Array) -> Posterior:
        if self.is_gaussian:
            return assemble(Gaussian, mean=numbers[..., 0], std=numbers[..., 1])
        weights = None if self.weights is None else jnp.broadcast_to(self.weights, numbers.shape)
        return assemble(Particles, values=numbers, _weights=weights)


def _pack(q: Posterior) -> Array:
    return jnp.stack([q.mean, q.std], axis=-1) if isinstance(q, Gaussian) else q.values
