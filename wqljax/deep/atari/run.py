"""One Atari training's state, and the step that overlaps emulation, sampling and learning."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.atari import compiled
from wqljax.deep.envs.atari import Emulators, Step, Use, generator
from wqljax.deep.replay.host import FrameReplay, Transitions


@dataclasses.dataclass
class Counts:
    steps: int = 0
    updates: int = 0
    # Lives begun, which numbers them for an agent that follows one head.
    episodes: int = 0
    # Epochs that have been evaluated and reported.
    epochs: int = 0
    # The step by which the loss was first not finite, or 0.
    nan_step: int = 0


@dataclasses.dataclass
class Sums:
    """Over the epoch so far."""

    games: int = 0
    score: float = 0.0
    updates: int = 0
    loss: float = 0.0


@dataclasses.dataclass(kw_only=True)
class Run:
    """All that the rest of a training depends on. Random numbers follow from seed and counts."""

    agent: DeepAgent
    seed: int
    state: AgentState
    replay: FrameReplay
    # Each curve, with NaN for the epochs to come.
    reports: dict[str, np.ndarray]
    counts: Counts = dataclasses.field(default_factory=Counts)
    sums: Sums = dataclasses.field(default_factory=Sums)

    def spread(self) -> float:
        random = generator(self.seed, Use.SPREAD, self.counts.steps)
        frames = self.replay.sample(random, (self.agent.batch_size,)).frames
        return float(compiled.spread(self.agent, self.state, frames[:, :-1]))


class Stepper:
    """Advances a run on emulators that start afresh.

    Attributes:
        scores: of the games that ended at the latest step.
    """

    def __init__(self, run: Run, emulators: Emulators) -> None:
        self._run, self._emulators = run, emulators
        self._stacks, self._lives = emulators.reset()
        self._envs = np.arange(len(self._stacks))
        self._running = np.zeros(len(self._envs))
        self._episodes = np.zeros(len(self._envs), np.uint32)
        self._begin_episodes(self._envs)
        run.replay.begin_games(self._envs, self._stacks[:, -1])
        # On the device once, and not at every call.
        self._agent, self._seed = jax.device_put((run.agent, np.uint32(run.seed)))
        self._batches: Transitions | None = None
        self._loss: Any = None
        self.scores = np.zeros(0)

    def step(self) -> None:
        """A step of every emulator. Meanwhile the device learns, and this thread samples."""
        run, step = self._run, np.int32(self._run.counts.steps)
        actions = np.asarray(
            compiled.explore(self._agent, run.state, self._seed, step, self._stacks, self._episodes)
        )
        self._emulators.send(actions)
        self.wait()
        if self._start_learning():
            self._batches = self._sample()
        self._record(actions, self._emulators.receive())

    def catch_up(self) -> None:
        """Make the updates that the latest step has earned, and wait for them."""
        self.wait()
        if self._start_learning():
            self._batches = None
            self.wait()

    def wait(self) -> None:
        """For the updates under way, and count their loss. It changes nothing that is learned."""
        if self._loss is not None:
            counts, loss, self._loss = self._run.counts, float(self._loss), None
            self._run.sums.loss += loss
            if not math.isfinite(loss):
                counts.nan_step = counts.nan_step or counts.steps

    def _start_learning(self) -> bool:
        run, agent = self._run, self._run.agent
        earned = max(0, run.counts.steps - agent.learning_starts) // agent.steps_per_update
        if not (count := earned - run.counts.updates):
            return False
        batches = self._sample() if self._batches is None else self._batches
        run.state, self._loss = compiled.learn(
            self._agent, run.state, self._seed, batches, np.int32(count)
        )
        run.counts.updates += count
        run.sums.updates += count
        return True

    def _sample(self) -> Transitions:
        """As many batches as one step of the emulators can earn."""
        run, agent = self._run, self._run.agent
        shape = (math.ceil(len(self._envs) / agent.steps_per_update), agent.batch_size)
        return jax.device_put(
            run.replay.sample(generator(run.seed, Use.REPLAY, run.counts.updates), shape)
        )

    def _record(self, actions: np.ndarray, step: Step) -> None:
        run, ended = self._run, step.ended
        terminated = step.game_over | (~ended & (step.lives < self._lives))
        run.replay.add(step.arrival[:, -1], actions, np.clip(step.reward, -1, 1), terminated)
        run.replay.begin_games(self._envs[ended], step.observation[ended, -1])
        self._begin_episodes(self._envs[terminated | ended])
        self._stacks, self._lives = step.observation, step.lives
        self._running += step.reward
        self.scores, self._running[ended] = self._running[ended], 0
        run.sums.games += len(self.scores)
        run.sums.score += float(self.scores.sum())
        run.counts.steps += len(self._envs)

    def _begin_episodes(self, envs: np.ndarray) -> None:
        self._episodes[envs] = self._run.counts.episodes + np.arange(len(envs))
        self._run.counts.episodes += len(envs)
