"""A posterior for every (state, action) pair, stored so that an update is one write."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.gaussian import Gaussian
from wqljax.core.particles import Particles
from wqljax.core.posterior import Posterior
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

    def row(self, state: Any) -> Posterior:
        return self._unpack(
            lax.dynamic_index_in_dim(
                self.numbers, state, keepdims=False, allow_negative_indices=False
            )
        )

    def get(self, state: Any, action: Any) -> Posterior:
        sizes = (1, 1, self.numbers.shape[-1])
        corner = _corner(state, action)
        numbers = lax.dynamic_slice(self.numbers, corner, sizes, allow_negative_indices=False)
        return self._unpack(numbers[0, 0])

    def set(self, state: Any, action: Any, q: Posterior) -> "PosteriorTable":
        numbers = lax.dynamic_update_slice(
            self.numbers, _pack(q)[None, None], _corner(state, action), allow_negative_indices=False
        )
        return PosteriorTable(numbers=numbers, weights=self.weights, is_gaussian=self.is_gaussian)

    def _unpack(self, numbers: Array) -> Posterior:
        if self.is_gaussian:
            return assemble(Gaussian, mean=numbers[..., 0], std=numbers[..., 1])
        weights = None if self.weights is None else jnp.broadcast_to(self.weights, numbers.shape)
        return assemble(Particles, values=numbers, _weights=weights)


def _pack(q: Posterior) -> Array:
    return jnp.stack([q.mean, q.std], axis=-1) if isinstance(q, Gaussian) else q.values


def _corner(state: Any, action: Any) -> list[Array]:
    return [jnp.asarray(index, jnp.int32) for index in (state, action, 0)]
