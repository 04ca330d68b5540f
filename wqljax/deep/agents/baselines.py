"""The deep baselines: Double DQN and Bootstrapped DQN.

Both use Double DQN's target, in which the online network θ selects the next action and the target
network θ⁻ evaluates it:

    y = r + γ Q(s′, argmaxₐ′ Q(s′, a′; θ); θ⁻)        with γ = 0 if s′ is terminal

Double DQN has one head. Bootstrapped DQN has several, and each head forms its own target.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from wqljax.checks import check_flag, check_number, store_count
from wqljax.core.gaussian import Gaussian
from wqljax.core.particles import MAX_PARTICLES, Particles
from wqljax.core.policies import greedy_policy, legal_mask, mean_policy
from wqljax.core.rng import random_indices
from wqljax.core.wtd import v_posterior, wtd_target
from wqljax.deep.agents.base import (
    AgentState,
    DeepAgent,
    check_outputs,
    in_mode,
    squared_or_huber,
)
from wqljax.deep.networks import MultiHead, sort_heads
from wqljax.deep.spec import Batch, Spec
from wqljax.pytrees import frozen, static
from wqljax.schedules import Linear


@frozen
class _DoubleTargets(DeepAgent):
    def losses(self, key: Array, params: Any, state: AgentState, batch: Batch) -> Array:
        return jax.vmap(functools.partial(bootstrapped_dqn_loss, huber=self.huber))(
            in_mode(self.outputs, key)(params, state, batch.observation),
            batch.action,
            batch.reward,
            self.discounts(batch),
            self.outputs(state.target_params, state, batch.next_observation),
            self.outputs(lax.stop_gradient(params), state, batch.next_observation),
            next_action_mask=batch.next_action_mask,
        )


@frozen
class DoubleDQN(_DoubleTargets):
    """Double DQN (van Hasselt et al. 2016), with ε-greedy exploration.

    It has the hyperparameters of `DeepAgent`.
    """

    epsilon: float | Linear = 0.05

    def network(self, spec: Spec) -> nn.Module:
        return MultiHead(self.torso, spec.num_actions, 1, self.head_features, dueling=self.dueling)

    def posteriors_of(self, outputs: Array) -> Gaussian:
        """Point estimates, as Gaussians with a standard deviation of 0."""
        return Gaussian(outputs[..., 0], 0.0)

    def _expected_heads(self) -> int:
        return 1


@frozen
class BootstrappedDQN(_DoubleTargets):
    """Bootstrapped DQN (Osband et al. 2016), in which every head learns from every transition.

    The agent follows one random head for a whole episode. In evaluation, the heads vote. It has
    the hyperparameters of `DeepAgent`, and these.

    Attributes:
        num_heads: the size of the ensemble.
        shared_torso: True gives the heads one torso, whose gradient is divided by their number.
            False gives each head its own.
        prior_scale: add this multiple of a fixed random prior network (Osband et al. 2018).
    """

    num_heads: int = static(default=10)
    shared_torso: bool = static(default=True)
    prior_scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # The heads are the particles of its posteriors.
        store_count(self, "num_heads", maximum=MAX_PARTICLES)
        check_flag("shared_torso", self.shared_torso)
        if self.prior_scale is not None:
            check_number("prior_scale", self.prior_scale, low=0)

    def network(self, spec: Spec) -> nn.Module:
        heads, shared = self.num_heads, self.shared_torso
        scale = 1 / heads if shared else 1.0
        sizes = (spec.num_actions, heads, self.head_features)
        return MultiHead(self.torso, *sizes, shared, scale, dueling=self.dueling)

    def _expected_heads(self) -> int:
        return self.num_heads

    def _initial_params(self, key: Array, spec: Spec) -> tuple[Any, Any]:
        key, prior_key = jax.random.split(key)
        draw = super()._initial_params
        return draw(key, spec)[0], None if self.prior_scale is None else draw(prior_key, spec)[0]

    def outputs(
        self,
        params: Any,
        state: AgentState,
        observations: Any,
        *,
        training_key: Array | None = None,
    ) -> Array:
        """The learned outputs plus the prior network's, which is never in training mode."""
        learned = in_mode(super().outputs, training_key)(params, state, observations)
        if self.prior_scale is None:
            return learned
        return learned + self.prior_scale * super().outputs(state.prior_params, state, observations)

    def posteriors_of(self, outputs: Array) -> Particles:
        return sort_heads(outputs)

    def action_scores(self, key: Array, outputs: Array, episode_key: Array | None) -> Array:
        """The action values of this episode's head."""
        if episode_key is None:
            raise ValueError("BootstrappedDQN picks a head per episode, so act needs episode_key")
        return outputs[:, random_indices(episode_key, (), self.num_heads)]

    def greedy_scores(self, outputs: Array) -> Array:
        """The number of heads that vote for each action."""
        return jax.vmap(greedy_policy, in_axes=(1, None))(outputs, None).sum(0)

    def td_errors(self, key: Array, state: AgentState, batch: Batch) -> Array:
        """The root mean square of the heads' TD errors."""
        return super().td_errors(key, state, batch) / self.num_heads**0.5

    def _outputs_for_greedy_scores(self, outputs: Array, mask: Any) -> Array:
        """Put the illegal actions below all others, so that each head votes for a legal one."""
        if mask is None:
            return outputs
        legal = legal_mask(mask, outputs.shape[:1])
        return jnp.where(legal[:, None], outputs, -2 * jnp.abs(outputs).max() - 1)


def double_dqn_loss(
    q: ArrayLike,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    q_next_target: ArrayLike,
    q_next_online: ArrayLike,
    *,
    huber: ArrayLike | None = None,
    next_action_mask: Any = None,
) -> Array:
    """Double DQN's squared TD error for one transition. Use `jax.vmap` for a batch.

    No gradient flows into the target. Next actions that tie for the highest value are averaged.

    Args:
        q: the online network's values [actions] at s.
        discount: γ, or 0 if s′ is terminal.
        q_next_target: the target network's values [actions] at s′, which evaluate the next action.
        q_next_online: the online network's values [actions] at s′, which select it.
        huber: replace the squared error by the Huber loss with this threshold.
        next_action_mask: booleans [actions] for the legal actions at s′. None means all of them.

    >>> float(double_dqn_loss([1.0, 0.0], 0, 1.0, 0.5, [2.0, 8.0], [5.0, 3.0]))
    1.0
    """
    q, next_target, next_online = check_outputs(
        ["actions"], action, q, q_next_target, q_next_online
    )
    policy = mean_policy(Gaussian(next_online, 0.0), next_action_mask)
    v_next = v_posterior(Gaussian(next_target, 0.0), policy)
    target = lax.stop_gradient(wtd_target(v_next, reward, discount).mean)
    return squared_or_huber(q[action] - target, huber)


def bootstrapped_dqn_loss(
    heads: ArrayLike,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    next_target_heads: ArrayLike,
    next_online_heads: ArrayLike,
    *,
    huber: ArrayLike | None = None,
    next_action_mask: Any = None,
) -> Array:
    """The sum of the heads' `double_dqn_loss`. The networks' outputs are [actions, heads]."""
    outputs = check_outputs(
        ["actions", "heads"], action, heads, next_target_heads, next_online_heads
    )
    loss = functools.partial(double_dqn_loss, huber=huber, next_action_mask=next_action_mask)

    def one_head(q: Array, next_target: Array, next_online: Array) -> Array:
        return loss(q, action, reward, discount, next_target, next_online)

    return jax.vmap(one_head, in_axes=1)(*outputs).sum()
