"""Wasserstein Q-Learning."""

import warnings
from typing import Any, Literal

from jax import Array

from wqljax import checks
from wqljax.core.posterior import Posterior
from wqljax.pytrees import frozen, static
from wqljax.tabular.posterior_table import PosteriorTable
from wqljax.tabular.protocol import Transition
from wqljax.tabular.step_sizes import StepSize
from wqljax.tabular.table_policies import ESTIMATORS, EXPLORATIONS, explore, state_value
from wqljax.tabular.wtd_agent import DEFAULT_DELTA, WTDAgent, WTDState


@frozen
class WQL(WTDAgent):
    """Wasserstein Q-Learning (Metelli, Likmeta and Restelli, 2019, Algorithm 1).

    Attributes:
        family: the form of each Q-posterior.
        exploration: the policy that acts.
        estimator: the policy that forms the next state's V-posterior.
        q_min, q_max: the range of the prior. An end left as None is derived from the task's spec.
        delta: optimism uses the (1 - delta)-quantile.
        step_size_power: a pair's n-th update has step size n^-step_size_power.
        num_particles: for the "particles" family.
        prior: your own prior, in place of q_min and q_max. It broadcasts to [S, A].
        step_size: a constant or a schedule (see `wq.schedules`), in place of step_size_power.

    >>> import jax, wqljax as wq
    >>> agent, key = wq.WQL(q_min=0.0, q_max=10.0), jax.random.key(0)
    >>> state = agent.init(key, wq.mdps.chain().spec)
    >>> state = agent.update(key, state, wq.Transition(0, 1, 2.0, 0, terminated=True))
    >>> agent.q_values(state)[0].tolist()
    [5.0, 2.0]
    """

    family: Literal["gaussian", "particles"] = static(default="gaussian")
    exploration: Literal["optimistic", "posterior"] = static(default="optimistic")
    estimator: Literal["mean", "optimistic", "posterior"] = static(default="optimistic")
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
        checks.check_choice("estimator", self.estimator, ESTIMATORS)
        checks.check_delta(self.delta)
        # Not errors, since a grid over the 12 forms gives one value to all of them.
        if self.family == "gaussian" and self._changed("num_particles"):
            warnings.warn("num_particles has no effect on a Gaussian WQL", stacklevel=4)
        if not self._is_optimistic and self._changed("delta"):
            warnings.warn("delta has no effect on a WQL that is nowhere optimistic", stacklevel=4)

    @property
    def _is_optimistic(self) -> bool:
        return "optimistic" in (self.exploration, self.estimator)

    @property
    def _prior_delta(self) -> Any:
        return self.delta if self._is_optimistic else DEFAULT_DELTA

    def _act(self, key: Array, state: WTDState, observation: Any, mask: Any) -> Array:
        return explore(key, state.table.in_full(observation), self.exploration, self.delta, mask)

    def _next_value(self, table: PosteriorTable, transition: Transition) -> Posterior:
        return state_value(table, transition, self.estimator, self.delta)
