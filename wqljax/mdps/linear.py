"""Solve v = rewards + chain @ v, by the method that suits the chain's shape."""

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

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
