"""A posterior for every (state, action) pair, stored so that an update is one write."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from wqljax.core.even_particles import EvenParticles
from wqljax.core.gaussian import Gaussian
from wqljax.core.particles import Particles
from wqljax.core.posterior import Posterior
from wqljax.indexing import entry, with_entry
from wqljax.pytrees import assemble, frozen, static


@frozen
class PosteriorTable:
    """Means and stds share one array. Held apart, each would be read while the other is written,
    and XLA would copy them whole at every step.

    Of evenly spaced particles it stores the two ends. `get` and `set` then deal in pairs of
    particles, which is all that a barycenter needs, and `in_full` gives what a policy must see.
    """

    # [S, A, 2] means and stds or end particles, or [S, A, M] particles.
    numbers: Array
    # [M] particle weights, shared by all pairs; None when they are equal.
    weights: Array | None
    is_gaussian: bool = static()
    # How many evenly spaced particles two ends stand for, if they do.
    even_count: int | None = static()

    @classmethod
    def filled(cls, prior: Posterior, shape: tuple[int, int]) -> "PosteriorTable":
        numbers, weights = _pack(prior).astype(float), None
        if isinstance(prior, Particles) and prior._weights is not None:
            weights = prior._weights.reshape(-1, prior.num_particles)[0].astype(float)
        return cls(
            numbers=jnp.broadcast_to(numbers, (*shape, numbers.shape[-1])),
            weights=weights,
            is_gaussian=isinstance(prior, Gaussian),
            even_count=prior.count if isinstance(prior, EvenParticles) else None,
        )

    def get(self, *index: Any) -> Posterior:
        """A state's posteriors, or with an action too, one pair's, as they are stored."""
        return self._unpack(entry(self.numbers, *index))

    def in_full(self, *index: Any) -> Posterior:
        numbers = entry(self.numbers, *index)
        if self.even_count is None:
            return self._unpack(numbers)
        return EvenParticles.between(numbers, self.even_count)

    def set(self, state: Any, action: Any, q: Posterior) -> "PosteriorTable":
        return dataclasses.replace(self, numbers=with_entry(self.numbers, _pack(q), state, action))

    def _unpack(self, numbers: Array) -> Posterior:
        if self.is_gaussian:
            return assemble(Gaussian, mean=numbers[..., 0], std=numbers[..., 1])
        weights = None if self.weights is None else jnp.broadcast_to(self.weights, numbers.shape)
        return assemble(Particles, values=numbers, _weights=weights)


def _pack(q: Posterior) -> Array:
    if isinstance(q, Gaussian):
        return jnp.stack([q.mean, q.std], axis=-1)
    return q.ends if isinstance(q, EvenParticles) else q.values
