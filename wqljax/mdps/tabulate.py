"""Build a task from a function that lists each pair's outcomes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from wqljax.mdps.model import FiniteMDP, Outcomes, build_mdp

# Next state, probability, reward.
Outcome = tuple[int, float, float]

# Building a task takes some seconds at this size.
LARGEST_TASK = 250_000


def tabulate(
    origin: str,
    outcomes: Callable[[int, int], Iterable[Outcome]],
    num_states: int,
    num_actions: int,
    discount: float,
    horizon: int | None,
    initial: Any = 0,
    terminal: np.ndarray | None = None,
    *,
    state_names: list[str] | None = None,
    action_names: list[str] | None = None,
) -> FiniteMDP:
    """The task is named after `origin`, the call that builds it. Equal outcomes are merged."""
    terminal = np.zeros(num_states, bool) if terminal is None else terminal
    chances: dict[tuple[int, int, int, float], float] = defaultdict(float)
    for state, action in np.ndindex(num_states, num_actions):
        for target, probability, reward in outcomes(state, action):
            chances[state, action, target, reward] += probability
    columns = np.array(list(chances), dtype=np.float64).T
    states, actions, targets = columns[:3].astype(np.int64)
    probabilities = np.array(list(chances.values()))
    return build_mdp(
        Outcomes(states, actions, targets, probabilities, columns[3], terminal[targets]),
        num_actions=num_actions,
        initial=initial,
        terminal=terminal,
        discount=discount,
        horizon=horizon,
        name=origin.partition("(")[0],
        origin=origin,
        state_names=state_names,
        action_names=action_names,
    )
