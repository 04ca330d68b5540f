"""What a task is, in a few lines in which a mistyped name shows."""

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from wqljax.cli.words import plain
from wqljax.mdps.model import FiniteMDP

_MOST_NAMED = 20


def sizes(mdp: FiniteMDP) -> str:
    horizon = "no horizon" if mdp.horizon is None else f"horizon {mdp.horizon}"
    return f"{mdp.num_states} states, {mdp.num_actions} actions, discount {mdp.discount}, {horizon}"


def notable_states(mdp: FiniteMDP, *, in_full: bool = False) -> list[str]:
    """A line for each kind. Numbers would show no typo, so a task without names has none."""
    if mdp.state_names is None:
        return []
    kinds = {"Start": mdp.initial > 0, "Terminal": mdp.terminal, "Never reached": ~_reached(mdp)}
    lines = []
    for kind, chosen in kinds.items():
        names = [mdp.state_names[state] for state in np.flatnonzero(chosen)]
        if len(names) > _MOST_NAMED and not in_full:
            names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED:,} more"]
        if names:
            lines.append(plain(f"{kind}: {', '.join(names)}"))
    return lines


def _reached(mdp: FiniteMDP) -> np.ndarray:
    outcomes, going = mdp._outcomes, ~mdp._outcomes.terminates
    edges = outcomes.state[going], outcomes.next_state[going]
    graph = scipy.sparse.csr_matrix((np.ones(going.sum()), edges), shape=(mdp.num_states,) * 2)
    starts = np.flatnonzero(mdp.initial)
    steps = scipy.sparse.csgraph.dijkstra(graph, indices=starts, unweighted=True, min_only=True)
    reached = np.isfinite(steps)
    reached[outcomes.next_state[reached[outcomes.state]]] = True
    return reached
