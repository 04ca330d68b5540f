"""A task's transitions, rewards and start states, as plain checked arrays.

The readers in `io` and the built-in tasks list their `Outcomes` and call `build_dynamics`.
`model.build_mdp` then adds a discount, a horizon and a name to make a `FiniteMDP`.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from wqljax.mdps.validation import (
    Names,
    action_mask,
    check_outcome_values,
    probability_sums,
    start_probabilities,
    terminal_states,
)

# The limit for built-in tasks, which take a few seconds to build at this size.
MAX_STATES = 250_000

# Next state, probability, reward.
Outcome = tuple[int, float, float]


class Outcomes(NamedTuple):
    """Parallel arrays with one entry for each possible outcome of each state-action pair."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminates: np.ndarray


class Dynamics(NamedTuple):
    """The arrays of a `FiniteMDP`, which describes each of them."""

    outcomes: Outcomes
    reward_std: np.ndarray | None
    initial: np.ndarray
    terminal: np.ndarray
    available: np.ndarray
    names: Names

    def digest(self) -> str:
        """The SHA-256 by which stored results recognise the task."""
        digest = hashlib.sha256()
        for array in (self.initial, *self.outcomes):
            digest.update(array.astype("<f8").tobytes())
        # Noise and names count only when present, so that older results keep their digests.
        if self.reward_std is not None:
            digest.update(b"reward_std" + self.reward_std.astype("<f8").tobytes())
        if any(self.names):
            digest.update(json.dumps(self.names).encode())
        return digest.hexdigest()


def build_dynamics(
    outcomes: Outcomes,
    shape: tuple[int, int],
    *,
    initial: Any = 0,
    terminal: Any = None,
    available: Any = None,
    reward_std: Any = None,
    state_names: Any = None,
    action_names: Any = None,
) -> Dynamics:
    """Check the outcomes, sort them, and normalise each pair's probabilities.

    `shape` holds the numbers of states and of actions. The outcomes of illegal actions are dropped
    without being checked. `reward_std` is one number, or one for each outcome. The other arguments
    are those of `FiniteMDP.from_arrays`.
    """
    num_states, num_actions = shape
    names = Names.checked(state_names, action_names, shape)
    terminal = terminal_states(terminal, num_states)
    legal = action_mask(available, terminal, num_actions, names)
    required = legal & ~terminal[:, None]
    pairs = outcomes.state * num_actions + outcomes.action
    probabilities = np.where(legal.ravel()[pairs], outcomes.probability, 0)
    sums = probability_sums(pairs, probabilities, required, names)

    kept = (probabilities > 0) & required.ravel()[pairs]
    given = Outcomes(*(column[kept] for column in outcomes))
    given = given._replace(probability=given.probability / sums[pairs[kept]])
    stds = np.broadcast_to(0.0 if reward_std is None else reward_std, kept.shape)[kept]
    check_outcome_values(pairs[kept], given.reward, stds, num_actions, names)

    # An episode may start in a terminal state. So that state needs a legal action, and each of its
    # actions is a self-loop that terminates with reward 0.
    available = legal | (legal.sum(axis=1, keepdims=True) == 0)
    state, action = np.nonzero(available & terminal[:, None])
    ones = np.ones(len(state))
    loops = Outcomes(state, action, state, ones, 0 * ones, ones.astype(bool))

    merged = Outcomes(*(np.concatenate(columns) for columns in zip(given, loops, strict=True)))
    order = np.lexsort((merged.next_state, merged.action, merged.state))
    return Dynamics(
        outcomes=Outcomes(*(column[order] for column in merged)),
        reward_std=np.concatenate([stds, loops.reward])[order] if stds.any() else None,
        initial=start_probabilities(initial, num_states, names),
        terminal=terminal,
        available=available,
        names=names,
    )


def tabulate(
    outcomes_of: Callable[[int, int], Iterable[Outcome]],
    num_states: int,
    num_actions: int,
    *,
    terminal: np.ndarray | None = None,
    **options: Any,
) -> Dynamics:
    """Build the dynamics that `outcomes_of(state, action)` lists. Equal outcomes are merged."""
    terminal = terminal_states(terminal, num_states)
    merged: dict[tuple[int, int, int, float], float] = defaultdict(float)
    for state, action in np.ndindex(num_states, num_actions):
        for next_state, probability, reward in outcomes_of(state, action):
            merged[state, action, next_state, reward] += probability
    columns = np.array(list(merged), dtype=np.float64).T
    states, actions, next_states = columns[:3].astype(np.int64)
    probabilities, rewards = np.array(list(merged.values())), columns[3]
    outcomes = Outcomes(states, actions, next_states, probabilities, rewards, terminal[next_states])
    return build_dynamics(outcomes, (num_states, num_actions), terminal=terminal, **options)


def distances(graph: scipy.sparse.sparray, sources: np.ndarray) -> np.ndarray:
    """The fewest steps in the [S, S] `graph` from any of `sources` to each state, or inf."""
    return scipy.sparse.csgraph.dijkstra(graph, indices=sources, unweighted=True, min_only=True)
