"""The states among which a mistyped name shows."""

from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from wqljax.mdps.graphs import reachable

if TYPE_CHECKING:
    from wqljax.mdps.model import FiniteMDP

_MOST_LISTED = 20


def landmarks(mdp: "FiniteMDP") -> dict[str, list[str]]:
    """The names of each kind of state that the task has. Numbers would show no typo."""
    if (names := mdp.state_names) is None:
        return {}
    kinds = {"start": mdp.initial > 0, "terminal": mdp.terminal, "never_reached": ~_reached(mdp)}
    return {kind: [names[s] for s in np.flatnonzero(x)] for kind, x in kinds.items() if x.any()}


def first_few(words: list[str]) -> list[str]:
    rest = len(words) - _MOST_LISTED
    return [*words[:_MOST_LISTED], f"and {rest:,} more"] if rest > 0 else words


def _reached(mdp: "FiniteMDP") -> np.ndarray:
    outcomes, going = mdp._outcomes, ~mdp._outcomes.terminates
    edges = outcomes.state[going], outcomes.next_state[going]
    graph = scipy.sparse.csr_matrix((np.ones(going.sum()), edges), shape=(mdp.num_states,) * 2)
    reached = reachable(graph, np.flatnonzero(mdp.initial))
    reached[outcomes.next_state[reached[outcomes.state]]] = True
    return reached
