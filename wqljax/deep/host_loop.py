"""Acting in environments that run on the host, as Gymnasium's and Atari's do: a Python loop."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.deep import trainer
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.envs.base import HostEnvs, HostTask, TimeStep
from wqljax.deep.host_run import HostRun, Learner, as_observations
from wqljax.deep.packing import Packed, on_calling_thread, pack, unpack
from wqljax.deep.trainer import Stream, stream_keys
from wqljax.environments.faults import FaultyEnvironmentError

_MOST_EVALUATION_ENVS = 32

# From the stacks of frames of several environments, and any action masks, to their actions.
Player = Callable[[np.ndarray, np.ndarray | None], np.ndarray]


class Stepper:
    """Advances a run on newly opened environments."""

    def __init__(self, run: HostRun, envs: HostEnvs) -> None:
        self._run, self._envs, (self._stacks, self._masks) = run, envs, envs.reset()
        self._indices = np.arange(len(self._stacks))
        self._scores = np.zeros(len(self._indices))
        # For each environment: the run's step, its turn in that step, and its episode's number.
        # They are one array, because each argument of a compiled call takes time.
        self._counters = np.zeros((3, len(self._indices)), np.uint32)
        self._steps, self._turns, self._episodes = self._counters
        self._turns[:] = self._indices
        self._number_episodes(self._indices)
        self._begin_episodes(self._indices)
        self.learner = Learner(run, len(self._indices))

    def step(self) -> np.ndarray:
        """Step every environment. Returns the scores of the episodes that ended."""
        run, learner, self._steps[:] = self._run, self.learner, self._run.counts.steps
        if run.saves_calls:
            # A call whose inputs are not ready would go to another thread.
            learner.wait()
        seen = (self._counters, self._stacks, self._masks)
        actions = np.asarray(_act(learner.agent, run.stored_state, learner.seed, *seen))
        self._envs.send(actions)
        learner.start_updates()
        return self._record(actions, self._envs.receive())

    def _record(self, actions: np.ndarray, step: TimeStep) -> np.ndarray:
        run, ended = self._run, step.ended
        self._stacks, self._masks = step.observation, step.action_mask
        arrival = (step.final_observation[:, -1], actions, step.reward, step.terminated)
        if step.resetting is None:
            began, count = ended, len(ended)
            run.replay.add(*arrival, step.final_action_mask)
        else:
            began, moved = step.resetting, self._indices[~step.resetting]
            count, masks = len(moved), _rows(step.final_action_mask, moved)
            frames, actions, rewards, terminated = (x[moved] for x in arrival)
            run.replay.add(frames, actions, rewards, terminated, masks, moved)
            # Those that are about to reset take no turn, so no two actions share a key.
            self._turns[~ended] = self._indices[: np.count_nonzero(~ended)]
        run.counts.steps += count
        self._scores += step.score
        # On a few numbers, `any` of a list is quicker than NumPy's.
        if any(began.tolist()):
            self._begin_episodes(self._indices[began])
        if not any(ended.tolist() + step.terminated.tolist()):
            return self._scores[:0]
        self._number_episodes(self._indices[step.terminated | ended])
        scores, self._scores[ended] = self._scores[ended], 0
        run.sums.games += len(scores)
        run.sums.score += float(scores.sum())
        return scores

    def _begin_episodes(self, indices: np.ndarray) -> None:
        first = (self._stacks[indices, -1], _rows(self._masks, indices))
        self._run.replay.begin_episodes(indices, *first)

    def _number_episodes(self, indices: np.ndarray) -> None:
        self._episodes[indices] = self._run.counts.episodes + np.arange(len(indices))
        self._run.counts.episodes += len(indices)


def greedy_player(
    agent: DeepAgent, state: AgentState, epsilon: float, random: np.random.Generator
) -> Player:
    packed = pack(jax.device_put((agent, state, float(epsilon))))

    def player(stacks: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        seeds = random.integers(2**32, size=len(stacks), dtype=np.uint32)
        return np.asarray(_act_greedily(packed, seeds, stacks, masks))

    return player


def uniform_player(num_actions: int, random: np.random.Generator) -> Player:
    def player(stacks: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if masks is None:
            # With `size`, a call takes as long as several without.
            return np.array([random.integers(num_actions) for _ in range(len(stacks))])
        return np.where(masks, random.random(masks.shape), -1).argmax(1)

    return player


def play(
    task: HostTask,
    player: Player,
    random: np.random.Generator,
    episodes: int,
    steps: int = 0,
    check_stop: Callable[[], None] = lambda: None,
    most_envs: int = _MOST_EVALUATION_ENVS,
) -> np.ndarray:
    """The scores of at least `episodes` episodes, and of more until `steps` steps are played.

    Each environment has its share of both, and finishes the episode that it is in. Taking the first
    episodes to end would favour the short ones.
    """
    most = 1 if task.has_window else most_envs
    count = task.num_envs or math.ceil(episodes / math.ceil(episodes / most))
    episodes_left = (episodes + np.arange(count)) // count
    scores, played, cutoff = [], 0, task.evaluation_cutoff or math.inf
    # An environment whose episode is cut off stops. New ones then play what is left of its share.
    while (is_playing := episodes_left > 0).any():
        # Each episode's score so far, and the step after which it began.
        running, began, step_number = np.zeros(count), np.zeros(count, int), 0
        try:
            with task.open(count, random) as envs:
                stacks, masks = envs.reset()
                while True:
                    played, step_number = played + count, step_number + 1
                    envs.send(player(stacks, masks))
                    step = envs.receive()
                    check_stop()
                    stacks, masks = step.observation, step.action_mask
                    running += step.score
                    if step.resetting is not None:
                        began[step.resetting] = step_number
                    if not any(step.ended.tolist()) and step_number < cutoff:
                        continue
                    is_cut = (step_number - began >= cutoff) & ~step.ended & is_playing
                    counted = step.ended & is_playing | is_cut
                    scores += running[counted].tolist()
                    running[step.ended], began[step.ended] = 0, step_number
                    episodes_left -= counted
                    is_playing &= ~(counted & (episodes_left <= 0) & (played >= steps) | is_cut)
                    if is_cut.any():
                        _warn_of_cutoff(task)
                    if not is_playing.any():
                        break
        except FaultyEnvironmentError as fault:
            fault.locate(f"step {played // count:,} of the evaluation")
            raise
    return np.array(scores)


def _warn_of_cutoff(task: HostTask) -> None:
    warnings.warn(
        f"{task.name} declares no time limit, and an evaluation episode was cut off after "
        f"{task.evaluation_cutoff:,} steps, with its return so far. To choose the limit, give "
        "gymnasium.make the option max_episode_steps, or use the wrapper TimeLimit",
        stacklevel=2,
    )


def _rows(masks: np.ndarray | None, indices: np.ndarray) -> np.ndarray | None:
    return None if masks is None else masks[indices]


@jax.jit
def _act(agent: Any, state: Any, seed: Array, counters: Array, stacks: Array, masks: Any) -> Array:
    if isinstance(state, Packed):
        counters = on_calling_thread(counters)
    agent, state = unpack(agent), unpack(state)
    (steps, turns), episodes = counters[:2].astype(jnp.int32), counters[2]
    act = functools.partial(trainer.act, agent, state, stream_keys(seed), steps[0])
    observations = as_observations(stacks, state.spec, agent.encoding)
    return jax.vmap(act)(turns, observations, episodes, masks)


@jax.jit
def _act_greedily(packed: Packed, seeds: Array, stacks: Array, masks: Any) -> Array:
    """`seeds` holds a fresh random number for each environment."""
    agent, state, epsilon = unpack(packed)

    def act(seed: Array, observation: Array, mask: Any) -> Array:
        key = stream_keys(seed)[Stream.EVALUATION]
        return trainer.act_greedily(agent, state, epsilon, key, observation, mask)

    return jax.vmap(act)(on_calling_thread(seeds), as_observations(stacks, state.spec), masks)
