"""The paper's four tabular tasks, and the priors and run lengths that it used for them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wqljax.checks import check_count, check_number
from wqljax.mdps.dynamics import MAX_STATES, Outcome, tabulate
from wqljax.mdps.model import FiniteMDP, build_mdp
from wqljax.mdps.tasks.grid_world import free_cells, map_lines, moves
from wqljax.mdps.validation import LARGEST_REWARD

TAXI_MAP = ("S#F.#.G", ".#..#..", ".......", "##...##", "......F", "F.....#")


def chain(
    length: int = 5,
    *,
    slip: float = 0.2,
    classic: bool = False,
    discount: float = 0.99,
    horizon: int | None = 100,
) -> FiniteMDP:
    """Chain: action 0 moves up one state, and action 1 falls to a uniformly random state below.

    The fall may also end in the current state. Either action slips to state 0 with probability
    `slip`. Entering state 0 pays 2, and staying in the last state pays 10. In Dearden's `classic`
    variant, action 1 returns to state 0 and a slip swaps the two actions.
    """
    # Except in the classic variant, the number of outcomes grows with the square of the length.
    last = check_count("length", length, 2, MAX_STATES if classic else 2_000) - 1
    check_number("slip", slip, 0, 1)

    def outcomes(state: int, action: int) -> Iterator[Outcome]:
        up = min(state + 1, last)
        if classic:
            climbs = 1 - slip if action == 0 else slip
            steps = [(up, climbs), (0, 1 - climbs)]
        else:
            targets = [up] if action == 0 else range(state + 1)
            steps = [(0, slip), *((target, (1 - slip) / len(targets)) for target in targets)]
        for target, probability in steps:
            yield target, probability, 2 if target == 0 else 10 if state == target == last else 0

    origin = f"chain({last + 1}, slip={float(slip)}, classic={bool(classic)})"
    return build_mdp(tabulate(outcomes, last + 1, 2), origin, discount, horizon)


def river_swim(length: int = 6, *, discount: float = 0.99, horizon: int | None = 100) -> FiniteMDP:
    """RiverSwim: action 0 drifts left to a reward of 5, and action 1 swims upstream to 10,000."""
    last = check_count("length", length, 3, MAX_STATES) - 1

    def outcomes(state: int, action: int) -> list[Outcome]:
        if action == 0:
            return [(max(state - 1, 0), 1, 5 if state == 0 else 0)]
        if state == 0:
            return [(0, 0.7, 0), (1, 0.3, 0)]
        if state == last:
            return [(last - 1, 0.7, 0), (last, 0.3, 10_000)]
        return [(state - 1, 0.1, 0), (state, 0.6, 0), (state + 1, 0.3, 0)]

    initial = np.isin(np.arange(last + 1), (1, 2)) / 2
    dynamics = tabulate(outcomes, last + 1, 2, initial=initial)
    return build_mdp(dynamics, f"river_swim({last + 1})", discount, horizon)


def six_arms(*, discount: float = 0.99, horizon: int | None = 100) -> FiniteMDP:
    """SixArms: a hub and six rooms. The harder a room is to enter, the more staying in it pays."""
    p_enter = (1, 0.15, 0.1, 0.05, 0.03, 0.01)
    payments = (50, 133, 300, 800, 1660, 6000)

    def outcomes(state: int, action: int) -> list[Outcome]:
        if state == 0:
            return [(action + 1, p_enter[action], 0), (0, 1 - p_enter[action], 0)]
        stays = action != 4 if state == 1 else action == state - 1
        return [(state, 1, payments[state - 1])] if stays else [(0, 1, 0)]

    return build_mdp(tabulate(outcomes, 7, 6), "six_arms()", discount, horizon)


def taxi(
    rows: str | Sequence[str] = TAXI_MAP,
    *,
    payments: Sequence[float] | None = None,
    discount: float = 0.99,
    horizon: int | None = 5_000,
) -> FiniteMDP:
    """Taxi: drive from S to G around the walls (#), and pick up passengers (F) on the way.

    The actions are up, down, left and right, and each slips to either side with probability 0.05.
    Entering G ends the episode and pays `payments[n]` for n passengers. The default is 0, 1, 3 or
    15, for up to three passengers. `rows` is a list of strings, or one string with a line for each
    row. A state is `cell + cells * aboard`, where the free cells are numbered in reading order and
    `aboard` has a bit for each passenger.
    """
    lines = map_lines(rows)
    cells = free_cells(lines, "SFG.")
    marks = np.array(list(cells.values()), dtype=str)
    if np.sum(marks == "S") != 1 or not np.any(marks == "G"):
        raise ValueError("a map needs exactly one start, S, and at least one goal, G")
    positions = list(cells)
    number = {position: index for index, position in enumerate(positions)}
    fares = [position for position in positions if cells[position] == "F"]
    fare_bit = {position: 1 << index for index, position in enumerate(fares)}
    num_states = len(positions) << len(fares)
    if num_states > MAX_STATES:
        raise ValueError(f"this map has {num_states:,} states; the limit is {MAX_STATES:,}")
    paid = (0, 1, 3, 15)[: len(fares) + 1] if payments is None else payments
    if np.shape(paid) != (len(fares) + 1,):
        raise ValueError(f"a map with {len(fares)} fares needs {len(fares) + 1} payments")
    for payment in paid:
        check_number("a payment", payment, -LARGEST_REWARD, LARGEST_REWARD)

    def outcomes(state: int, action: int) -> Iterator[Outcome]:
        aboard, cell = divmod(state, len(positions))
        for position, probability in moves(positions[cell], action, slip=0.1):
            if position not in cells:
                yield state, probability, 0
                continue
            carried = aboard | fare_bit.get(position, 0)
            reward = paid[carried.bit_count()] if cells[position] == "G" else 0
            yield carried * len(positions) + number[position], probability, reward

    start, goals = int(np.argmax(marks == "S")), np.tile(marks == "G", 1 << len(fares))
    origin = f"taxi({lines}, payments={[float(payment) for payment in paid]})"
    dynamics = tabulate(outcomes, num_states, 4, initial=start, terminal=goals)
    return build_mdp(dynamics, origin, discount, horizon)


class PaperTask(NamedTuple):
    """A task's constructor, the range of its prior, and the lengths of a run and an epoch."""

    build: Callable[[], FiniteMDP]
    q_min: float
    q_max: float
    steps: int
    epoch_steps: int


PAPER_TASKS = {
    "chain": PaperTask(chain, 0.0, 400.0, 100_000, 1_000),
    "river_swim": PaperTask(river_swim, 0.0, 70_000.0, 100_000, 1_000),
    "six_arms": PaperTask(six_arms, 0.0, 600_000.0, 100_000, 1_000),
    "taxi": PaperTask(taxi, 0.0, 15.0, 500_000, 5_000),
}
