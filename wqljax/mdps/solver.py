"""Exact values of a finite task, in float64."""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.returns import episode_returns, policy_chain
from wqljax.mdps.validation import policy_probabilities

# Values this close, relative to the largest, differ by rounding alone.
_TIE_TOLERANCE = 1e-12
# Past this many states the LU factors of a well-connected task are dense and slow.
_DIRECT_SOLVE_LIMIT = 1_000
_WARM_START_SWEEPS = 200


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Solution:
    """A policy and its exact values.

    Attributes:
        q: [S, A] discounted action values.
        v: [S] discounted state values.
        policy: from `solve`, [S] actions; from `evaluate_policy`, [S, A] probabilities.
        start_value: `v` averaged over the start states.
        episode_return: the expected undiscounted return of an episode. NaN if the task has no
            horizon and an episode may never end.
    """

    q: np.ndarray
    v: np.ndarray
    policy: np.ndarray
    start_value: float
    episode_return: float


def solve(mdp: FiniteMDP) -> Solution:
    """The discounted-optimal policy and values, by policy iteration. Ties go to the first action.

    >>> import wqljax as wq
    >>> round(wq.solve(wq.mdps.chain()).start_value, 4)
    354.7681
    """
    # Cheap sweeps carry values down long corridors, where policy iteration gains a state a round.
    q = mdp._expected_rewards
    for _ in range(_WARM_START_SWEEPS):
        q = _backup(mdp, q.max(axis=1))

    states, one_hot = np.arange(mdp.num_states), np.eye(mdp.num_actions)
    actions, tried = q.argmax(axis=1), set()
    # Rounding could make two equally good policies take turns, so any repeat ends the search.
    while actions.tobytes() not in tried:
        tried.add(actions.tobytes())
        v = _discounted_values(mdp, one_hot[actions])
        q = _backup(mdp, v)
        slack = _TIE_TOLERANCE * np.abs(v).max()
        is_best = q >= q.max(axis=1, keepdims=True) - slack
        actions = np.where(is_best[states, actions], actions, q.argmax(axis=1))

    actions = is_best.argmax(axis=1)
    return _solution(mdp, q, q.max(axis=1), actions, one_hot[actions])


def evaluate_policy(mdp: FiniteMDP, policy: Any) -> Solution:
    """The exact values of a policy, given as [S] actions or [S, A] probabilities."""
    probabilities = policy_probabilities(policy, mdp.num_states, mdp.num_actions)
    v = _discounted_values(mdp, probabilities)
    return _solution(mdp, _backup(mdp, v), v, probabilities, probabilities)


def uniform_return(mdp: FiniteMDP) -> float:
    """The episode return of the policy that picks every action equally often."""
    uniform = np.full((1, mdp.num_states, mdp.num_actions), 1 / mdp.num_actions)
    if mdp.horizon is None or mdp.num_states > min(mdp.horizon // 10, _DIRECT_SOLVE_LIMIT):
        return float(episode_returns(mdp, uniform)[0])
    # A random walk is slow to settle, so over a long horizon repeated squaring is far quicker.
    chain, rewards = policy_chain(mdp, uniform)
    step = np.block([[chain.toarray(), rewards[:, None]], [np.zeros(mdp.num_states), 1]])
    return float(mdp.initial @ np.linalg.matrix_power(step, mdp.horizon)[:-1, -1])


def _solution(
    mdp: FiniteMDP, q: np.ndarray, v: np.ndarray, policy: np.ndarray, probabilities: np.ndarray
) -> Solution:
    return Solution(
        q=q,
        v=v,
        policy=policy,
        start_value=float(mdp.initial @ v),
        episode_return=float(episode_returns(mdp, probabilities[None])[0]),
    )


def _backup(mdp: FiniteMDP, v: np.ndarray) -> np.ndarray:
    rewards = mdp._expected_rewards
    return rewards + mdp.discount * (mdp._continuation @ v).reshape(rewards.shape)


def _discounted_values(mdp: FiniteMDP, probabilities: np.ndarray) -> np.ndarray:
    chain, rewards = policy_chain(mdp, probabilities[None])
    system = scipy.sparse.eye_array(mdp.num_states, format="csr") - mdp.discount * chain
    if mdp.num_states > _DIRECT_SOLVE_LIMIT:
        v, _ = scipy.sparse.linalg.bicgstab(system, rewards, rtol=1e-15, maxiter=500)
        if np.abs(system @ v - rewards).max() <= 1e-14 * np.abs(v).max():
            return v
    return scipy.sparse.linalg.spsolve(system.tocsc(), rewards)
