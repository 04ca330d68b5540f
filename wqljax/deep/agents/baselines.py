"""Double DQN and Bootstrapped DQN."""

import functools
import math
from typing import Any

import jax
from jax import Array, lax

from wqljax.checks import check_flag, check_number
from wqljax.core.gaussian import Gaussian
from wqljax.core.particles import Particles
from wqljax.core.policies import greedy_policy
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.draws import indices
from wqljax.deep.losses import bootstrapped_dqn_loss, sort_heads
from wqljax.deep.networks import MultiHead
from wqljax.deep.spec import Batch, Spec
from wqljax.pytrees import frozen, static
from wqljax.schedules import Linear


@frozen
class _DoubleTargets(DeepAgent):
    def losses(self, key: Array, params: Any, state: AgentState, batch: Batch) -> Array:
        return jax.vmap(functools.partial(bootstrapped_dqn_loss, huber=self.huber))(
            self.outputs(params, state, batch.observation),
            batch.action,
            batch.reward,
            self.discounts(batch),
            self.outputs(state.target_params, state, batch.next_observation),
            self.outputs(lax.stop_gradient(params), state, batch.next_observation),
        )


@frozen
class DoubleDQN(_DoubleTargets):
    """Double DQN (van Hasselt et al. 2016), which explores by ε alone. See `DeepAgent`."""

    epsilon: float | Linear = 0.05

    def network(self, spec: Spec) -> MultiHead:
        return MultiHead(self.torso, spec.num_actions, 1, self.head_features)

    def posteriors_of(self, outputs: Array) -> Gaussian:
        return Gaussian(outputs[..., 0], 0.0)


@frozen
class BootstrappedDQN(_DoubleTargets):
    """Bootstrapped DQN (Osband et al. 2016). It follows one head an episode; evaluation is a vote.

    Every head learns from every sample. It has `DeepAgent`'s settings and these.

    Attributes:
        shared_torso: one torso, whose gradient is divided by the heads, or one for each head.
        prior_scale: add this multiple of a fixed random network (Osband et al. 2018).
    """

    num_heads: int = static(default=10)
    shared_torso: bool = static(default=True)
    prior_scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts(num_heads=1)
        check_flag("shared_torso", self.shared_torso)
        if self.prior_scale is not None:
            check_number("prior_scale", self.prior_scale, 0, math.inf, "[)")

    def network(self, spec: Spec) -> MultiHead:
        heads, shared = self.num_heads, self.shared_torso
        share = 1 / heads if shared else 1.0
        return MultiHead(self.torso, spec.num_actions, heads, self.head_features, shared, share)

    def outputs(self, params: Any, state: AgentState, observations: Any) -> Array:
        learned = super().outputs(params, state, observations)
        if self.prior_scale is None:
            return learned
        return learned + self.prior_scale * super().outputs(state.prior_params, state, observations)

    def posteriors_of(self, outputs: Array) -> Particles:
        return sort_heads(outputs)

    def action_scores(self, key: Array, outputs: Array, episode_key: Array | None) -> Array:
        if episode_key is None:
            raise ValueError("BootstrappedDQN follows one head an episode: pass act an episode_key")
        return outputs[:, indices(episode_key, (), self.num_heads)]

    def greedy_scores(self, outputs: Array) -> Array:
        return jax.vmap(greedy_policy, in_axes=(1, None))(outputs, None).sum(0)

    def _initial_params(self, key: Array, spec: Spec) -> tuple[Any, Any]:
        key, prior_key = jax.random.split(key)
        draw = super()._initial_params
        return draw(key, spec)[0], None if self.prior_scale is None else draw(prior_key, spec)[0]
