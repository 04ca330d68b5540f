"""Modified Wasserstein Q-Learning, the form that the paper's theorems are about."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from wqljax import checks
from wqljax.core.gaussian import Gaussian, ndtri
from wqljax.core.policies import greedy_policy, random_argmax
from wqljax.core.wtd import barycenter, mwtd_update
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import entry, frozen, with_entry
from wqljax.tabular.agents.base import (
    BuiltInAgent,
    check_r_max,
    count_visit,
    reward_top_and_span,
    theory_counts,
)
from wqljax.tabular.protocol import Transition

# Visit counts end here, and a bound that holds for a run holds for any shorter one.
_LONGEST_RUN = 2.0**32


class MWQLState(NamedTuple):
    # [S, A, 3]: the mean, the total std and the inner std.
    table: Array
    visits: Array
    discount: Array
    q_max: Array
    bonus_std: Array


@frozen
class MWQL(BuiltInAgent):
    """Gaussian, optimistic WQL under the MWTD update, with the constants of the PAC analysis.

    Attributes:
        delta: the upper bounds hold throughout with probability at least 1 - delta, unless rewards
            are random and the discount is near 0, where the bonus vanishes.
        bonus_scale: multiplies the bonus. 1 is the theory, which is too cautious to learn in any
            practical run; below it the guarantee is gone.
        r_max: the highest reward; by default the task's.
        run_length: the T in the bonus. A sweep puts its own steps; elsewhere it defaults to 2³².

    >>> import wqljax as wq
    >>> results = wq.sweep(wq.MWQL(bonus_scale=1e-3), wq.mdps.chain(), steps=2_000)
    >>> results.regret.shape
    (1, 2)
    """

    delta: float = 0.1
    bonus_scale: float = 1.0
    r_max: float | None = None
    run_length: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # From 0.5 on, the quantile is no upper bound.
        checks.check_number("delta", self.delta, 0, 0.5, "()")
        checks.check_number("bonus_scale", self.bonus_scale, 0, math.inf, "[)")
        check_r_max(self.r_max)
        if self.run_length is not None:
            checks.check_number("run_length", self.run_length, 1, math.inf, "[)")

    def for_run_length(self, steps: int) -> "MWQL":
        """The agent that a sweep of `steps` runs."""
        return self if self.run_length else dataclasses.replace(self, run_length=steps)

    def init(self, key: Array, spec: TaskSpec) -> MWQLState:
        """Every pair starts at the highest value, with the bonus in full."""
        shape, discount = (spec.num_states, spec.num_actions), spec.discount
        q_max, q_span = (x / (1 - discount) for x in reward_top_and_span(spec, self.r_max))
        a, _ = theory_counts(jnp.ones(()), discount)
        steps = _LONGEST_RUN if self.run_length is None else self.run_length
        logarithm = math.log(math.prod(shape)) + jnp.log(steps) - jnp.log(self.delta)
        bonus_std = self.bonus_scale * discount * q_span * jnp.sqrt(a * logarithm) / self._z
        return MWQLState(
            jnp.broadcast_to(jnp.array([q_max, bonus_std, 0], float), (*shape, 3)),
            jnp.zeros(shape, jnp.uint32),
            *(jnp.asarray(x, float) for x in (discount, q_max, bonus_std)),
        )

    def q_values(self, state: MWQLState) -> Array:
        """[S, A] posterior means."""
        return self.posteriors(state).mean

    def posteriors(self, state: MWQLState) -> Gaussian:
        """[S, A] Q-posteriors, the bonus included."""
        return _total(state.table)

    @property
    def _z(self) -> Array:
        return -ndtri(self.delta)

    def _act(self, key: Array, state: MWQLState, observation: Any, mask: Any) -> Array:
        q = _total(entry(state.table, observation))
        return random_argmax(key, q.upper_bound(self.delta), mask)

    def _update(self, key: Array, state: MWQLState, transition: Transition) -> MWQLState:
        pair = (transition.observation, transition.action)
        visits, count = count_visit(state.visits, *pair)
        a, shifted_count = theory_counts(count, state.discount)

        q_next = _total(entry(state.table, transition.next_observation))
        policy = greedy_policy(q_next.upper_bound(self.delta), transition.next_mask)
        # No upper bound that is bootstrapped passes the highest value.
        widest = jnp.maximum(state.q_max - q_next.mean, 0) / self._z
        capped = Gaussian(q_next.mean, jnp.minimum(q_next.std, widest))

        mean, _, inner_std = entry(state.table, *pair)
        inner, total = mwtd_update(
            Gaussian(mean, inner_std),
            barycenter(capped, policy),
            transition.reward,
            jnp.where(transition.terminated, 0, state.discount),
            a / shifted_count,
            Gaussian(0.0, state.bonus_std),
            1 / jnp.sqrt(shifted_count),
        )
        table = with_entry(state.table, jnp.stack([total.mean, total.std, inner.std]), *pair)
        return state._replace(table=table, visits=visits)


def _total(rows: Array) -> Gaussian:
    return Gaussian(rows[..., 0], rows[..., 1])
