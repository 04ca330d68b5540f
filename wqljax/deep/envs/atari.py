"""Atari games, on envpool or on ale-py, with the usual preprocessing of DQN."""

import abc
import contextlib
import dataclasses
import functools
import importlib
import json
from collections.abc import Iterator
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from wqljax.checks import check_choice, check_count, check_number, unknown_name
from wqljax.deep.envs.base import FrameStack, HostEnvs, HostTask, TimeStep
from wqljax.deep.spec import Spec
from wqljax.engines.processors import usable_cores

FRAMES_PER_STEP = 4
STACK = 4
FRAME_SHAPE = (84, 84)
SCREEN_SHAPE = (210, 160)
_MOST_NO_OPS = 30
_HOW_TO_INSTALL = {
    "envpool": "Atari needs envpool: in a clone of wqljax, run pip install '.[atari]' (740 MB, "
    "ROMs included). Or pip install '.[ale]', which is far smaller, and choose the emulator 'ale'",
    "ale_py": "this needs ale-py: in a clone of wqljax, run pip install '.[ale]'",
    "av": "a video needs PyAV: in a clone of wqljax, run pip install '.[ale]'",
}
_FOR_SEVERAL_PLAYERS = {"combat", "joust", "maze_craze", "warlords"}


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
        check_choice("emulator", self.emulator, EMULATORS)
        check_number("sticky", self.sticky, 0, 1)
        self.__dict__.update(
            sticky=float(self.sticky),
            max_steps=check_count("max_steps", self.max_steps, 1, 2**28),
            name=_full_name(str(self.name), EMULATORS[self.emulator].games()),
        )

    @property
    def spec(self) -> Spec:
        """An agent sees [84, 84, 4] values from 0 to 255, the newest frame last."""
        actions = _num_actions(self)
        return Spec(observation_shape=(*FRAME_SHAPE, STACK), num_actions=actions, low=0, high=255)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AtariTask(HostTask):
    game: Game

    @contextlib.contextmanager
    def open(self, count: int, random: np.random.Generator) -> Iterator[HostEnvs]:
        with open_emulators(self.game, count, random) as emulators:
            yield AtariEnvs(emulators)


def make_task(game: Any, params: Any = None) -> AtariTask | None:
    if not isinstance(game, Game):
        return None
    if params is not None:
        raise ValueError("an Atari game takes no env_params; give its options to Game")
    return AtariTask(
        name=game.name,
        spec=game.spec,
        record=json.dumps({"atari": dataclasses.asdict(game)}),
        frames=FrameStack(FRAME_SHAPE, "u1", STACK, EMULATORS[game.emulator].pads_with_zeros),
        frames_per_step=FRAMES_PER_STEP,
        game=game,
    )


class AtariEnvs:
    """For learning, rewards are clipped to [-1, 1] and a lost life is terminal."""

    def __init__(self, emulators: "Emulators") -> None:
        self._emulators, self.send = emulators, emulators.send

    def reset(self) -> tuple[np.ndarray, None]:
        observations, self._lives = self._emulators.reset()
        return observations, None

    def receive(self) -> TimeStep:
        step = self._emulators.receive()
        terminated = step.game_over | (~step.ended & (step.lives < self._lives))
        self._lives, clipped = step.lives, np.clip(step.reward, -1, 1)
        return TimeStep(
            step.observation, step.arrival, clipped, terminated, step.reward, step.ended
        )


class Step(NamedTuple):
    """What a step of every emulator gave. Each array has the emulators first."""

    # What to act on next: after an ending, the new game's first.
    observation: np.ndarray
    # What the action led to.
    arrival: np.ndarray
    # Raw, as the game scores it.
    reward: np.ndarray
    # At `observation`.
    lives: np.ndarray
    game_over: np.ndarray
    timed_out: np.ndarray

    @property
    def ended(self) -> np.ndarray:
        return self.game_over | self.timed_out


class Emulators(abc.ABC):
    """One emulator for each seed, stepped together in threads of their own.

    A finished game restarts within the step that ends it, so every step is a transition.
    An observation is [4, 84, 84] bytes, oldest frame first; in colour, one screen [210, 160, 3].
    """

    # Before a game's fourth frame, a stack is filled with zeros, or else with its first frame.
    pads_with_zeros: ClassVar[bool]
    num_actions: int
    _pool: Any

    @staticmethod
    @abc.abstractmethod
    def games() -> list[str]: ...

    @abc.abstractmethod
    def reset(self) -> tuple[np.ndarray, np.ndarray]:
        """The first observations and lives."""

    def send(self, actions: np.ndarray) -> None:
        """Start a step, and return at once."""
        self._pool.send(actions.astype(np.int32))

    @abc.abstractmethod
    def receive(self) -> Step: ...

    def close(self) -> None:
        self._pool.close()


