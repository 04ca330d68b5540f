"""WQL with posterior exploration and the posterior estimator, as a tight loop on one core.

It has every saving of ours: two numbers a pair, the same quadrature and polynomials, and ranks by
arithmetic. It also drops each action that cannot win, which runs in a vector's lanes cannot do.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from benchmarks.numba_wql import as_arrays
from wqljax.core.numerics import unit_legendre
from wqljax.core.win_probability import CDF, CUTOFF, DENSITY, node_count
from wqljax.mdps.tasks.paper import PaperTask

PARTICLES = 20
_compiled: Any = numba.njit(fastmath=True, error_model="numpy")
_inlined: Any = numba.njit(fastmath=True, error_model="numpy", inline="always")


def prepare(paper: PaperTask, family: str) -> Callable[[int, int], float]:
    """A function of (runs, steps) that returns the mean online return."""
    task, width = as_arrays(paper), paper.q_max - paper.q_min
    actions = task[6].shape[1]
    if family == "gaussian":
        agent = (True, paper.q_min + width / 2, width / np.sqrt(12), 0.2)
        rule = unit_legendre(node_count(actions), np.dtype(float))
    else:
        agent = (False, float(paper.q_min), float(paper.q_max), 0.2)
        rule = unit_legendre((actions + 1) // 2, np.dtype(float))

    def run(runs: int, steps: int) -> float:
        lengths = (steps // paper.epoch_steps, paper.epoch_steps)
        return float(np.mean([_run(task, agent, rule, seed, *lengths)[0] for seed in range(runs)]))

    return run


@_compiled
def _run(
    task: tuple, agent: tuple, rule: tuple, seed: int, epochs: int, epoch_steps: int
) -> np.ndarray:
    first, reached, next_states, rewards, terminates, starts, regrets, discount, horizon = task
    is_gaussian, prior_x, prior_y, power = agent
    np.random.seed(seed)
    # Means and stds, or the lowest and the highest particles.
    x, y = np.full(regrets.shape, prior_x), np.full(regrets.shape, prior_y)
    visits, reports, actions = np.zeros(regrets.shape), np.zeros((3, epochs)), regrets.shape[1]
    wins, order = np.zeros(actions), np.zeros(actions, np.int64)
    scratch = np.zeros((2, actions, PARTICLES))

    for epoch in range(epochs):
        state, length, earned = starts[int(np.random.random() * len(starts))], 0, 0.0
        returns, episodes, regret = 0.0, 0, 0.0
        for _ in range(epoch_steps):
            action = _act(x, y, state, is_gaussian)
            outcome, draw = first[state * actions + action], np.random.random()
            while reached[outcome] <= draw:
                outcome += 1
            following, reward, ends = next_states[outcome], rewards[outcome], terminates[outcome]

            count = _possible_winners(x, y, following, is_gaussian, order)
            v_x, v_y, total = x[following, order[0]], y[following, order[0]], 1.0
            if count > 1 and not ends:
                if is_gaussian:
                    gaussian_wins(x[following], y[following], order, count, rule, scratch, wins)
                else:
                    particle_wins(x[following], y[following], order, count, rule, scratch, wins)
                v_x, v_y, total = 0.0, 0.0, 0.0
                for k in range(count):
                    v_x += wins[k] * x[following, order[k]]
                    v_y += wins[k] * y[following, order[k]]
                    total += wins[k]
            weight = 0.0 if ends else discount / total

            visits[state, action] += 1
            step = visits[state, action] ** -power
            x[state, action] += step * (reward + weight * v_x - x[state, action])
            y[state, action] += step * (
                reward * (not is_gaussian) + weight * v_y - y[state, action]
            )

            regret += regrets[state, action]
            state, length, earned = following, length + 1, earned + reward
            if ends or length == horizon:
                returns, episodes = returns + earned, episodes + 1
                state, length, earned = starts[int(np.random.random() * len(starts))], 0, 0.0
        reports[0, epoch], reports[1, epoch] = returns / episodes, episodes
        reports[2, epoch] = regret
    return reports


@_inlined
def _act(x: np.ndarray, y: np.ndarray, state: int, is_gaussian: bool) -> int:
    best, action, ties = -np.inf, 0, 1
    for other in range(x.shape[1]):
        if is_gaussian:
            drawn = x[state, other] + y[state, other] * np.random.standard_normal()
        else:
            rank = int(np.random.random() * PARTICLES)
            drawn = x[state, other] + (y[state, other] - x[state, other]) * rank / (PARTICLES - 1)
        if drawn > best:
            best, action, ties = drawn, other, 1
        elif drawn == best:
            ties += 1
            if np.random.random() * ties < 1:
                action = other
    return action


@_inlined
def _possible_winners(
    x: np.ndarray, y: np.ndarray, state: int, is_gaussian: bool, order: np.ndarray
) -> int:
    """Write the actions that can be the best into `order`, and return their number."""
    floor, count = -np.inf, 0
    for a in range(x.shape[1]):
        floor = max(floor, x[state, a] - CUTOFF * y[state, a] if is_gaussian else x[state, a])
    order[0] = 0
    for a in range(x.shape[1]):
        if (x[state, a] + CUTOFF * y[state, a] if is_gaussian else y[state, a]) >= floor:
            order[count], count = a, count + 1
    return count


@_compiled
def gaussian_wins(
    mean: np.ndarray,
    std: np.ndarray,
    order: np.ndarray,
    count: int,
    rule: tuple,
    scratch: np.ndarray,
    wins: np.ndarray,
) -> None:
    """`wins[k]` for the action `order[k]`, after sorting the first `count` by their upper ends."""
    if count == 2:
        a, b = order[0], order[1]
        lead = (mean[a] - mean[b]) / (CUTOFF * np.sqrt(std[a] ** 2 + std[b] ** 2 + 1e-200))
        wins[0] = _cdf(min(max(lead, -1.0), 1.0))
        wins[1] = 1 - wins[0]
        return
    nodes, weights = rule
    start, origin = -np.inf, mean[order[0]]
    for k in range(count):
        a, place, wins[k] = order[k], k, 0.0
        start = max(start, mean[a] - origin - _radius(std, a))
        end = mean[a] - origin + _radius(std, a)
        while place and mean[order[place - 1]] - origin + _radius(std, order[place - 1]) > end:
            order[place], place = order[place - 1], place - 1
        order[place] = a

    for piece in range(count - 1):
        end = mean[order[piece]] - origin + _radius(std, order[piece])
        if end <= start:
            continue
        for node in range(len(nodes)):
            scratch[1, 0, node] = weights[node]
        for k in range(piece, count):
            scale = 1 / _radius(std, order[k])
            lowest, span = (start - (mean[order[k]] - origin)) * scale, (end - start) * scale
            for node in range(len(nodes)):
                u = lowest + span * nodes[node]
                below = max(_cdf(u), 1e-12)
                scratch[0, k, node] = span * (1 - u * u) * _polynomial(DENSITY, u * u) / below
                scratch[1, 0, node] *= below
        for k in range(piece, count):
            mass = 0.0
            for node in range(len(nodes)):
                mass += scratch[0, k, node] * scratch[1, 0, node]
            wins[k] += mass
        start = end
    last = order[count - 1]
    wins[count - 1] += 1 - _cdf(min((start - (mean[last] - origin)) / _radius(std, last), 1.0))


@_compiled
def particle_wins(
    low: np.ndarray,
    high: np.ndarray,
    order: np.ndarray,
    count: int,
    rule: tuple,
    scratch: np.ndarray,
    wins: np.ndarray,
) -> None:
    """`wins[k]` for the action `order[k]`."""
    marks, weights = rule
    for k in range(count):
        a = order[k]
        scratch[0, : len(marks)] = 1
        for j in range(count):
            if j == k:
                continue
            b = order[j]
            scale = 1 / max(high[b] - low[b], 1e-200)
            lowest = (low[a] - low[b]) * scale * (PARTICLES - 1)
            slope, at_once = (high[a] - low[a]) * scale, 1.0 if high[b] > low[b] else PARTICLES
            for rank in range(PARTICLES):
                place = lowest + slope * rank
                under = min(max(np.ceil(place - 1e-9), 0.0), PARTICLES)
                reached = min(max(np.floor(place + 1e-9) + at_once, 0.0), PARTICLES)
                scratch[1, 0, rank], scratch[1, 1, rank] = under, reached - under
            for mark in range(len(marks)):
                for rank in range(PARTICLES):
                    beaten = scratch[1, 0, rank] + marks[mark] * scratch[1, 1, rank]
                    scratch[0, mark, rank] *= beaten * (1 / PARTICLES)
        total = 0.0
        for mark in range(len(marks)):
            for rank in range(PARTICLES):
                total += weights[mark] * scratch[0, mark, rank]
        wins[k] = total / PARTICLES


@_inlined
def _radius(std: np.ndarray, action: int) -> float:
    return CUTOFF * std[action] + 1e-100


@_inlined
def _cdf(u: float) -> float:
    return 0.5 + u * _polynomial(CDF, u * u)


@_inlined
def _polynomial(coefficients: np.ndarray, x: float) -> float:
    total = 0.0
    for power in range(len(coefficients) - 1, -1, -1):
        total = total * x + coefficients[power]
    return total
