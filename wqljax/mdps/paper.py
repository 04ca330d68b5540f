"""The settings under which the paper ran each of its tasks."""

from collections.abc import Callable
from typing import NamedTuple

from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.tasks import chain, river_swim, six_arms, taxi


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
