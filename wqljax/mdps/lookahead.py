"""Good guesses at the best policy, which spare policy iteration most of its rounds."""

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from wqljax.mdps.model import FiniteMDP


def offered(mdp: FiniteMDP, values: np.ndarray) -> np.ndarray:
    """[S, A] values, with -inf for the pairs that are not on offer, so that no maximum is one."""
    return np.where(mdp.available, values, -np.inf)


class Sweeper:
    """Value iteration, with actions on the first axis: NumPy reduces a short last one slowly."""

    def __init__(self, mdp: FiniteMDP) -> None:
        by_action = np.arange(mdp.num_states * mdp.num_actions).reshape(mdp.num_states, -1).T
        self._continuation = mdp._continuation[by_action.ravel()]
        self._rewards, self._discount = offered(mdp, mdp._expected_rewards).T.copy(), mdp.discount

    def __call__(self, q: np.ndarray, sweeps: int) -> np.ndarray:
        """[S, A] values after that many backups."""
        q = q.T
        for _ in range(sweeps):
            q = (self._continuation @ q.max(axis=0)).reshape(q.shape)
            q *= self._discount
            q += self._rewards
        return q.T


def toward(mdp: FiniteMDP, targets: np.ndarray) -> np.ndarray:
    """[S] actions that head for the nearest of the states that `targets` marks."""
    outcomes, size = mdp._outcomes, mdp.num_states
    backwards = scipy.sparse.csr_array(
        (outcomes.probability, (outcomes.next_state, outcomes.state)), shape=(size, size)
    )
    steps = scipy.sparse.csgraph.dijkstra(
        backwards, indices=np.flatnonzero(targets), unweighted=True, min_only=True
    )
    ahead = mdp._expected(np.minimum(steps, size)[outcomes.next_state])
    return offered(mdp, -ahead).argmax(axis=1)
