"""The three policies as a table of posteriors uses them: to act, and to value a state."""

from typing import Any

import jax
from jax import Array, lax

from wqljax.core.barycenters import v_posterior
from wqljax.core.policies import greedy_policy, posterior_policy, random_argmax, sole_best
from wqljax.core.posterior import Posterior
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
    observation, mask = transition.next_observation, transition.next_mask
    q = table.get(observation)
    if estimator == "posterior":
        return v_posterior(q, posterior_policy(q, mask))
    scores = q.mean if estimator == "mean" else q.upper_bound(delta)
    winner = sole_best(scores, mask)
    # A barycenter with all of its weight on one posterior is that posterior.
    return lax.cond(
        winner < 0,
        lambda: v_posterior(table.get(observation), greedy_policy(scores, mask)),
        lambda: table.get(observation, winner),
    )
