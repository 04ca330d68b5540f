"""Exact undiscounted episode returns of many policies at once."""

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

from wqljax.mdps.graphs import reachable
from wqljax.mdps.model import FiniteMDP

# Policies are evaluated in groups of about this many outcomes, which stay in the CPU's cache.
_GROUP_OUTCOMES = 200_000
_STEPS_BETWEEN_CHECKS = 64
# In steps. The return of a longer episode is lost in rounding.
_LONGEST_EPISODE = 1e14


def policy_chain(mdp: FiniteMDP, policies: np.ndarray) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """The Markov chains of [N, S, A] policies as one block-diagonal matrix, and their rewards."""
    outcomes = mdp._outcomes
    chances = policies[:, outcomes.state, outcomes.action] * outcomes.probability
    policy, outcome = np.nonzero(chances * ~outcomes.terminates)
    offset, size = policy * mdp.num_states, len(policies) * mdp.num_states
    where = (offset + outcomes.state[outcome], offset + outcomes.next_state[outcome])
    chain = scipy.sparse.csr_array((chances[policy, outcome], where), shape=(size, size))
    return chain, (policies * mdp._expected_rewards).sum(axis=2).ravel()


def episode_returns(mdp: FiniteMDP, policies: np.ndarray) -> np.ndarray:
    """[N] expected returns of [N, S, A] policies."""
    if mdp.horizon is None:
        return np.array([_return_until_termination(mdp, policy) for policy in policies])
    group = max(1, _GROUP_OUTCOMES // len(mdp._pairs))
    groups = np.split(policies, range(group, len(policies), group))
    return np.concatenate([_returns_within(mdp, mdp.horizon, part) for part in groups])


def greedy_returns(mdp: FiniteMDP, is_best: np.ndarray) -> np.ndarray:
    """Returns of the policies that pick evenly among the actions marked in [..., S, A]."""
    shape = is_best.shape[-2:]
    rows = np.packbits(is_best.reshape(-1, shape[0] * shape[1]), axis=1)
    # Runs settle on few policies, so each distinct one is evaluated once.
    # As one string of bytes: `axis=0` would make a field of every column.
    strings = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}").ravel()
    _, first, which = np.unique(strings, return_index=True, return_inverse=True)
    distinct = is_best.reshape(-1, *shape)[first]
    choices = distinct.sum(axis=2, keepdims=True)
    returns = episode_returns(mdp, distinct / np.maximum(choices, 1))
    # A state has no best action only when the agent's values are NaN.
    returns[(choices == 0).any(axis=(1, 2))] = np.nan
    return returns[which].reshape(is_best.shape[:-2])


def _returns_within(mdp: FiniteMDP, horizon: int, policies: np.ndarray) -> np.ndarray:
    chain, rewards = policy_chain(mdp, policies)
    to_come = np.zeros_like(rewards)
    for step in range(horizon):
        previous, to_come = to_come, rewards + chain @ to_come
        if step % _STEPS_BETWEEN_CHECKS == 0 and np.array_equal(previous, to_come):
            break
    return (to_come.reshape(len(policies), -1) * mdp.initial).sum(axis=1)


def _return_until_termination(mdp: FiniteMDP, policy: np.ndarray) -> float:
    chain, rewards = policy_chain(mdp, policy[None])
    outcomes = mdp._outcomes
    endings = outcomes.terminates & (policy[outcomes.state, outcomes.action] > 0)
    visited = reachable(chain, np.flatnonzero(mdp.initial))
    if not reachable(chain.T, np.unique(outcomes.state[endings]))[visited].all():
        return np.nan
    chain, rewards = chain[visited][:, visited], rewards[visited]
    try:
        to_come, lengths = chain_values(chain, rewards, np.ones_like(rewards))
    except RuntimeError:
        return np.nan
    if lengths is not None and not ((lengths > 0) & (lengths < _LONGEST_EPISODE)).all():
        return np.nan
    return float(mdp.initial[visited] @ to_come)


# MERGED: Solve v = rewards + chain @ v, by the method that suits the chain's shape.

# Past this many states the LU factors of a well-connected task are dense and slow.
DIRECT_SOLVE_LIMIT = 1_000


def chain_values(
    chain: scipy.sparse.csr_array, rewards: np.ndarray, other_rewards: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """The values, and those of `other_rewards` if LU factors make them cheap.

    Raises RuntimeError if the chain leaks too little for float64 to tell.
    """
    system = scipy.sparse.eye_array(len(rewards), format="csr") - chain
    if len(rewards) > DIRECT_SOLVE_LIMIT and not _is_narrow(system):
        v = _solve_iteratively(system, rewards)
        if v is not None:
            return v, None
    # The diagonal dominates, so no pivoting is needed. Without it, the tiny values of states far
    # from any reward keep their precision beside large ones.
    factors = scipy.sparse.linalg.splu(system.tocsc(), diag_pivot_thresh=0)
    return factors.solve(rewards), factors.solve(other_rewards)


def _is_narrow(system: scipy.sparse.csr_array) -> bool:
    """Whether it is like a corridor or a plane grid, where LU is cheap and iteration slow."""
    place = np.argsort(scipy.sparse.csgraph.reverse_cuthill_mckee(abs(system)))
    rows, columns = system.nonzero()
    return np.abs(place[rows] - place[columns]).max(initial=0) <= 3 * len(place) ** 0.5


def _solve_iteratively(system: scipy.sparse.csr_array, rewards: np.ndarray) -> np.ndarray | None:
    """None only if progress stalls, since the LU factors may well not fit in memory."""
    v, before = np.zeros_like(rewards), np.inf
    while True:
        residual = rewards - system @ v
        error = np.abs(residual).max()
        if error <= 1e-14 * np.abs(v).max():
            return v
        length = error * np.linalg.norm(residual / error)
        if not length < before / 2:
            return None
        # BiCGSTAB is quicker, but breaks down when few states pay.
        step, _ = scipy.sparse.linalg.lgmres(system, residual / error, rtol=1e-6, maxiter=15)
        v, before = v + error * step, length
