"""A posterior for every (state, action) pair, stored so that an update is one write."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.gaussian import Gaussian
from wqljax.core.particles import EvenParticles, Particles
from wqljax.core.policies import (
    greedy_policy,
    leader_and_runner_up,
    posterior_policy,
    random_argmax,
    sole_best,
)
from wqljax.core.posterior import Posterior
from wqljax.core.win_probability import winning_range
from wqljax.core.wtd import v_posterior
from wqljax.pytrees import assemble, entry, frozen, static, with_entry
from wqljax.tabular.protocol import Transition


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


# MERGED: The three policies as a table of posteriors uses them: to act, and to value a state.

EXPLORATIONS = ("optimistic", "posterior")
ESTIMATORS = ("mean", *EXPLORATIONS)


def explore(key: Array, q: Posterior, exploration: str, delta: Any, mask: Any) -> Array:
    """An action drawn from that policy over one state's posteriors."""
    if exploration == "optimistic":
        return random_argmax(key, q.upper_bound(delta), mask)
    draw_key, tie_key = jax.random.split(key)
    return random_argmax(tie_key, q.sample(draw_key), mask)


def state_value(
    table: PosteriorTable, transition: Transition, estimator: str, delta: Any
) -> Posterior:
    """The V-posterior, under that policy, of the state that was reached."""
    reached, mask = transition.next_observation, transition.next_mask
    q = table.in_full(reached)
    if estimator == "posterior":
        lowest, highest = winning_range(q)
        leader, runner_up = leader_and_runner_up(highest, mask)
        leader = jnp.where(entry(lowest, leader) > runner_up, leader, -1)
    else:
        highest = q.mean if estimator == "mean" else q.upper_bound(delta)
        leader = sole_best(highest, mask)

    def shared() -> Posterior:
        if estimator == "posterior":
            return v_posterior(table.get(reached), posterior_policy(table.in_full(reached), mask))
        return v_posterior(table.get(reached), greedy_policy(highest, mask))

    # A barycenter with all of its weight on one posterior is that posterior.
    alone = jax.tree.map(lambda row: entry(row, leader), table.get(reached))
    return lax.cond(leader < 0, shared, lambda: alone)
