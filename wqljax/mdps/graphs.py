"""Where a task's transitions can lead."""

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph


def reachable(graph: scipy.sparse.sparray, sources: np.ndarray) -> np.ndarray:
    steps = scipy.sparse.csgraph.dijkstra(graph, indices=sources, unweighted=True, min_only=True)
    return np.isfinite(steps)
