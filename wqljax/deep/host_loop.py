"""Acting in environments that run on the host, such as Atari emulators: a Python loop."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from wqljax.deep import trainer
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.envs.base import HostEnvs, HostTask, TimeStep
from wqljax.deep.host_run import HostRun, Learner, as_observations
from wqljax.deep.trainer import Stream, stream_keys

_MOST_EVALUATION_ENVS = 32

# From the stacks of frames of several environments to their actions.
Player = Callable[[np.ndarray], np.ndarray]


class Stepper:
    """Advances a run on newly opened environments."""

    def __init__(self, run: HostRun, envs: HostEnvs) -> None:
        self._run, self._envs, (self._stacks, self._masks) = run, envs, envs.reset()
        self._indices = np.arange(len(self._stacks))
        self._scores = np.zeros(len(self._indices))
        self._episodes = np.zeros(len(self._indices), np.uint32)
        self._number_episodes(self._indices)
        run.replay.begin_episodes(self._indices, self._stacks[:, -1])
        self.learner = Learner(run, len(self._indices))

    def step(self) -> np.ndarray:
        """Step every environment. Returns the scores of the games that ended."""
        run, learner, step = self._run, self.learner, np.int32(self._run.counts.steps)
        actions = _act(learner.agent, run.state, learner.seed, step, self._stacks, self._episodes)
        self._envs.send(actions := np.asarray(actions))
        learner.start_updates()
        return self._record(actions, self._envs.receive())

    def _record(self, actions: np.ndarray, step: TimeStep) -> np.ndarray:
        run, ended, self._stacks = self._run, step.ended, step.observation
        run.replay.add(step.final_observation[:, -1], actions, step.reward, step.terminated)
        run.replay.begin_episodes(self._indices[ended], step.observation[ended, -1])
        self._number_episodes(self._indices[step.terminated | ended])
        self._scores += step.score
        scores, self._scores[ended] = self._scores[ended], 0
        run.sums.games += len(scores)
        run.sums.score += float(scores.sum())
        run.counts.steps += len(self._indices)
        return scores

    def _number_episodes(self, indices: np.ndarray) -> None:
        self._episodes[indices] = self._run.counts.episodes + np.arange(len(indices))
        self._run.counts.episodes += len(indices)


def greedy_player(
    agent: DeepAgent, state: AgentState, epsilon: float, random: np.random.Generator
) -> Player:
    def player(stacks: np.ndarray) -> np.ndarray:
        seeds = random.integers(2**32, size=len(stacks), dtype=np.uint32)
        return np.asarray(_act_greedily(agent, state, seeds, stacks, float(epsilon)))

    return player


def play(
    task: HostTask,
    player: Player,
    random: np.random.Generator,
    episodes: int,
    steps: int = 0,
    check_stop: Callable[[], None] = lambda: None,
) -> np.ndarray:
    """The scores of at least `episodes` episodes, and of more until `steps` steps are played.

    Each environment has its share of both, and finishes the episode that it is in. Taking the first
    episodes to end would favour the short ones.
    """
    count = math.ceil(episodes / math.ceil(episodes / _MOST_EVALUATION_ENVS))
    episodes_left = (episodes + np.arange(count)) // count
    scores, running, is_playing, played = [], np.zeros(count), np.ones(count, bool), 0
    with task.open(count, random) as envs:
        stacks, _ = envs.reset()
        while is_playing.any():
            envs.send(player(stacks))
            step = envs.receive()
            stacks, played = step.observation, played + count
            running += step.score
            counted = step.ended & is_playing
            scores += running[counted].tolist()
            running[step.ended] = 0
            episodes_left -= counted
            is_playing &= ~(counted & (episodes_left <= 0) & (played >= steps))
            check_stop()
    return np.array(scores)


@jax.jit
def _act(
    agent: DeepAgent, state: AgentState, seed: Array, step: Array, stacks: Array, episodes: Array
) -> Array:
    act = functools.partial(trainer.act, agent, state, stream_keys(seed), step)
    return jax.vmap(act)(jnp.arange(len(stacks)), as_observations(stacks, state.spec), episodes)


@jax.jit
def _act_greedily(
    agent: DeepAgent, state: AgentState, seeds: Array, stacks: Array, epsilon: ArrayLike
) -> Array:
    """`seeds` holds a fresh random number for each environment."""

    def act(seed: Array, observation: Array) -> Array:
        key = stream_keys(seed)[Stream.EVALUATION]
        return agent.greedy_action(key, state, observation, epsilon)

    return jax.vmap(act)(seeds, as_observations(stacks, state.spec))
