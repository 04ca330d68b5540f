"""The state of one run on the host, and its updates from the replay buffer."""

import dataclasses
import enum
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wqljax.deep import trainer
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.envs.base import HostTask
from wqljax.deep.replay import FrameReplay, Transitions
from wqljax.deep.spec import Batch, Spec
from wqljax.deep.trainer import stream_keys


class HostStream(enum.IntEnum):
    """The uses of NumPy's random numbers. Their order decides what a seed gives."""

    TRAINING, REPLAY, POSTERIOR_STD, EVALUATION, AFTER_TRAINING, UNIFORM = range(6)


def generator(seed: int, stream: HostStream, counter: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, counter])


@dataclasses.dataclass
class Counts:
    steps: int = 0
    updates: int = 0
    # Episodes as the agent sees them, so on Atari a new one begins with each life. Bootstrapped DQN
    # draws a head for each. `Sums.games` and the metrics count whole games instead.
    episodes: int = 0
    # Epochs that have been evaluated.
    epochs: int = 0
    # The step by which the loss was first not finite, or 0.
    nan_step: int = 0
    # A run that has lost its replay skips its updates until this step. `updates` counts those too.
    refilled_at: int = 0


@dataclasses.dataclass
class Sums:
    """Over the epoch so far."""

    games: int = 0
    score: float = 0.0
    updates: int = 0
    loss: float = 0.0


@dataclasses.dataclass(kw_only=True)
class HostRun:
    """The whole state of one run, but for its environments, which cannot be saved.

    Checkpoints store the field names of `Counts` and `Sums`.
    """

    task: HostTask
    agent: DeepAgent
    seed: int
    state: AgentState
    replay: FrameReplay
    counts: Counts = dataclasses.field(default_factory=Counts)
    sums: Sums = dataclasses.field(default_factory=Sums)

    def posterior_std(self) -> float:
        random = generator(self.seed, HostStream.POSTERIOR_STD, self.counts.steps)
        frames = self.replay.sample(random, (self.agent.batch_size,)).frames
        return float(_measure(self.agent, self.state, frames[:, :-1])["spread"])


class Learner:
    """Makes the updates that are due. The device computes them while the environments step."""

    def __init__(self, run: HostRun, num_envs: int) -> None:
        self._run, self._num_envs = run, num_envs
        # Copied to the device once, and not at every call.
        self.agent, self.seed = jax.device_put((run.agent, np.uint32(run.seed)))
        self._batches: Transitions | None = None
        self._loss: Any = None

    def start_updates(self) -> None:
        """Start the updates that are due, and sample the next batches meanwhile."""
        self.wait()
        if self._start_updates():
            self._batches = self._sample()

    def finish_updates(self) -> None:
        """Make the updates that are due after the latest step, and wait for them."""
        self.wait()
        if self._start_updates():
            self._batches = None
            self.wait()

    def wait(self) -> None:
        """Wait for the updates under way, and count their loss."""
        if self._loss is not None:
            counts, loss, self._loss = self._run.counts, float(self._loss), None
            self._run.sums.loss += loss
            if not math.isfinite(loss):
                counts.nan_step = counts.nan_step or counts.steps

    def _start_updates(self) -> bool:
        run, agent = self._run, self._run.agent
        # The first update follows `learning_starts` by `steps_per_update` steps. In the device
        # loop it comes at `learning_starts`. Each rule is released, and decides what a seed gives.
        due = max(0, run.counts.steps - agent.learning_starts) // agent.steps_per_update
        if run.counts.steps <= run.counts.refilled_at:
            run.counts.updates = due
        if not (count := due - run.counts.updates):
            return False
        batches = self._sample() if self._batches is None else self._batches
        run.state, self._loss = learn(self.agent, run.state, self.seed, batches, np.int32(count))
        run.counts.updates += count
        run.sums.updates += count
        return True

    def _sample(self) -> Transitions:
        """As many batches as can be due after one step of all environments."""
        run, agent = self._run, self._run.agent
        shape = (math.ceil(self._num_envs / agent.steps_per_update), agent.batch_size)
        random = generator(run.seed, HostStream.REPLAY, run.counts.updates)
        return jax.device_put(run.replay.sample(random, shape))


initial_state = jax.jit(trainer.initial_state, static_argnums=1)


@functools.partial(jax.jit, donate_argnums=1)
def learn(
    agent: DeepAgent, state: AgentState, seed: Array, batches: Transitions, count: Array
) -> tuple[AgentState, Array]:
    """An update on each of the first `count` batches, and the sum of their losses.

    One call makes them all, because on a CPU each call allocates its scratch memory anew.
    """
    keys = stream_keys(seed)

    def update(index: Array, carry: tuple[AgentState, Array]) -> tuple[AgentState, Array]:
        state, total = carry
        frames, action, reward, terminated, masks = jax.tree.map(lambda x: x[index], batches)
        before, after = (as_observations(x, state.spec) for x in (frames[:, :-1], frames[:, 1:]))
        action = action.astype(jnp.int32)
        batch = Batch(before, action, reward, after, terminated, next_action_mask=masks)
        state, loss = trainer.learn(agent, state, keys, batch)
        return state, total + loss

    return lax.fori_loop(0, count, update, (state, jnp.float32(0)))


def as_observations(stacks: Array, spec: Spec) -> Array:
    """From [batch, depth, *frame] to what the agent sees, which has the newest frame last."""
    shape = () if spec.discrete else spec.observation_shape
    return jnp.moveaxis(stacks, 1, -1).reshape(len(stacks), *shape)


@jax.jit
def _measure(agent: DeepAgent, state: AgentState, stacks: Array) -> dict[str, Array]:
    return trainer.measure(agent, state, as_observations(stacks, state.spec))
