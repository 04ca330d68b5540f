"""Particle DQN (PDQN), Algorithm 2 of Metelli, Likmeta and Restelli (2019), and Gaussian DQN.

PDQN is DQN with a posterior distribution over each Q-value. The network has M heads. Sorted, their
outputs for an action are the equally weighted particles Q₁(s, a) ≤ … ≤ Q_M(s, a) of its posterior.
The output biases start at the prior: evenly spaced from q_min to q_max.

The agent explores by optimism, or by Thompson sampling (the paper's "posterior" exploration):

    optimistic:  a = argmax over a of the (1 - δ)-quantile of Q(s, a)
    posterior:   a = argmax over a of one random draw from Q(s, a)

For a replayed transition (s, a, r, s′), particle j has its own target, from the target network θ⁻:

    yⱼ = r + γ Σₐ′ π(a′ | s′) Qⱼ(s′, a′; θ⁻)        with γ = 0 if s′ is terminal

The sum is the V-posterior of s′: the Wasserstein barycenter of its Q-posteriors. The policy π is
the "estimator", which takes the place of DQN's max. The loss is the squared 2-Wasserstein distance
between the posterior and its target. (The paper's pseudocode omits r and γ, and sums over j.)

    L(θ) = W2²(Q(s, a; θ), y) = (1/M) Σⱼ (Qⱼ(s, a; θ) - yⱼ)²

The target carries the uncertainty of s′ back to (s, a), so a posterior stays wide while its action
leads to states that are little known. With M = 1, PDQN is DQN.

`DeepAgent`, in base.py, has the parts that are as in DQN: ε-greedy action selection, the gradient
step and the target network's update. Evaluation is greedy in the posterior mean.
"""

import functools
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from wqljax.checks import (
    check_choice,
    check_delta,
    check_flag,
    check_number,
    check_value_range,
    store_count,
)
from wqljax.core.gaussian import Gaussian
from wqljax.core.particles import MAX_PARTICLES, Particles
from wqljax.core.policies import mean_policy, optimistic_policy, posterior_policy
from wqljax.core.posterior import AnyPosterior, check_one_state, check_same_family
from wqljax.core.wtd import v_posterior, wasserstein_squared, wtd_target
from wqljax.deep.agents.base import (
    AgentState,
    DeepAgent,
    check_outputs,
    in_mode,
    squared_or_huber,
    with_fields,
)
from wqljax.deep.agents.regularizer import PriorPull
from wqljax.deep.networks import MultiHead, has_output_bias, sort_heads, with_output_bias
from wqljax.deep.spec import Batch, Spec
from wqljax.pytrees import frozen, static

_EXPLORATIONS = ("optimistic", "posterior")
_ESTIMATORS = ("mean", *_EXPLORATIONS)