class EnvPool(Emulators):
    pads_with_zeros = False

    def __init__(
        self, game: str, seeds: np.ndarray, sticky: float, max_steps: int, colour: bool
    ) -> None:
        height, width = SCREEN_SHAPE if colour else FRAME_SHAPE
        self._colour = colour
        self._pool = library("envpool").make(
            game,
            "gymnasium",
            num_envs=len(seeds),
            num_threads=_threads(seeds),
            # Given one seed it counts on from it, and neighbouring runs would share games.
            seed=seeds.tolist(),
            repeat_action_probability=sticky,
            max_episode_steps=max_steps,
            frame_skip=FRAMES_PER_STEP,
            noop_max=_MOST_NO_OPS,
            use_fire_reset=True,
            episodic_life=False,
            reward_clip=False,
            stack_num=1 if colour else STACK,
            gray_scale=not colour,
            img_height=height,
            img_width=width,
        )
        self.num_actions = int(self._pool.action_space.n)

    @staticmethod
    def games() -> list[str]:
        specs = library("envpool").registration.registry.specs
        return [name for name, (family, *_) in specs.items() if family == "envpool.atari"]

    def reset(self) -> tuple[np.ndarray, np.ndarray]:
        observation, info = self._pool.reset()
        return self._arranged(observation), info["lives"]

    def receive(self) -> Step:
        arrival, _, game_over, timed_out, info = self._pool.recv()
        observation, lives = arrival, info["lives"]
        if (ended := np.flatnonzero(game_over | timed_out)).size:
            # Left to itself, it would spend the next step on the reset and discard the action.
            observation = arrival.copy()
            observation[ended], fresh = self._pool.reset(ended.astype(np.int32))
            lives[ended] = fresh["lives"]
        observation, arrival = self._arranged(observation), self._arranged(arrival)
        return Step(observation, arrival, info["reward"], lives, game_over, timed_out)

    def _arranged(self, observation: np.ndarray) -> np.ndarray:
        return np.moveaxis(observation, 1, -1) if self._colour else observation


class ALE(Emulators):
    pads_with_zeros = True

    def __init__(
        self, game: str, seeds: np.ndarray, sticky: float, max_steps: int, colour: bool
    ) -> None:
        height, width = SCREEN_SHAPE if colour else FRAME_SHAPE
        self._colour, self._seeds = colour, seeds
        self._pool = library("ale_py.vector_env").AtariVectorEnv(
            ale_roms()[game],
            len(seeds),
            num_threads=_threads(seeds),
            repeat_action_probability=sticky,
            max_num_frames_per_episode=max_steps * FRAMES_PER_STEP,
            autoreset_mode="SameStep",
            frameskip=FRAMES_PER_STEP,
            noop_max=_MOST_NO_OPS,
            use_fire_reset=True,
            episodic_life=False,
            reward_clipping=False,
            stack_num=1 if colour else STACK,
            grayscale=not colour,
            img_height=height,
            img_width=width,
        )
        self.num_actions = int(self._pool.single_action_space.n)

    @staticmethod
    def games() -> list[str]:
        return sorted(ale_roms())

    def reset(self) -> tuple[np.ndarray, np.ndarray]:
        observation, info = self._pool.reset(seed=self._seeds)
        return self._arranged(observation), info["lives"]

    def receive(self) -> Step:
        observation, reward, game_over, timed_out, info = self._pool.recv()
        arrival = observation
        if (ended := game_over | timed_out).any():
            arrival = observation.copy()
            arrival[ended] = info["final_obs"][ended]
        observation, arrival = self._arranged(observation), self._arranged(arrival)
        return Step(observation, arrival, reward, info["lives"], game_over, timed_out)

    def _arranged(self, observation: np.ndarray) -> np.ndarray:
        return observation[:, 0] if self._colour else observation


EMULATORS: dict[str, Any] = {"envpool": EnvPool, "ale": ALE}


def library(name: str) -> ModuleType:
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(_HOW_TO_INSTALL[package]) from None


def ale_roms() -> dict[str, str]:
    """ale-py's names, by envpool's: "ms_pacman" is "MsPacman-v5"."""
    roms = set(library("ale_py.roms").get_all_rom_ids()) - _FOR_SEVERAL_PLAYERS
    return {f"{''.join(map(str.capitalize, rom.split('_')))}-v5": rom for rom in roms}


def action_names(game: str) -> list[str]:
    """Both emulators have a game's minimal set of actions, in this order."""
    ale = library("ale_py")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    console = ale.ALEInterface()
    console.loadROM(library("ale_py.roms").get_rom_path(ale_roms()[game]))
    return [action.name.lower() for action in console.getMinimalActionSet()]


@contextlib.contextmanager
def open_emulators(
    game: Game, count: int, random: np.random.Generator, colour: bool = False
) -> Iterator[Emulators]:
    # From 1, since ALE has taken 0 to mean the clock.
    seeds = random.integers(1, 2**31 - 1, count)
    emulators = EMULATORS[game.emulator](game.name, seeds, game.sticky, game.max_steps, colour)
    with contextlib.closing(emulators):
        yield emulators


def _threads(seeds: np.ndarray) -> int:
    """Left to themselves, the libraries count all of a node's cores, and not the job's."""
    return min(len(seeds), usable_cores())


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
