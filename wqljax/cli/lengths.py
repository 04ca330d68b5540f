"""How long a run and its epochs are, where the flags leave that open."""

import itertools
import math

from wqljax.checks import check_count
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.tasks.paper import PaperTask
from wqljax.tabular.plan import SHORTEST_DEFAULT_EPOCH, default_epoch_steps

_FEWEST_EPOCHS = 100
_STEPS_PER_PAIR, _MOST_STEPS_FOR_PAIRS = 100, 1_000_000


def choose_lengths(
    mdp: FiniteMDP, paper: PaperTask | None, steps: int | None, epoch_steps: int | None
) -> tuple[int, int]:
    if paper is not None:
        return (
            paper.steps if steps is None else steps,
            paper.epoch_steps if epoch_steps is None else epoch_steps,
        )
    horizon = mdp.horizon or 1
    usual_epoch = default_epoch_steps(horizon)
    if steps is not None:
        epoch = _epoch_for(steps, usual_epoch, horizon) if epoch_steps is None else epoch_steps
        return steps, epoch
    epoch = usual_epoch if epoch_steps is None else check_count("epoch_steps", epoch_steps)
    for_pairs = min(_STEPS_PER_PAIR * int(mdp.available.sum()), _MOST_STEPS_FOR_PAIRS)
    return _rounded_up(max(_FEWEST_EPOCHS * usual_epoch, for_pairs), epoch), epoch


def _rounded_up(number: int, unit: int) -> int:
    return unit * math.ceil(number / unit)


def _epoch_for(steps: int, usual: int, horizon: int) -> int:
    """One near `usual` that divides `steps`: of whole horizons if it can be, to cut no episode."""
    longest = min(10 * usual, usual + 100_000)
    lengths = itertools.chain(
        range(usual, longest + 1, horizon), range(max(SHORTEST_DEFAULT_EPOCH, horizon), longest + 1)
    )
    return next((x for x in lengths if steps % x == 0), min(steps, usual))