@frozen
class WassersteinDQN(DeepAgent):
    """The algorithm for any family of posteriors. `PDQN` describes the hyperparameters."""

    q_min: float = 0.0
    q_max: float = 1.0
    exploration: str = static(default="optimistic")
    estimator: str = static(default="optimistic")
    delta: float = 0.1
    regularizer: PriorPull | None = None
    sample_per_episode: bool = static(default=False, metadata={"before": False})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("q_min", self.q_min)
        check_number("q_max", self.q_max)
        check_value_range(self.q_min, self.q_max)
        check_choice("exploration", self.exploration, _EXPLORATIONS)
        check_choice("estimator", self.estimator, _ESTIMATORS)
        check_delta(self.delta)
        check_flag("sample_per_episode", self.sample_per_episode)
        if self.sample_per_episode and self.exploration != "posterior":
            raise ValueError(
                f"sample_per_episode is for exploration='posterior', and {self.exploration!r} "
                "draws no sample; set sample_per_episode=False"
            )
        if not isinstance(self.regularizer, PriorPull | None):
            raise TypeError(
                f"regularizer must be None or a PriorPull(weight=...), got {self.regularizer!r}"
            )

    def network(self, spec: Spec) -> nn.Module:
        """One head for each parameter of a posterior, on a shared torso."""
        sizes = (spec.num_actions, self._expected_heads(), self.head_features)
        return MultiHead(self.torso, *sizes, dueling=self.dueling)

    def _expected_heads(self) -> int:
        return len(self._prior_outputs())

    def _initial_params(self, key: Array, spec: Spec) -> tuple[Any, Any]:
        """Random weights, with output biases that start every posterior near the prior."""
        params, _ = super()._initial_params(key, spec)
        if has_output_bias(self.network(spec), params):
            return with_output_bias(params, self._prior_outputs()), None
        # A user's own network has no known output bias, so `outputs` adds the prior to it.
        return params, {"output_offset": self._prior_outputs()}

    def outputs(
        self,
        params: Any,
        state: AgentState,
        observations: Any,
        *,
        training_key: Array | None = None,
    ) -> Array:
        outputs = in_mode(super().outputs, training_key)(params, state, observations)
        if isinstance(state.prior_params, dict) and "output_offset" in state.prior_params:
            return outputs + state.prior_params["output_offset"]
        return outputs

    def action_scores(self, key: Array, outputs: Array, episode_key: Array | None) -> Array:
        """An upper quantile of each action's posterior, or a draw from it. The highest wins."""
        q = self.posteriors_of(outputs)
        if self.exploration == "optimistic":
            return q.upper_bound(self.delta)
        if not self.sample_per_episode:
            return q.sample(key)
        if episode_key is None:
            raise ValueError("with sample_per_episode, act needs episode_key")
        return q.sample(episode_key)

    def losses(self, key: Array, params: Any, state: AgentState, batch: Batch) -> Array:
        """Each transition's W2² to its target, plus the prior regularisation if there is any."""
        options = {"estimator": self.estimator, "delta": self.delta, "huber": self.huber}
        td_losses = jax.vmap(functools.partial(self._td_loss, **options))(
            in_mode(self.outputs, key)(params, state, batch.observation),
            batch.action,
            batch.reward,
            self.discounts(batch),
            self.outputs(state.target_params, state, batch.next_observation),
            next_action_mask=batch.next_action_mask,
        )
        if self.regularizer is None:
            return td_losses
        # Not in the paper: regularizer.py explains this term.
        synthetic = self.regularizer.draw(key, state.spec, batch.observation)
        q = self.posteriors_of(self.outputs(params, state, synthetic))
        distances = wasserstein_squared(q, self.posteriors_of(self._prior_outputs()))
        penalty = self.regularizer.weight * distances.mean()
        if batch.weight is not None:
            # Importance weights correct the sampling of transitions, so they must not scale it.
            mean_weight = jnp.mean(batch.weight)
            penalty /= jnp.where(mean_weight > 0, mean_weight, 1)
        return td_losses + penalty

    def _with_squared_error_loss(self) -> Self:
        return with_fields(self, huber=None, regularizer=None)

    def _prior_outputs(self) -> Array:
        """The network outputs [heads] that represent the prior."""
        raise NotImplementedError

    def _td_loss(self, *transition: Array, **options: Any) -> Array:
        """One transition's loss. The arguments are those of `particle_dqn_loss`."""
        raise NotImplementedError


@frozen
class PDQN(WassersteinDQN):
    """Particle DQN: a DQN with one head for each particle of a Q-posterior.

    It has the hyperparameters of `DeepAgent`, and these.

    Attributes:
        q_min, q_max: the range of the prior. It should cover the possible discounted returns.
        exploration: how actions are selected: "optimistic", or "posterior" (Thompson sampling).
        estimator: the policy π in the target. "mean" is greedy in the posterior mean, and
            "optimistic" in the upper quantile. "posterior" weights each action by the probability
            that its value is the highest.
        delta: optimism uses the (1 - delta)-quantile.
        regularizer: a `PriorPull` adds prior regularisation, which keeps the posteriors of
            unvisited states wide. None gives the paper's algorithm.
        sample_per_episode: with Thompson sampling, each action keeps the quantile that it drew for
            a whole episode, so that the agent explores consistently. False draws at every step.
        num_particles: the number of heads, M.
    """

    num_particles: int = static(default=10)

    def __post_init__(self) -> None:
        super().__post_init__()
        store_count(self, "num_particles", maximum=MAX_PARTICLES)

    def posteriors_of(self, outputs: Array) -> Particles:
        return sort_heads(outputs)

    def _prior_outputs(self) -> Array:
        return Particles.prior(self.q_min, self.q_max, self.num_particles).values

    def _td_loss(self, *transition: Array, **options: Any) -> Array:
        # The loss is that of plain particles, so it must not stand in for a subclass's family.
        check_same_family(self.posteriors_of(transition[0]), sort_heads(transition[0]))
        return particle_dqn_loss(*transition, **options)


