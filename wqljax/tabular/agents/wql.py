"""An agent that learns a table of Q-posteriors by WTD, whatever policy forms its V-posteriors."""

import abc
import warnings
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax import checks
from wqljax.core.gaussian import Gaussian
from wqljax.core.particles import EvenParticles, Particles
from wqljax.core.posterior import Posterior
from wqljax.core.wtd import wtd_update
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import frozen, static
from wqljax.tabular.agents.base import (
    BuiltInAgent,
    StepSize,
    check_ends,
    check_step_size,
    count_visit,
    derived_prior,
    step_size_at,
)
from wqljax.tabular.agents.posterior_table import (
    ESTIMATORS,
    EXPLORATIONS,
    PosteriorTable,
    explore,
    state_value,
)
from wqljax.tabular.protocol import Transition

_FAMILIES = {"gaussian": Gaussian, "particles": Particles}
DEFAULT_DELTA = 0.1


class WTDState(NamedTuple):
    """Read it through the agent's `posteriors` and `q_values`: its layout serves speed."""

    table: PosteriorTable
    visits: Array
    discount: Array


class WTDAgent(BuiltInAgent):
    """A subclass declares these fields itself: results record WQL's in their released order."""

    family: str
    q_min: float | None
    q_max: float | None
    step_size_power: float | None
    num_particles: int
    prior: Posterior | None
    step_size: StepSize

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_choice("family", self.family, _FAMILIES)
        self.__dict__.update(num_particles=checks.check_count("num_particles", self.num_particles))
        self._check_prior()
        check_step_size(self.step_size, self.step_size_power, self._changed("step_size_power"))

    def validate(self, spec: TaskSpec) -> None:
        """Raise ValueError if the prior does not fit this task."""
        table = (spec.num_states, spec.num_actions)
        if self.prior is not None:
            shape = self.prior.shape
            sizes = zip(shape[::-1], table[::-1], strict=False)
            if len(shape) > 2 or any(size not in (1, needed) for size, needed in sizes):
                raise ValueError(
                    f"a prior of shape {list(shape)} does not broadcast to "
                    f"[states, actions] = {list(table)}"
                )
        check_ends(self.q_min, self.q_max, spec)

    def init(self, key: Array, spec: TaskSpec) -> WTDState:
        """Every pair starts at the prior."""
        self.validate(spec)
        prior = self.prior
        if prior is None:
            prior = derived_prior(self._prior_on, spec, self._prior_delta, self.q_min, self.q_max)
        shape = (spec.num_states, spec.num_actions)
        table = PosteriorTable.filled(prior, shape)
        return WTDState(table, jnp.zeros(shape, jnp.uint32), jnp.asarray(spec.discount, float))

    def q_values(self, state: WTDState) -> Array:
        """[S, A] posterior means."""
        return state.table.in_full().mean

    def posteriors(self, state: WTDState) -> Posterior:
        """[S, A] Q-posteriors."""
        q = state.table.in_full()
        return q.listed() if isinstance(q, EvenParticles) else q

    @abc.abstractmethod
    def _next_value(self, table: PosteriorTable, transition: Transition) -> Posterior:
        """The V-posterior of the state that was reached."""

    @property
    def _prior_delta(self) -> Any:
        """The quantile that a derived prior must lift above every value."""
        return DEFAULT_DELTA

    def _update(self, key: Array, state: WTDState, transition: Transition) -> WTDState:
        pair = (transition.observation, transition.action)
        visits, count = count_visit(state.visits, *pair)
        learned = wtd_update(
            state.table.get(*pair),
            self._next_value(state.table, transition),
            transition.reward,
            jnp.where(transition.terminated, 0, state.discount),
            self._step_size(count, state.discount),
        )
        return WTDState(state.table.set(*pair, learned), visits, state.discount)

    def _step_size(self, count: Array, discount: Array) -> Any:
        return step_size_at(count, self.step_size, self.step_size_power)

    def _prior_on(self, q_min: Any, q_max: Any) -> Posterior:
        if self.family == "gaussian":
            return Gaussian.prior(q_min, q_max)
        stored = Particles.prior(q_min, q_max, min(self.num_particles, 2))
        is_whole = self.num_particles <= 2
        return stored if is_whole else EvenParticles.between(stored.values, self.num_particles)

    def _check_prior(self) -> None:
        check_ends(self.q_min, self.q_max)
        if self.prior is None:
            return
        if self.q_min is not None or self.q_max is not None:
            raise ValueError("give either prior, or q_min and q_max, not both")
        if not isinstance(self.prior, _FAMILIES[self.family]):
            raise ValueError(
                f"family={self.family!r} needs a wq.{_FAMILIES[self.family].__name__} prior, got "
                f"{type(self.prior).__name__}; set family to match"
            )
        leaves = jax.tree.leaves(self.prior)
        if not checks.is_traced(leaves) and not all(np.isfinite(leaf).all() for leaf in leaves):
            raise ValueError("the prior must be finite")
        if isinstance(self.prior, Particles):
            self._check_particle_prior(self.prior)

    def _check_particle_prior(self, prior: Particles) -> None:
        if self._changed("num_particles") and self.num_particles != prior.num_particles:
            raise ValueError(
                f"num_particles is {self.num_particles}, but the prior has {prior.num_particles}"
            )
        if prior._weights is not None and not checks.is_traced(prior._weights):
            rows = np.reshape(np.asarray(prior._weights), (-1, prior.num_particles))
            if np.ptp(rows, axis=0).max() > checks.SUM_TOLERANCE:
                raise ValueError("every pair's prior must have the same particle weights")


# MERGED: Wasserstein Q-Learning.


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
