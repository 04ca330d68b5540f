"""The optimal policy of a finite task, and the exact values of any policy, in float64."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
import scipy.sparse

from wqljax.mdps.dynamics import distances
from wqljax.mdps.model import FiniteMDP, check_task
from wqljax.mdps.returns import DIRECT_SOLVE_LIMIT, chain_values, episode_returns, policy_chain
from wqljax.mdps.validation import check_policy_is_legal, policy_probabilities

# Two values are tied if they differ by this fraction of the terms that were summed to get them.
_TIE_TOLERANCE = 1e-12
# The sweeps of value iteration between two policy evaluations, and between two checks for a
# stable policy on a large task.
_SWEEPS_PER_ROUND, _SWEEPS_PER_CHECK = 200, 20


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Solution:
    """A policy and its exact values.

    Attributes:
        q: [S, A] discounted action values; -inf for an illegal action.
        v: [S] discounted state values.
        policy: from `solve`, [S] actions; from `evaluate_policy`, [S, A] probabilities.
        start_value: `v` averaged over the start states.
        episode_return: the expected undiscounted return of an episode. NaN if the task has no
            horizon and an episode may never end, or lasts too long (1e14 steps) for float64.
    """

    q: np.ndarray
    v: np.ndarray
    policy: np.ndarray
    start_value: float
    episode_return: float


def solve(mdp: FiniteMDP) -> Solution:
    """The optimal policy and values under the task's discount. Ties go to the first action.

    This is policy iteration, with sweeps of value iteration between its rounds. Above 1,000 states,
    values that differ by less than 1e-12 of the largest may count as tied.

    >>> import wqljax as wq
    >>> round(wq.solve(wq.mdps.chain()).start_value, 4)
    354.7681
    """
    check_task(mdp)
    states, rewards = np.arange(mdp.num_states), mdp._expected_rewards
    q, tolerance = mask_illegal(mdp, rewards), np.zeros_like(rewards)
    sweep, actions = _ValueIteration(mdp), q.argmax(axis=1)
    tried: set[bytes] = set()
    while True:
        # In a long corridor, policy iteration alone would improve only one state in each round.
        if mdp.num_states <= DIRECT_SOLVE_LIMIT:
            actions = _improved(actions, sweep(q, _SWEEPS_PER_ROUND), tolerance)
        else:
            actions = _next_policy(mdp, sweep, q, actions, is_first=not tried)

        v, scale = _discounted_values(mdp, _one_hot(mdp, actions))
        q = mask_illegal(mdp, _backup(mdp, rewards, v))
        tolerance = _TIE_TOLERANCE * _backup(mdp, np.abs(rewards), scale) + np.finfo(float).tiny
        is_best = _is_best(q, tolerance)
        # Rounding could make two equally good policies alternate, so a repeat ends the search.
        digest = hashlib.sha256(actions.tobytes()).digest()
        if is_best[states, actions].all() or digest in tried:
            break
        tried.add(digest)

    actions = is_best.argmax(axis=1)
    return _solution(mdp, q, q.max(axis=1), actions, _one_hot(mdp, actions))


def evaluate_policy(mdp: FiniteMDP, policy: Any) -> Solution:
    """The exact values of a policy, given as [S] actions or [S, A] probabilities."""
    check_task(mdp)
    probabilities = policy_probabilities(policy, mdp.num_states, mdp.num_actions)
    check_policy_is_legal(probabilities, mdp.available, mdp._names)
    v, _ = _discounted_values(mdp, probabilities)
    q = mask_illegal(mdp, _backup(mdp, mdp._expected_rewards, v))
    return _solution(mdp, q, v, probabilities, probabilities)


def uniform_return(mdp: FiniteMDP) -> float:
    """The expected episode return of the policy that picks uniformly among the legal actions."""
    uniform = (mdp.available / mdp.available.sum(axis=1, keepdims=True))[None]
    if mdp.horizon is None or mdp.num_states > min(mdp.horizon // 10, DIRECT_SOLVE_LIMIT):
        return float(episode_returns(mdp, uniform)[0])
    # A random walk converges slowly, so over a long horizon repeated squaring is much faster.
    chain, rewards = policy_chain(mdp, uniform)
    step = np.block([[chain.toarray(), rewards[:, None]], [np.zeros(mdp.num_states), 1]])
    return float(mdp.initial @ np.linalg.matrix_power(step, mdp.horizon)[:-1, -1])


def mask_illegal(mdp: FiniteMDP, values: np.ndarray) -> np.ndarray:
    """[S, A] `values` with -inf for the illegal actions, so that no maximum picks one."""
    return np.where(mdp.available, values, -np.inf)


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


class _ValueIteration:
    """Sweeps of value iteration, on [A, S] arrays since NumPy reduces a short last axis slowly."""

    def __init__(self, mdp: FiniteMDP) -> None:
        by_action = np.arange(mdp.num_states * mdp.num_actions).reshape(mdp.num_states, -1).T
        self._continuation = mdp._continuation[by_action.ravel()]
        self._rewards = mask_illegal(mdp, mdp._expected_rewards).T.copy()
        self._discount = mdp.discount

    def __call__(self, q: np.ndarray, sweeps: int) -> np.ndarray:
        """The [S, A] action values after this many sweeps."""
        q = q.T
        for _ in range(sweeps):
            q = (self._continuation @ q.max(axis=0)).reshape(q.shape)
            q *= self._discount
            q += self._rewards
        return q.T


def _next_policy(
    mdp: FiniteMDP, sweep: _ValueIteration, q: np.ndarray, actions: np.ndarray, *, is_first: bool
) -> np.ndarray:
    """The next policy to evaluate on a large task, where sweeps stop as soon as it is stable."""
    choices = mdp.available.sum(axis=1)
    for _ in range(_SWEEPS_PER_ROUND // _SWEEPS_PER_CHECK):
        q = sweep(q, _SWEEPS_PER_CHECK)
        tolerance = _TIE_TOLERANCE * np.abs(q).max(where=mdp.available, initial=0)
        before, actions = actions, _improved(actions, q, tolerance)
        is_decided = _is_best(q, tolerance).sum(axis=1) < choices
        if is_first and 0 < is_decided.mean() < 0.5:
            # No reward has propagated to most states yet. If their actions lead to the states that
            # it has reached, one policy evaluation propagates it to all of them.
            return np.where(is_decided, actions, _actions_toward(mdp, is_decided))
        if np.array_equal(before, actions):
            break
    return actions


def _actions_toward(mdp: FiniteMDP, targets: np.ndarray) -> np.ndarray:
    """[S] actions that lead toward the nearest state that `targets` marks."""
    outcomes, size = mdp._outcomes, mdp.num_states
    backwards = scipy.sparse.csr_array(
        (outcomes.probability, (outcomes.next_state, outcomes.state)), shape=(size, size)
    )
    steps = distances(backwards, np.flatnonzero(targets))
    expected_steps = mdp._expected(np.minimum(steps, size)[outcomes.next_state])
    return mask_illegal(mdp, -expected_steps).argmax(axis=1)


def _improved(actions: np.ndarray, q: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """The greedy actions under `q`. A current action that is tied for best is kept."""
    return np.where(_is_best(q, tolerance)[np.arange(len(q)), actions], actions, q.argmax(axis=1))


def _one_hot(mdp: FiniteMDP, actions: np.ndarray) -> np.ndarray:
    return (actions[:, None] == np.arange(mdp.num_actions)).astype(np.float64)


def _is_best(q: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    return q + tolerance >= (q - tolerance).max(axis=1, keepdims=True)


def _backup(mdp: FiniteMDP, rewards: np.ndarray, v: np.ndarray) -> np.ndarray:
    return rewards + mdp.discount * (mdp._continuation @ v).reshape(rewards.shape)


def _discounted_values(mdp: FiniteMDP, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A policy's state values, and for each the magnitude that its rounding error scales with."""
    chain, rewards = policy_chain(mdp, probabilities[None])
    v, scale = chain_values(mdp.discount * chain, rewards, np.abs(rewards))
    if scale is None or mdp.num_states > DIRECT_SOLVE_LIMIT:
        # With a scale for each state, a long corridor would need rounds for values like 1e-300.
        scale = np.full_like(v, np.abs(v if scale is None else scale).max())
    return v, scale