def _td_target(
    q_next: AnyPosterior,
    reward: ArrayLike,
    discount: ArrayLike,
    estimator: str,
    delta: ArrayLike,
    mask: Any,
) -> AnyPosterior:
    """y = reward + discount·V(s′), from the posteriors [actions] of s′. It has no gradient."""
    check_choice("estimator", estimator, _ESTIMATORS)
    q_next = lax.stop_gradient(q_next)
    if estimator == "mean":
        policy = mean_policy(q_next, mask)
    elif estimator == "optimistic":
        policy = optimistic_policy(q_next, delta, mask)
    else:
        policy = posterior_policy(q_next, mask)
    v_next = v_posterior(q_next, policy)
    return lax.stop_gradient(wtd_target(v_next, reward, discount))


def particle_dqn_loss(
    heads: ArrayLike,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    next_heads: ArrayLike,
    *,
    estimator: str = "optimistic",
    delta: ArrayLike = 0.1,
    huber: ArrayLike | None = None,
    next_action_mask: Any = None,
) -> Array:
    """PDQN's loss for one transition: W2² between Q(s, a) and reward + discount·V(s′).

    Use `jax.vmap` for a batch. No gradient flows into the target.

    Args:
        heads: the online network's outputs at s, as [actions, particles] in any particle order.
        discount: γ, or 0 if s′ is terminal.
        next_heads: the target network's outputs at s′, in the same shape.
        estimator, delta: the policy that forms V(s′), as in `PDQN`.
        huber: replace each particle's squared error by the Huber loss with this threshold.
        next_action_mask: booleans [actions] for the legal actions at s′. None means all of them.

    >>> heads, next_heads = [[3.0, 1.0], [0.0, 0.0]], [[0.0, 4.0], [3.0, 3.0]]
    >>> float(particle_dqn_loss(heads, 0, 1.0, 0.5, next_heads, estimator="mean"))
    1.25
    """
    heads, next_heads = check_outputs(["actions", "particles"], action, heads, next_heads)
    q, q_next = sort_heads(heads[action]), sort_heads(lax.stop_gradient(next_heads))
    target = _td_target(q_next, reward, discount, estimator, delta, next_action_mask)
    if huber is None:
        return wasserstein_squared(q, target)
    return squared_or_huber(q.values - target.values, huber).mean()


@frozen
class GaussianDQN(WassersteinDQN):
    """PDQN with Gaussian posteriors. It has `PDQN`'s hyperparameters, except `num_particles`.

    The network has two heads: the posterior's mean, and its standard deviation up to the sign.
    The prior has the mean and the standard deviation of the uniform distribution on [q_min, q_max].
    """

    def posteriors_of(self, outputs: Array) -> Gaussian:
        return Gaussian(outputs[..., 0], jnp.abs(outputs[..., 1]))

    def _prior_outputs(self) -> Array:
        prior = Gaussian.prior(self.q_min, self.q_max)
        return jnp.stack([prior.mean, prior.std])

    def _td_loss(self, *transition: Array, **options: Any) -> Array:
        heads, action, reward, discount, next_heads = transition
        q, q_next = self.posteriors_of(heads), self.posteriors_of(next_heads)
        return gaussian_dqn_loss(q, action, reward, discount, q_next, **options)


def gaussian_dqn_loss(
    q: Gaussian,
    action: ArrayLike,
    reward: ArrayLike,
    discount: ArrayLike,
    q_next: Gaussian,
    *,
    estimator: str = "optimistic",
    delta: ArrayLike = 0.1,
    huber: ArrayLike | None = None,
    next_action_mask: Any = None,
) -> Array:
    """`particle_dqn_loss` for Gaussian posteriors, between which W2² = Δmean² + Δstd².

    `q` holds the online network's posteriors [actions] at s, and `q_next` the target network's
    at s′.

    >>> q, q_next = Gaussian([1.0, 0.0], [2.0, 0.0]), Gaussian([4.0, 0.0], [2.0, 0.0])
    >>> float(gaussian_dqn_loss(q, 0, 1.0, 0.5, q_next))
    5.0
    """
    check_one_state(q)
    check_same_family(q, q_next)
    check_outputs(["actions"], action, q.mean, q_next.mean)
    q, target = q[action], _td_target(q_next, reward, discount, estimator, delta, next_action_mask)
    if huber is None:
        return wasserstein_squared(q, target)
    mean_loss = squared_or_huber(q.mean - target.mean, huber)
    return mean_loss + squared_or_huber(q.std - target.std, huber)
