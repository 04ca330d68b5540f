"""MushroomRL's ε-greedy Q-learning, the library that the paper's authors built on."""

from collections.abc import Callable

import numpy as np
from mushroom_rl.algorithms.value import QLearning
from mushroom_rl.core import Core
from mushroom_rl.environments import FiniteMDP
from mushroom_rl.policy import EpsGreedy
from mushroom_rl.utils.parameters import Parameter

from wqljax.mdps.tasks.paper import PaperTask


def prepare(paper: PaperTask) -> Callable[[int, int], float]:
    """A function of (runs, steps) that returns the last run's highest Q-value."""
    mdp = paper.build()
    transitions, _ = mdp.to_arrays()
    rewards = np.zeros_like(transitions)
    rewards[mdp._outcomes[:3]] = mdp._outcomes.reward
    # MushroomRL knows a terminal state by its all-zero rows.
    transitions[mdp.terminal] = 0
    task = FiniteMDP(transitions, rewards, mdp.initial, mdp.discount, mdp.horizon)

    def run(runs: int, steps: int) -> float:
        for _ in range(runs):
            agent = QLearning(task.info, EpsGreedy(Parameter(0.1)), Parameter(0.1))
            Core(agent, task).learn(n_steps=steps, n_steps_per_fit=1, quiet=True)
        return float(agent.Q.table.max())

    return run
