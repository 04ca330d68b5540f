"""Particle DQN and Gaussian DQN: networks whose outputs are Q-posteriors."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from wqljax.checks import check_choice, check_delta, check_number, check_value_range
from wqljax.core.gaussian import Gaussian
from wqljax.core.particles import Particles
from wqljax.core.wtd import wasserstein_squared
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.agents.regularizer import PriorPull
from wqljax.deep.losses import ESTIMATORS, gaussian_dqn_loss, particle_dqn_loss, sort_heads
from wqljax.deep.networks import MultiHead, with_output_bias
from wqljax.deep.spec import Batch, Spec
from wqljax.pytrees import frozen, static


@frozen
class _WassersteinDQN(DeepAgent):
    q_min: float = 0.0
    q_max: float = 1.0
    exploration: str = static(default="optimistic")
    estimator: str = static(default="optimistic")
    delta: float = 0.1
    regularizer: PriorPull | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("q_min", self.q_min)
        check_number("q_max", self.q_max)
        check_value_range(self.q_min, self.q_max)
        check_choice("exploration", self.exploration, ["optimistic", "posterior"])
        check_choice("estimator", self.estimator, ESTIMATORS)
        check_delta(self.delta)
        if not isinstance(self.regularizer, PriorPull | None):
            raise TypeError(
                f"regularizer must be None or a PriorPull(weight=...), got {self.regularizer!r}"
            )

    def network(self, spec: Spec) -> MultiHead:
        heads = len(self._prior_outputs())
        return MultiHead(self.torso, spec.num_actions, heads, self.head_features)

    def action_scores(self, key: Array, outputs: Array, episode_key: Array | None) -> Array:
        q = self.posteriors_of(outputs)
        return q.upper_bound(self.delta) if self.exploration == "optimistic" else q.sample(key)

    def losses(self, key: Array, params: Any, state: AgentState, batch: Batch) -> Array:
        options = {"estimator": self.estimator, "delta": self.delta, "huber": self.huber}
        losses = jax.vmap(functools.partial(self._loss(), **options))(
            self.outputs(params, state, batch.observation),
            batch.action,
            batch.reward,
            self.discounts(batch),
            self.outputs(state.target_params, state, batch.next_observation),
        )
        if self.regularizer is None:
            return losses
        elsewhere = self.regularizer.draw(key, state.spec, batch.observation)
        q = self.posteriors_of(self.outputs(params, state, elsewhere))
        distances = wasserstein_squared(q, self.posteriors_of(self._prior_outputs()))
        return losses + self.regularizer.weight * distances.mean()

    def _initial_params(self, key: Array, spec: Spec) -> tuple[Any, Any]:
        params, _ = super()._initial_params(key, spec)
        return with_output_bias(params, self._prior_outputs()), None

    def _prior_outputs(self) -> Array:
        """The outputs [heads] that stand for the prior."""
        raise NotImplementedError

    def _loss(self) -> Callable[..., Array]:
        """The loss of one transition, from the networks' outputs."""
        raise NotImplementedError


@frozen
class PDQN(_WassersteinDQN):
    """Particle DQN (the paper's Algorithm 2): one head for each particle.

    It has `DeepAgent`'s settings and these.

    Attributes:
        q_min, q_max: the prior. Head j's output bias starts at its j-th particle.
        exploration: the policy that acts: "optimistic" or "posterior".
        estimator: the policy that forms V(s′): "mean", "optimistic" or "posterior".
        delta: optimism follows the (1 - delta)-quantile.
        regularizer: a `PriorPull` keeps the spread from collapsing. None is the paper's PDQN.
    """

    num_particles: int = static(default=10)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts(num_particles=1)

    def posteriors_of(self, outputs: Array) -> Particles:
        return sort_heads(outputs)

    def _prior_outputs(self) -> Array:
        return Particles.prior(self.q_min, self.q_max, self.num_particles).values

    def _loss(self) -> Callable[..., Array]:
        return particle_dqn_loss


@frozen
class GaussianDQN(_WassersteinDQN):
    """One head for the mean, and one whose magnitude is the std. Its settings are `PDQN`'s."""

    def posteriors_of(self, outputs: Array) -> Gaussian:
        return Gaussian(outputs[..., 0], jnp.abs(outputs[..., 1]))

    def _prior_outputs(self) -> Array:
        prior = Gaussian.prior(self.q_min, self.q_max)
        return jnp.stack([prior.mean, prior.std])

    def _loss(self) -> Callable[..., Array]:
        def loss(now: Array, action: Array, r: Array, g: Array, after: Array, **how: Any) -> Array:
            q, q_next = self.posteriors_of(now), self.posteriors_of(after)
            return gaussian_dqn_loss(q, action, r, g, q_next, **how)

        return loss
