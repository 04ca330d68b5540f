"""The four tasks of the paper."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wqljax.checks import check_count, check_number
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.tasks.tabulate import LARGEST_TASK, Outcome, free_cells, map_lines, moves, tabulate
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
    """Action 0 climbs a chain, action 1 falls to one of the states up to here, and both may slip.

    Entering state 0 pays 2, and staying in the last state pays 10. A slip leads to state 0. In
    Dearden's `classic` form, action 1 returns to state 0 and a slip swaps the two actions.
    """
    # Falling to any lower state makes the outcomes grow with the square of the length.
    last = check_count("length", length, 2, LARGEST_TASK if classic else 2_000) - 1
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
    return tabulate(origin, outcomes, last + 1, 2, discount, horizon)


def river_swim(length: int = 6, *, discount: float = 0.99, horizon: int | None = 100) -> FiniteMDP:
    """Action 0 drifts left to a reward of 5; action 1 fights the current to one of 10,000."""
    last = check_count("length", length, 3, LARGEST_TASK) - 1

    def outcomes(state: int, action: int) -> list[Outcome]:
        if action == 0:
            return [(max(state - 1, 0), 1, 5 if state == 0 else 0)]
        if state == 0:
            return [(0, 0.7, 0), (1, 0.3, 0)]
        if state == last:
            return [(last - 1, 0.7, 0), (last, 0.3, 10_000)]
        return [(state - 1, 0.1, 0), (state, 0.6, 0), (state + 1, 0.3, 0)]

    initial = np.isin(np.arange(last + 1), (1, 2)) / 2
    return tabulate(f"river_swim({last + 1})", outcomes, last + 1, 2, discount, horizon, initial)


def six_arms(*, discount: float = 0.99, horizon: int | None = 100) -> FiniteMDP:
    """A hub and six rooms: the harder a room is to enter, the more staying in it pays."""
    entry_chances = (1, 0.15, 0.1, 0.05, 0.03, 0.01)
    payments = (50, 133, 300, 800, 1660, 6000)

    def outcomes(state: int, action: int) -> list[Outcome]:
        if state == 0:
            return [(action + 1, entry_chances[action], 0), (0, 1 - entry_chances[action], 0)]
        stays = action != 4 if state == 1 else action == state - 1
        return [(state, 1, payments[state - 1])] if stays else [(0, 1, 0)]

    return tabulate("six_arms()", outcomes, 7, 6, discount, horizon)


def taxi(
    rows: str | Sequence[str] = TAXI_MAP,
    *,
    payments: Sequence[float] | None = None,
    discount: float = 0.99,
    horizon: int | None = 5_000,
) -> FiniteMDP:
    """Drive from S to G round the walls (#), picking up fares (F) on the way.

    Actions are up, down, left and right; each slips to either side with 0.05. Entering G ends the
    episode and pays `payments[fares aboard]`: by default 0, 1, 3 or 15, for up to three fares.
    `rows` is a list of strings, or one string with a line for each row.
    A state is `cell + cells * aboard`, with free cells in reading order and a bit for each fare.
    """
    lines = map_lines(rows)
    cells = free_cells(lines, "SFG.")
    marks = np.array(list(cells.values()), dtype=str)
    if np.sum(marks == "S") != 1 or not np.any(marks == "G"):
        raise ValueError("a map needs exactly one start, S, and at least one goal, G")
    places = list(cells)
    number = {place: index for index, place in enumerate(places)}
    fares = [place for place in places if cells[place] == "F"]
    fare_bit = {place: 1 << index for index, place in enumerate(fares)}
    num_states = len(places) << len(fares)
    if num_states > LARGEST_TASK:
        raise ValueError(f"this map has {num_states:,} states; the limit is {LARGEST_TASK:,}")
    paid = (0, 1, 3, 15)[: len(fares) + 1] if payments is None else payments
    if np.shape(paid) != (len(fares) + 1,):
        raise ValueError(f"a map with {len(fares)} fares needs {len(fares) + 1} payments")
    for payment in paid:
        check_number("a payment", payment, -LARGEST_REWARD, LARGEST_REWARD)

    def outcomes(state: int, action: int) -> Iterator[Outcome]:
        aboard, cell = divmod(state, len(places))
        for place, chance in moves(places[cell], action, slip=0.1):
            if place not in cells:
                yield state, chance, 0
                continue
            carried = aboard | fare_bit.get(place, 0)
            reward = paid[carried.bit_count()] if cells[place] == "G" else 0
            yield carried * len(places) + number[place], chance, reward

    start, goals = int(np.argmax(marks == "S")), np.tile(marks == "G", 1 << len(fares))
    origin = f"taxi({lines}, payments={[float(payment) for payment in paid]})"
    return tabulate(origin, outcomes, num_states, 4, discount, horizon, start, goals)


# MERGED: The settings under which the paper ran each of its tasks.


class PaperTask(NamedTuple):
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
