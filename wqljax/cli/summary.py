"""What a task is, in a few lines."""

import numpy as np

from wqljax.cli.words import plain
from wqljax.mdps.landmarks import first_few, landmarks
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.solver import solve, uniform_return

# With the uniform return this many best returns below, twice the best cost still scores 0.9.
_FAR_BELOW = 10


def sizes(mdp: FiniteMDP) -> str:
    horizon = "no horizon" if mdp.horizon is None else f"horizon {mdp.horizon}"
    return f"{mdp.num_states} states, {mdp.num_actions} actions, discount {mdp.discount}, {horizon}"


def notable_states(mdp: FiniteMDP, *, in_full: bool = False) -> list[str]:
    """A line for each kind. Of a task without names, only the start."""
    if mdp.state_names is None:
        first, *others = np.flatnonzero(mdp.initial)
        return [f"Start: one of {len(others) + 1:,} states" if others else f"Start: {first}"]
    lines = []
    for kind, names in landmarks(mdp).items():
        listed = ", ".join(names if in_full else first_few(names))
        lines.append(plain(f"{kind.replace('_', ' ').capitalize()}: {listed}"))
    return lines


def crowded_scores(mdp: FiniteMDP) -> list[str]:
    """A line if a random walk with no time limit costs so much that any agent scores 1."""
    if mdp.horizon is not None or not (uniform := uniform_return(mdp)) < 0:
        return []
    best = solve(mdp).episode_return
    if not best - uniform > _FAR_BELOW * abs(best):
        return []
    return [
        f"Warning: with no horizon the uniform policy's return is {uniform:,.6g} and the best "
        f"{best:,.6g}, so even a poor agent scores near 1. Give --horizon, or compare by regret"
    ]
