"""Families of tasks, of which a seed picks one."""

import math

import numpy as np

from wqljax.checks import check_count, check_number
from wqljax.mdps.model import FiniteMDP, Outcomes, build_mdp
from wqljax.mdps.tasks.tabulate import LARGEST_TASK

_MOST_OUTCOMES = 10_000_000


def deep_sea(
    size: int = 10, *, seed: int = 0, discount: float = 0.99, horizon: int | None = None
) -> FiniteMDP:
    """bsuite's deterministic DeepSea: sink a row each step, and go left or right.

    Going right costs 0.01 / size, and in the bottom right cell also pays 1. `seed` draws which
    action goes right in each cell. A state is `row * size + column`. Every episode terminates
    after `size` steps, so that is the horizon unless a shorter one is given.

    >>> import wqljax as wq
    >>> round(wq.solve(deep_sea(20, seed=3)).episode_return, 6)
    0.99
    """
    size = check_count("size", size, 2, math.isqrt(LARGEST_TASK))
    seed, random = _seeded(seed)
    rightward = random.binomial(1, 0.5, size * size)

    state, action = np.divmod(np.arange(size * size * 2), 2)
    row, column = np.divmod(state, size)
    goes_right, last = action == rightward[state], size - 1
    next_state = np.minimum(row + 1, last) * size + np.clip(column + 2 * goes_right - 1, 0, last)
    # bsuite pays all down the last column. No episode gets there, but the value bounds would grow.
    reward = np.where(goes_right, (state == size * size - 1) - 0.01 / size, 0.0)
    return build_mdp(
        Outcomes(state, action, next_state, np.ones(len(state)), reward, row == last),
        num_actions=2,
        initial=0,
        terminal=np.zeros(size * size, bool),
        discount=discount,
        horizon=size if horizon is None else horizon,
        name="deep_sea",
        origin=f"deep_sea({size}, seed={seed})",
    )


def garnet(
    num_states: int = 50,
    num_actions: int = 5,
    successors: int = 3,
    *,
    seed: int = 0,
    reward_share: float = 0.1,
    discount: float = 0.99,
    horizon: int | None = 100,
) -> FiniteMDP:
    """A random task, which starts in state 0 and never terminates.

    Each pair leads to `successors` distinct states, whose probabilities are the gaps between
    uniform cut points. `reward_share` of the pairs, to the nearest pair but at least one, pay a
    fixed reward that is drawn uniformly from [0, 1].

    >>> garnet(1_000, seed=7)
    FiniteMDP('garnet', 1000 states, 5 actions, discount=0.99, horizon=100)
    """
    num_states = check_count("num_states", num_states, 1, LARGEST_TASK)
    num_actions = check_count("num_actions", num_actions)
    successors = check_count("successors", successors, 1, num_states)
    check_number("reward_share", reward_share, 0, 1, "(]")
    pairs = num_states * num_actions
    if pairs * successors > _MOST_OUTCOMES:
        raise ValueError(
            f"states x actions x successors is {pairs * successors:,}; "
            f"the limit is {_MOST_OUTCOMES:,}"
        )

    seed, random = _seeded(seed)
    next_state = _distinct(random, pairs, successors, num_states).ravel()
    cuts = np.sort(random.random_sample((pairs, successors - 1)), axis=1)
    probability = np.diff(cuts, prepend=0, append=1, axis=1).ravel()
    paying = np.argsort(random.random_sample(pairs), kind="stable")
    paying = paying[: max(1, round(reward_share * pairs))]
    rewards = np.zeros(pairs)
    rewards[paying] = 1 - random.random_sample(len(paying))

    pair = np.repeat(np.arange(pairs), successors)
    state, action = np.divmod(pair, num_actions)
    return build_mdp(
        Outcomes(state, action, next_state, probability, rewards[pair], np.zeros(len(pair), bool)),
        num_actions=num_actions,
        initial=0,
        terminal=np.zeros(num_states, bool),
        discount=discount,
        horizon=horizon,
        name="garnet",
        origin=f"garnet({num_states}, {num_actions}, {successors}, seed={seed}, "
        f"reward_share={float(reward_share)})",
    )


def _seeded(seed: int) -> tuple[int, np.random.RandomState]:
    """NumPy has frozen RandomState's streams, but may change a Generator's in any release."""
    seed = check_count("seed", seed, 0, 2**32 - 1)
    return seed, np.random.RandomState(seed)


def _distinct(random: np.random.RandomState, rows: int, count: int, bound: int) -> np.ndarray:
    """[rows, count] numbers below `bound`, with no repeat in a row. Every set is equally likely."""
    if 4 * count > bound:
        # Repeats would be common, and a shuffle of all is not much larger than the result.
        return np.argsort(random.random_sample((rows, bound)), axis=1, kind="stable")[:, :count]
    drawn, redraw = np.zeros((rows, count), np.int64), np.ones((rows, count), bool)
    while redraw.any():
        drawn[redraw] = random.random_sample(redraw.sum()) * bound
        drawn.sort(axis=1)
        redraw = np.diff(drawn, prepend=-1, axis=1) == 0
    return drawn
