"""Exact policy evaluation: the episode returns of many policies, and the linear solves it needs."""

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

from wqljax.mdps.dynamics import distances
from wqljax.mdps.model import FiniteMDP

# Past this many states the LU factors of a well-connected task are dense and slow.
DIRECT_SOLVE_LIMIT = 1_000
# Policies are evaluated in groups of about this many outcomes, which stay in the CPU's cache.
_GROUP_OUTCOMES = 200_000
_STEPS_BETWEEN_CHECKS = 64
# In float64, the return of an episode with more expected steps than this is lost in rounding.
_LONGEST_EPISODE = 1e14


def episode_returns(mdp: FiniteMDP, policies: np.ndarray) -> np.ndarray:
    """The [N] expected undiscounted episode returns of [N, S, A] policies."""
    if mdp.horizon is None:
        return np.array([_return_until_termination(mdp, policy) for policy in policies])
    group = max(1, _GROUP_OUTCOMES // len(mdp._pairs))
    groups = np.split(policies, range(group, len(policies), group))
    return np.concatenate([_truncated_returns(mdp, mdp.horizon, part) for part in groups])


def greedy_returns(mdp: FiniteMDP, is_best: np.ndarray) -> np.ndarray:
    """The episode returns of policies that pick uniformly among the actions in `is_best`.

    `is_best` has shape [..., S, A], and the result has shape [...].
    """
    shape = is_best.shape[-2:]
    rows = np.packbits(is_best.reshape(-1, shape[0] * shape[1]), axis=1)
    # Runs converge to a few policies, so each distinct one is evaluated once. Each is viewed as a
    # byte string, because np.unique with `axis=0` is slow on wide rows.
    strings = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}").ravel()
    _, first, inverse = np.unique(strings, return_index=True, return_inverse=True)
    distinct = is_best.reshape(-1, *shape)[first]
    choices = distinct.sum(axis=2, keepdims=True)
    returns = episode_returns(mdp, distinct / np.maximum(choices, 1))
    # A state has no best action only when the agent's values are NaN.
    returns[(choices == 0).any(axis=(1, 2))] = np.nan
    return returns[inverse].reshape(is_best.shape[:-2])


def policy_chain(mdp: FiniteMDP, policies: np.ndarray) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """The Markov chains of [N, S, A] policies as one block-diagonal matrix, and their rewards."""
    outcomes = mdp._outcomes
    probabilities = policies[:, outcomes.state, outcomes.action] * outcomes.probability
    policy, outcome = np.nonzero(probabilities * ~outcomes.terminates)
    offset, size = policy * mdp.num_states, len(policies) * mdp.num_states
    where = (offset + outcomes.state[outcome], offset + outcomes.next_state[outcome])
    chain = scipy.sparse.csr_array((probabilities[policy, outcome], where), shape=(size, size))
    return chain, (policies * mdp._expected_rewards).sum(axis=2).ravel()


def chain_values(
    chain: scipy.sparse.csr_array, rewards: np.ndarray, other_rewards: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Solve v = rewards + chain @ v, by LU factorisation or by iteration as suits the chain.

    Also returns the values of `other_rewards` if LU factors were computed, since they then cost
    little. Raises RuntimeError if the system is singular in float64.
    """
    system = scipy.sparse.eye_array(len(rewards), format="csr") - chain
    if len(rewards) > DIRECT_SOLVE_LIMIT and not _has_narrow_band(system):
        v = _solve_iteratively(system, rewards)
        if v is not None:
            return v, None
    # The diagonal dominates, so no pivoting is needed. Without pivoting, the tiny values of states
    # far from any reward keep their precision beside large ones.
    factors = scipy.sparse.linalg.splu(system.tocsc(), diag_pivot_thresh=0)
    return factors.solve(rewards), factors.solve(other_rewards)


def _truncated_returns(mdp: FiniteMDP, horizon: int, policies: np.ndarray) -> np.ndarray:
    chain, rewards = policy_chain(mdp, policies)
    returns_to_go = np.zeros_like(rewards)
    for step in range(horizon):
        previous, returns_to_go = returns_to_go, rewards + chain @ returns_to_go
        if step % _STEPS_BETWEEN_CHECKS == 0 and np.array_equal(previous, returns_to_go):
            break
    return (returns_to_go.reshape(len(policies), -1) * mdp.initial).sum(axis=1)


def _return_until_termination(mdp: FiniteMDP, policy: np.ndarray) -> float:
    """The return without a horizon, or NaN if an episode may never end or lasts too long."""
    chain, rewards = policy_chain(mdp, policy[None])
    outcomes = mdp._outcomes
    terminating = outcomes.terminates & (policy[outcomes.state, outcomes.action] > 0)
    visited = np.isfinite(distances(chain, np.flatnonzero(mdp.initial)))
    if np.isinf(distances(chain.T, np.unique(outcomes.state[terminating]))[visited]).any():
        return np.nan
    chain, rewards = chain[visited][:, visited], rewards[visited]
    try:
        returns_to_go, lengths = chain_values(chain, rewards, np.ones_like(rewards))
    except RuntimeError:
        return np.nan
    if lengths is not None and not ((lengths > 0) & (lengths < _LONGEST_EPISODE)).all():
        return np.nan
    return float(mdp.initial[visited] @ returns_to_go)


def _has_narrow_band(system: scipy.sparse.csr_array) -> bool:
    """Whether the matrix is like a corridor's or a grid's, where LU is fast and iteration slow."""
    position = np.argsort(scipy.sparse.csgraph.reverse_cuthill_mckee(abs(system)))
    rows, columns = system.nonzero()
    return np.abs(position[rows] - position[columns]).max(initial=0) <= 3 * len(position) ** 0.5


def _solve_iteratively(system: scipy.sparse.csr_array, rewards: np.ndarray) -> np.ndarray | None:
    """Solve by restarted LGMRES. Give up only if it stalls, since LU may not fit in memory."""
    v, before = np.zeros_like(rewards), np.inf
    while True:
        residual = rewards - system @ v
        error = np.abs(residual).max()
        if error <= 1e-14 * np.abs(v).max():
            return v
        length = error * np.linalg.norm(residual / error)
        if not length < before / 2:
            return None
        # BiCGSTAB is faster, but breaks down when rewards are sparse.
        step, _ = scipy.sparse.linalg.lgmres(system, residual / error, rtol=1e-6, maxiter=15)
        v, before = v + error * step, length
