"""The three policies as a table of posteriors uses them: to act, and to value a state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.barycenters import v_posterior
from wqljax.core.policies import (
    greedy_policy,
    leader_and_runner_up,
    posterior_policy,
    random_argmax,
    sole_best,
)
from wqljax.core.posterior import Posterior
from wqljax.core.win_probability import winning_range
from wqljax.indexing import entry
from wqljax.tabular.posterior_table import PosteriorTable
from wqljax.tabular.protocol import Transition

EXPLORATIONS = ("optimistic", "posterior")
ESTIMATORS = ("mean", *EXPLORATIONS)


def explore(key: Array, q: Posterior, exploration: str, delta: Any, mask: Any) -> Array:
    """An action drawn from that policy over one state's posteriors."""
    if exploration == "optimistic":
        return random_argmax(key, q.upper_bound(delta), mask)
    draw_key, tie_key = jax.random.split(key)
    return random_argmax(tie_key, q.sample(draw_key), mask)


def state_value(
    table: PosteriorTable, transition: Transition, estimator: str, delta: Any
) -> Posterior:
    """The V-posterior, under that policy, of the state that was reached."""
    reached, mask = transition.next_observation, transition.next_mask
    q = table.in_full(reached)
    if estimator == "posterior":
        lowest, highest = winning_range(q)
        leader, runner_up = leader_and_runner_up(highest, mask)
        leader = jnp.where(entry(lowest, leader) > runner_up, leader, -1)
    else:
        highest = q.mean if estimator == "mean" else q.upper_bound(delta)
        leader = sole_best(highest, mask)

    def shared() -> Posterior:
        if estimator == "posterior":
            return v_posterior(table.get(reached), posterior_policy(table.in_full(reached), mask))
        return v_posterior(table.get(reached), greedy_policy(highest, mask))

    # A barycenter with all of its weight on one posterior is that posterior.
    alone = jax.tree.map(lambda row: entry(row, leader), table.get(reached))
    return lax.cond(leader < 0, shared, lambda: alone)
