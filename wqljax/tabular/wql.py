"""Wasserstein Q-Learning."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wqljax import checks
from wqljax.core.barycenters import v_posterior, wtd_update
from wqljax.core.gaussian import Gaussian
from wqljax.core.numerics import positive_power
from wqljax.core.particles import Particles
from wqljax.core.policies import greedy_policy, posterior_policy, random_argmax, sole_best
from wqljax.core.posterior import Posterior
from wqljax.indexing import entry, with_entry
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import frozen, static
from wqljax.tabular.posterior_table import PosteriorTable
from wqljax.tabular.predraw import jit_unless_traced
from wqljax.tabular.priors import derived_prior
from wqljax.tabular.protocol import Transition

_FAMILIES = {"gaussian": Gaussian, "particles": Particles}


class WQLState(NamedTuple):
    """Read it through `WQL.posteriors` and `WQL.q_values`: its layout serves speed."""

    table: PosteriorTable
    visits: Array
    discount: Array


@frozen
class WQL:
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

    >>> import wqljax as wq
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
    delta: float = 0.1
    step_size_power: float = 0.2
    num_particles: int = static(default=20)
    prior: Posterior | None = None
    step_size: float | Callable[[Array], Array] | None = None

    def __post_init__(self) -> None:
        if jax.tree_util.all_leaves([self]):
            raise TypeError(f"put @wq.frozen above class {type(self).__name__}, as WQL has it")
        checks.check_choice("family", self.family, _FAMILIES)
        checks.check_choice("exploration", self.exploration, ["optimistic", "posterior"])
        checks.check_choice("estimator", self.estimator, ["mean", "optimistic", "posterior"])
        checks.check_delta(self.delta)
        self.__dict__.update(num_particles=checks.check_count("num_particles", self.num_particles))
        self._check_prior()
        self._check_step_size()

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
        elif (self.q_min is None) != (self.q_max is None):
            lowest, highest = spec.value_range
            try:
                checks.check_value_range(
                    lowest if self.q_min is None else self.q_min,
                    highest if self.q_max is None else self.q_max,
                )
            except ValueError as error:
                derived = "q_min" if self.q_min is None else "q_max"
                raise ValueError(f"{error}, with {derived} derived from the task") from None

    def init(self, key: Array, spec: TaskSpec) -> WQLState:
        """Every pair starts at the prior."""
        self.validate(spec)
        prior = self.prior
        if prior is None:
            # A form without optimism has no use for delta, and must not depend on it.
            delta = self.delta if "optimistic" in (self.exploration, self.estimator) else WQL.delta
            prior = derived_prior(self._prior_on, spec, delta, self.q_min, self.q_max)
        shape = (spec.num_states, spec.num_actions)
        table = PosteriorTable.filled(prior, shape)
        return WQLState(table, jnp.zeros(shape, jnp.uint32), jnp.asarray(spec.discount, float))

    def act(self, key: Array, state: WQLState, observation: Any, mask: Any = None) -> Array:
        """An action drawn from the exploration policy."""
        checks.check_index("observation", observation, state.visits.shape[0])
        return self._act(key, state, observation, mask)

    def update(self, key: Array, state: WQLState, transition: Transition) -> WQLState:
        """One WTD update of the pair that was tried."""
        num_states, num_actions = state.visits.shape
        checks.check_index("observation", transition.observation, num_states)
        checks.check_index("action", transition.action, num_actions)
        checks.check_index("next_observation", transition.next_observation, num_states)
        checks.check_number("reward", transition.reward)
        return self._update(state, transition)

    def q_values(self, state: WQLState) -> Array:
        """[S, A] posterior means."""
        return self.posteriors(state).mean

    def posteriors(self, state: WQLState) -> Posterior:
        """[S, A] Q-posteriors."""
        return state.table.whole()

    @jit_unless_traced
    def _act(self, key: Array, state: WQLState, observation: Any, mask: Any) -> Array:
        q = state.table.get(observation)
        if self.exploration == "optimistic":
            return random_argmax(key, q.upper_bound(self.delta), mask)
        draw_key, tie_key = jax.random.split(key)
        return random_argmax(tie_key, q.sample(draw_key), mask)

    @jit_unless_traced
    def _update(self, state: WQLState, transition: Transition) -> WQLState:
        pair = (transition.observation, transition.action)
        visits = with_entry(state.visits, entry(state.visits, *pair) + 1, *pair)
        # Read back, not reused: a late read of the old counts would make XLA copy them all.
        count = entry(visits, *pair)
        learned = wtd_update(
            state.table.get(*pair),
            self._v_posterior(state.table, transition.next_observation, transition.next_mask),
            transition.reward,
            jnp.where(transition.terminated, 0, state.discount),
            self._step_size(count.astype(state.discount.dtype)),
        )
        return WQLState(state.table.set(*pair, learned), visits, state.discount)

    def _v_posterior(self, table: PosteriorTable, observation: Any, mask: Any) -> Posterior:
        q = table.get(observation)
        if self.estimator == "posterior":
            return v_posterior(q, posterior_policy(q, mask))
        scores = q.mean if self.estimator == "mean" else q.upper_bound(self.delta)
        winner = sole_best(scores, mask)
        # A barycenter with all of its weight on one posterior is that posterior.
        return lax.cond(
            winner < 0,
            lambda: v_posterior(table.get(observation), greedy_policy(scores, mask)),
            lambda: table.get(observation, winner),
        )

    def _step_size(self, visits: Array) -> Any:
        if self.step_size is None:
            return positive_power(visits, -self.step_size_power)
        if callable(self.step_size):
            # Outside [0, 1] a step would unsort particles or make a std negative.
            return jnp.clip(self.step_size(visits), 0, 1)
        return self.step_size

    def _prior_on(self, q_min: Any, q_max: Any) -> Posterior:
        if self.family == "gaussian":
            return Gaussian.prior(q_min, q_max)
        return Particles.prior(q_min, q_max, self.num_particles)

    def _check_prior(self) -> None:
        ends = {name: end for name in ("q_min", "q_max") if (end := vars(self)[name]) is not None}
        for name, end in ends.items():
            checks.check_number(name, end, -1e36, 1e36)
        if len(ends) == 2:
            checks.check_value_range(self.q_min, self.q_max)
        if self.prior is None:
            return
        if ends:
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
        if self.num_particles not in (prior.num_particles, WQL.num_particles):
            raise ValueError(
                f"num_particles is {self.num_particles}, but the prior has {prior.num_particles}"
            )
        if prior._weights is not None and not checks.is_traced(prior._weights):
            rows = np.reshape(np.asarray(prior._weights), (-1, prior.num_particles))
            if np.ptp(rows, axis=0).max() > checks.SUM_TOLERANCE:
                raise ValueError("every pair's prior must have the same particle weights")

    def _check_step_size(self) -> None:
        checks.check_number("step_size_power", self.step_size_power, 0, math.inf, "[)")
        if self.step_size is None:
            return
        if checks.is_traced(self.step_size_power) or self.step_size_power != WQL.step_size_power:
            raise ValueError("give either step_size or step_size_power, not both")
        if not callable(self.step_size):
            checks.check_number("step_size", self.step_size, 0, 1, "(]")
        elif jax.tree_util.all_leaves([self.step_size]):
            raise ValueError(
                "step_size is a bare function, which results cannot record; use "
                "wq.schedules.Polynomial, or a @wq.frozen class with a __call__(self, visits)"
            )
