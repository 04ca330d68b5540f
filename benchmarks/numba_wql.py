"""Optimistic Gaussian WQL as a tight compiled loop on one core: the peer to beat."""

from collections.abc import Callable
from statistics import NormalDist

import numba
import numpy as np

import wqljax as wq
from wqljax.mdps.tasks.paper import PaperTask


def as_arrays(paper: PaperTask) -> tuple:
    mdp = paper.build()
    outcomes, solution = mdp._outcomes, wq.solve(mdp)
    first = np.searchsorted(mdp._pairs, np.arange(mdp.num_states * mdp.num_actions + 1))
    reached = np.concatenate([np.cumsum(p) for p in np.split(outcomes.probability, first[1:-1])])
    reached[first[1:] - 1] = 1
    model = (first, reached, outcomes.next_state, outcomes.reward, outcomes.terminates)
    starts = np.flatnonzero(mdp.initial)
    return (*model, starts, solution.v[:, None] - solution.q, mdp.discount, mdp.horizon)


def prepare(paper: PaperTask) -> Callable[[int, int], float]:
    """A function of (runs, steps) that returns the mean online return."""
    task = as_arrays(paper)
    prior = ((paper.q_min + paper.q_max) / 2, (paper.q_max - paper.q_min) / np.sqrt(12))
    agent = (*prior, NormalDist().inv_cdf(0.9), 0.2)

    def run(runs: int, steps: int) -> float:
        epochs = steps // paper.epoch_steps
        curves = [_run(task, agent, seed, epochs, paper.epoch_steps)[0] for seed in range(runs)]
        return float(np.mean(curves))

    return run


@numba.njit(fastmath=True, error_model="numpy")
def _run(task: tuple, agent: tuple, seed: int, epochs: int, epoch_steps: int) -> np.ndarray:
    first, reached, next_states, rewards, terminates, starts, regrets, discount, horizon = task
    prior_mean, prior_std, z, power = agent
    np.random.seed(seed)
    num_states, num_actions = regrets.shape
    mean = np.full((num_states, num_actions), prior_mean)
    std = np.full((num_states, num_actions), prior_std)
    visits = np.zeros((num_states, num_actions))
    reports = np.zeros((3, epochs))

    for epoch in range(epochs):
        # The built-in tasks start uniformly among their start states.
        state, length, earned = starts[int(np.random.random() * len(starts))], 0, 0.0
        returns, episodes, regret = 0.0, 0, 0.0
        for _ in range(epoch_steps):
            best, action, ties = mean[state, 0] + z * std[state, 0], 0, 1
            for other in range(1, num_actions):
                bound = mean[state, other] + z * std[state, other]
                if bound > best:
                    best, action, ties = bound, other, 1
                elif bound == best:
                    ties += 1
                    if np.random.random() * ties < 1:
                        action = other

            outcome, draw = first[state * num_actions + action], np.random.random()
            while reached[outcome] <= draw:
                outcome += 1
            following, reward, ends = next_states[outcome], rewards[outcome], terminates[outcome]

            v_mean, v_std, ties = mean[following, 0], std[following, 0], 1
            best = v_mean + z * v_std
            for other in range(1, num_actions):
                bound = mean[following, other] + z * std[following, other]
                if bound > best:
                    best, ties = bound, 1
                    v_mean, v_std = mean[following, other], std[following, other]
                elif bound == best:
                    ties += 1
                    v_mean += mean[following, other]
                    v_std += std[following, other]
            weight = 0.0 if ends else discount / ties

            visits[state, action] += 1
            step = visits[state, action] ** -power
            mean[state, action] += step * (reward + weight * v_mean - mean[state, action])
            std[state, action] += step * (weight * v_std - std[state, action])

            regret += regrets[state, action]
            state, length, earned = following, length + 1, earned + reward
            if ends or length == horizon:
                returns, episodes = returns + earned, episodes + 1
                state, length, earned = starts[int(np.random.random() * len(starts))], 0, 0.0
        reports[0, epoch], reports[1, epoch] = returns / episodes, episodes
        reports[2, epoch] = regret
    return reports
