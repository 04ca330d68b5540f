"""The seam between the Atari loop and an emulator library, and its two sources.

Each source restarts a finished game within the step that ends it, so every step is a transition.
"""

from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from wqljax.deep.atari.libraries import ale_roms, library

FRAMES_PER_STEP = 4
STACK = 4
FRAME_SHAPE = (84, 84)
SCREEN_SHAPE = (210, 160)
_MOST_NO_OPS = 30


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


class Emulators(Protocol):
    """One emulator for each seed, stepped together in threads of their own.

    An observation is [4, 84, 84] bytes, oldest frame first; in colour, one screen [210, 160, 3].
    """

    # Before a game's fourth frame, a stack is filled with zeros, or else with its first frame.
    pads_with_zeros: ClassVar[bool]
    num_actions: int

    def __init__(
        self, game: str, seeds: np.ndarray, sticky: float, max_steps: int, colour: bool
    ) -> None: ...

    @staticmethod
    def games() -> list[str]: ...

    def reset(self) -> tuple[np.ndarray, np.ndarray]:
        """The first observations and lives."""

    def send(self, actions: np.ndarray) -> None:
        """Start a step, and return at once."""

    def receive(self) -> Step: ...

    def close(self) -> None: ...


class EnvPool:
    pads_with_zeros: ClassVar[bool] = False

    def __init__(
        self, game: str, seeds: np.ndarray, sticky: float, max_steps: int, colour: bool
    ) -> None:
        height, width = SCREEN_SHAPE if colour else FRAME_SHAPE
        self._colour = colour
        self._pool = library("envpool").make(
            game,
            "gymnasium",
            num_envs=len(seeds),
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

    def send(self, actions: np.ndarray) -> None:
        self._pool.send(actions.astype(np.int32))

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

    def close(self) -> None:
        self._pool.close()

    def _arranged(self, observation: np.ndarray) -> np.ndarray:
        return np.moveaxis(observation, 1, -1) if self._colour else observation


class ALE:
    pads_with_zeros: ClassVar[bool] = True

    def __init__(
        self, game: str, seeds: np.ndarray, sticky: float, max_steps: int, colour: bool
    ) -> None:
        height, width = SCREEN_SHAPE if colour else FRAME_SHAPE
        self._colour, self._seeds = colour, seeds
        self._pool = library("ale_py.vector_env").AtariVectorEnv(
            ale_roms()[game],
            len(seeds),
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

    def send(self, actions: np.ndarray) -> None:
        self._pool.send(actions.astype(np.int32))

    def receive(self) -> Step:
        observation, reward, game_over, timed_out, info = self._pool.recv()
        arrival = observation
        if (ended := game_over | timed_out).any():
            arrival = observation.copy()
            arrival[ended] = info["final_obs"][ended]
        observation, arrival = self._arranged(observation), self._arranged(arrival)
        return Step(observation, arrival, reward, info["lives"], game_over, timed_out)

    def close(self) -> None:
        self._pool.close()

    def _arranged(self, observation: np.ndarray) -> np.ndarray:
        return observation[:, 0] if self._colour else observation


SOURCES: dict[str, type[Emulators]] = {"envpool": EnvPool, "ale": ALE}
