"""An Atari game, and the rules under which it is played."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Iterator

import numpy as np

from wqljax.checks import check_choice, check_count, check_number
from wqljax.deep.atari.emulators import FRAME_SHAPE, SOURCES, STACK, Emulators
from wqljax.deep.spec import Spec
from wqljax.names import unknown_name


class Use(enum.IntEnum):
    """What NumPy's random numbers are for. With a run's seed and a counter, it fixes them."""

    TRAINING, REPLAY, SPREAD, EVALUATION, AFTERWARDS, UNIFORM = range(6)


def generator(seed: int, use: Use, counter: int) -> np.random.Generator:
    return np.random.default_rng([seed, use, counter])


@dataclasses.dataclass(frozen=True)
class Game:
    """A game opens with up to 30 no-ops and FIRE, and each step lasts 4 frames.

    Attributes:
        name: such as "Enduro-v5", in any letter case. "Enduro" will do.
        sticky: the chance, at each frame, that the last action repeats.
        emulator: "envpool" or "ale".
        max_steps: a game is cut off after this many steps.
    """

    name: str
    _: dataclasses.KW_ONLY
    sticky: float = 0.0
    emulator: str = "envpool"
    max_steps: int = 27_000

    def __post_init__(self) -> None:
        check_choice("emulator", self.emulator, SOURCES)
        check_number("sticky", self.sticky, 0, 1)
        self.__dict__.update(
            sticky=float(self.sticky),
            max_steps=check_count("max_steps", self.max_steps, 1, 2**28),
            name=_full_name(str(self.name), SOURCES[self.emulator].games()),
        )

    @property
    def spec(self) -> Spec:
        """An agent sees [84, 84, 4] values from 0 to 255, the newest frame last."""
        actions = _num_actions(self)
        return Spec(observation_shape=(*FRAME_SHAPE, STACK), num_actions=actions, low=0, high=255)


@contextlib.contextmanager
def open_emulators(
    game: Game, count: int, random: np.random.Generator, colour: bool = False
) -> Iterator[Emulators]:
    # From 1, since ALE has taken 0 to mean the clock.
    seeds = random.integers(1, 2**31 - 1, count)
    emulators = SOURCES[game.emulator](game.name, seeds, game.sticky, game.max_steps, colour)
    with contextlib.closing(emulators):
        yield emulators


@functools.cache
def _num_actions(game: Game) -> int:
    with open_emulators(game, 1, np.random.default_rng(0)) as emulators:
        return emulators.num_actions


def _full_name(name: str, known: list[str]) -> str:
    bare = name.lower().removeprefix("ale/").removesuffix("-v5")
    for full in known:
        if full.lower() == f"{bare}-v5":
            return full
    raise ValueError(unknown_name("Atari game", name, sorted(known)))
