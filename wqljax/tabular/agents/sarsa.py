"""The on-policy forms of Wasserstein Q-Learning."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax import checks
from wqljax.core.numerics import ordered_sum
from wqljax.core.policies import on_offer, softmax_draw
from wqljax.core.posterior import Posterior
from wqljax.core.wtd import v_posterior
from wqljax.mdps.spec import TaskSpec
from wqljax.mdps.validation import policy_probabilities
from wqljax.pytrees import entry, frozen, static
from wqljax.tabular.agents.base import StepSize, theory_counts
from wqljax.tabular.agents.posterior_table import EXPLORATIONS, PosteriorTable, explore, state_value
from wqljax.tabular.agents.wql import DEFAULT_DELTA, WTDAgent, WTDState
from wqljax.tabular.protocol import Transition


@frozen
class WassersteinSARSA(WTDAgent):
    """WTD whose V-posterior is the Q-posterior of the action taken next.

    Its settings are those of `WQL`, less the estimator. In a loop of your own, choose the next
    action before the update, and pass it as the transition's `next_action`.
    """

    on_policy = True

    family: Literal["gaussian", "particles"] = static(default="gaussian")
    exploration: Literal["optimistic", "posterior"] = static(default="optimistic")
    q_min: float | None = None
    q_max: float | None = None
    delta: float = DEFAULT_DELTA
    step_size_power: float = 0.2
    num_particles: int = static(default=20)
    prior: Posterior | None = None
    step_size: StepSize = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_choice("exploration", self.exploration, EXPLORATIONS)
        checks.check_delta(self.delta)
        if self.family == "gaussian":
            self._refuse(["num_particles"], "family='gaussian'")
        if self.exploration == "posterior":
            self._refuse(["delta"], "exploration='posterior'")

    def update(self, key: Array, state: WTDState, transition: Transition) -> WTDState:
        """One WTD update of the pair that was tried."""
        if self.on_policy:
            checks.check_index("next_action", transition.next_action, state.visits.shape[1])
        return super().update(key, state, transition)

    @property
    def _prior_delta(self) -> Any:
        return self.delta

    def _act(self, key: Array, state: WTDState, observation: Any, mask: Any) -> Array:
        return explore(key, state.table.in_full(observation), self.exploration, self.delta, mask)

    def _next_value(self, table: PosteriorTable, transition: Transition) -> Posterior:
        return table.get(transition.next_observation, transition.next_action)


@frozen
class WassersteinExpectedSARSA(WassersteinSARSA):
    """WTD whose V-posterior is taken under the exploration policy.

    That is `WQL` with the estimator equal to the exploration: the paper's coherent forms.
    """

    on_policy = False

    def _next_value(self, table: PosteriorTable, transition: Transition) -> Posterior:
        return state_value(table, transition, self.exploration, self.delta)


# MERGED: Prediction: the Q-posteriors of a fixed policy.


@frozen
class WassersteinTD(WTDAgent):
    """Follow a fixed policy, and learn its action values by WTD.

    Attributes:
        policy: [S] actions or [S, A] probabilities; by default, uniform.
        epsilon: the chance of a uniform action in place of the policy's. It lets the agent learn
            of actions that the policy never takes. The values are still those of `policy`.
        step_size_power, step_size: as for `WQL`. With neither, the step size is MWQL's
            a / (b + n), which converges, where WQL's n^-0.2 stays noisy.

    The other settings are those of `WQL`.
    """

    policy: Any = None
    epsilon: float = 0.0
    family: Literal["gaussian", "particles"] = static(default="gaussian")
    q_min: float | None = None
    q_max: float | None = None
    step_size_power: float | None = None
    num_particles: int = static(default=20)
    prior: Posterior | None = None
    step_size: StepSize = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_number("epsilon", self.epsilon, 0, 1)
        if self.family == "gaussian":
            self._refuse(["num_particles"], "family='gaussian'")
        if self.policy is not None and not checks.is_traced(self.policy):
            policy = np.array(self.policy)
            if policy.dtype.kind not in "biuf":
                raise TypeError(
                    "policy must be [S] actions or [S, A] probabilities, such as a Solution's "
                    f".policy, got a {type(self.policy).__name__}"
                )
            self.__dict__.update(policy=policy)

    def validate(self, spec: TaskSpec) -> None:
        """Raise ValueError if the policy or the prior does not fit this task."""
        super().validate(spec)
        if self.policy is not None and not checks.is_traced(self.policy):
            policy_probabilities(self.policy, spec.num_states, spec.num_actions)

    def _act(self, key: Array, state: WTDState, observation: Any, mask: Any) -> Array:
        uniform = _normalised(on_offer(mask, state.visits.shape[1:]).astype(float))
        chances = self._chances(observation, len(uniform), mask)
        return softmax_draw(key, jnp.log(chances + self.epsilon * (uniform - chances)), mask)

    def _next_value(self, table: PosteriorTable, transition: Transition) -> Posterior:
        q = table.get(transition.next_observation)
        chances = self._chances(transition.next_observation, len(q), transition.next_mask)
        return v_posterior(q, chances)

    def _step_size(self, count: Array, discount: Array) -> Any:
        if self.step_size is None and self.step_size_power is None:
            return jnp.divide(*theory_counts(count, discount))
        return super()._step_size(count, discount)

    def _chances(self, observation: Any, num_actions: int, mask: Any) -> Array:
        """The policy among the actions on offer; uniform if it would take none of them."""
        offered = on_offer(mask, (num_actions,))
        wanted = jnp.ones(num_actions) if self.policy is None else entry(self.policy, observation)
        if wanted.ndim == 0:
            wanted = jax.nn.one_hot(wanted.astype(jnp.int32), num_actions)
        wanted = jnp.where(offered, wanted.astype(float), 0)
        return _normalised(jnp.where(wanted.any(), wanted, offered))


def _normalised(weights: Array) -> Array:
    return weights / ordered_sum(weights)
