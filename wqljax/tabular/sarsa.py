"""The on-policy forms of Wasserstein Q-Learning."""

from typing import Any, Literal

from jax import Array

from wqljax import checks
from wqljax.core.posterior import Posterior
from wqljax.pytrees import frozen, static
from wqljax.tabular.posterior_table import PosteriorTable
from wqljax.tabular.protocol import Transition
from wqljax.tabular.step_sizes import StepSize
from wqljax.tabular.table_policies import EXPLORATIONS, explore, state_value
from wqljax.tabular.wtd_agent import DEFAULT_DELTA, WTDAgent, WTDState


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
