"""Trained policies: reading them from a checkpoint, and evaluating them."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.checks import check_count, check_number, is_traced
from wqljax.core.posterior import Posterior
from wqljax.deep import device_loop, host_loop, host_run, trainer
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.envs import make_task
from wqljax.deep.envs.base import DeviceTask, HostTask, Task
from wqljax.deep.envs.finite import FiniteTask
from wqljax.deep.envs.gymnax import GymnaxTask, as_trained
from wqljax.deep.spec import Spec
from wqljax.deep.stored_runs import RunIndex, StoredRun, find_run
from wqljax.deep.trainer import Stream, is_finite, stream_keys
from wqljax.environments.faults import located
from wqljax.environments.spaces import MASK_KEY
from wqljax.experiments import checkpoint
from wqljax.experiments.archives import DamagedFileError, unflatten
from wqljax.experiments.grid import settings_of, with_settings
from wqljax.experiments.identity import describe, differences
from wqljax.experiments.rebuilding import from_description, outline, without
from wqljax.experiments.runner import fixed_numerics
from wqljax.experiments.saved_runs import advising_deletion
from wqljax.pytrees import frozen

# A policy can do without these, so a user's own code in them need not be at hand.
_ONLY_FOR_LEARNING = ("optimizer", "regularizer")


class MissingAgentError(ValueError):
    """A stored policy uses a user's class, and `like` was not given."""


class OtherAgentError(ValueError):
    """`like` is not the agent that a run trained."""


@frozen
class Policy:
    """An agent with one run's state. `policy(observation)` is the greedy action.

    Attributes:
        seed: the run's, which picks its instance of a `lambda key: env`.
        step: how many steps it was trained for.
    """

    agent: DeepAgent
    state: AgentState
    seed: int = 0
    step: int = 0

    def __call__(self, observation: Any, key: Array | None = None, *, mask: Any = None) -> Array:
        """The observation and the action are the environment's own, as its spaces number them.

        Args:
            key: breaks ties. Without one, a tie always falls the same way.
            mask: true for the legal actions; by default `observation["action_mask"]`. A policy
                that was trained with masks needs one of the two.
        """
        self.state.spec.check_discrete(observation)
        mask = _checked_mask(self.state.spec, observation, mask)
        return _greedy_action(self.agent, self.state, observation, key, mask)

    def posteriors(self, observation: Any) -> Posterior:
        """Of every action, in order. An illegal action's was never trained."""
        spec = self.state.spec
        spec.check_discrete(observation)
        return self.agent.posteriors(self.state, spec.from_zero(observation))


def _checked_mask(spec: Spec, observation: Any, mask: Any) -> Any:
    if mask is None and isinstance(observation, Mapping) and MASK_KEY in observation:
        if spec.masked:
            mask = observation[MASK_KEY]
        else:
            warnings.warn(
                "this policy was trained without the action mask, so it ignores the one in the "
                "observation. To apply it, pass mask=observation['action_mask']",
                stacklevel=3,
            )
    if mask is None:
        if spec.masked:
            raise ValueError(
                "this policy was trained with action masks, so its values for illegal actions mean "
                "nothing. Pass the legal actions, as in mask=info['action_mask'] or "
                "mask=mdp.available[state]"
            )
        return None
    mask = (jnp if is_traced(mask) else np).asarray(mask)
    if mask.size != spec.num_actions:
        raise ValueError(
            f"mask needs one entry for each of the {spec.num_actions} actions, got shape "
            f"{list(mask.shape)}"
        )
    if not is_traced(mask) and not mask.any():
        raise ValueError("the action mask has no legal action")
    return mask.ravel() != 0


def load_policy(
    path: str | os.PathLike[str], /, *, like: DeepAgent | None = None, **where: Any
) -> Policy:
    """The latest policy of one run in a checkpoint folder, finished or not.

    Args:
        path: the folder of `train(checkpoint=...)` or `wqljax train --out`.
        like: the agent that was trained. Needed only if it, or its torso, is a class of your own.
            The run's recorded hyperparameters replace its own.
        where: the run's coordinates, like `seed=3, agent="pdqn"`. The seed defaults to the first.
            If calls have numbered their `settings` differently, give the hyperparameters' values.
    """
    stored = StoredTraining(Path(path).expanduser())
    if (policy := stored.policy(find_run(stored.runs, where), like)) is None:
        raise FileNotFoundError(f"{stored.folder} has no checkpoint of that run yet")
    return policy


def evaluate(
    policy: Policy,
    env: Any,
    env_params: Any = None,
    *,
    episodes: int = 100,
    epsilon: float = 0.0,
    seed: int = 0,
) -> np.ndarray:
    """The undiscounted returns of whole greedy episodes, which training has not seen.

    `env` is as in `train`: a `lambda key: env` gives the policy the instance that it trained on.
    """
    episodes = check_count("episodes", episodes, 1, 2**16)
    with fixed_numerics():
        task: Any = make_task(env, env_params)
        seed = check_evaluation(policy, task, epsilon, seed)
        if isinstance(task, GymnaxTask):
            task = as_trained(task, policy.state.spec)
        if isinstance(task, FiniteTask) and not task.max_episode_steps:
            raise ValueError(
                f"{task.name} has no time limit, so an episode may never end. Evaluate on "
                "mdp.replace(criterion='discounted', horizon=N), or read the exact greedy_return "
                "in the training's results"
            )
        if not is_finite(policy.state.params):
            return np.full(episodes, np.nan, float if isinstance(task, HostTask) else np.float32)
        if isinstance(task, HostTask):
            random = host_run.generator(int(policy.seed), host_run.HostStream.AFTER_TRAINING, seed)
            player = host_loop.greedy_player(policy.agent, policy.state, epsilon, random)
            with located(f"the policy of seed={policy.seed}, evaluated with seed={seed}"):
                return host_loop.play(task, player, random, episodes)
        seeds = np.array([policy.seed, seed], np.uint32)
        return np.asarray(_returns(task, episodes, policy.agent, policy.state, seeds, epsilon))


def check_evaluation(policy: Policy, task: Task, epsilon: float, seed: int) -> int:
    """Returns the seed."""
    check_number("epsilon", epsilon, 0, 1)
    trained, given = ((x.observation_shape, x.num_actions) for x in (policy.state.spec, task.spec))
    if trained != given:
        raise ValueError(
            f"the policy has observations {list(trained[0])} and {trained[1]} actions, and "
            f"{task.name} has {list(given[0])} and {given[1]}"
        )
    return check_count("seed", seed, 0, 2**32 - 1)


class StoredTraining:
    """Read-only access to a training's checkpoint, which may still be running."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._manifest = folder, checkpoint.read_manifest(folder)
        if self._manifest["kind"] != "training":
            raise FileNotFoundError(f"no checkpoint of a training in {folder}: it holds a sweep")
        self._index = RunIndex(self._manifest)
        self.runs, self.tasks = self._index.runs, self._index.tasks
        self._list_shards()

    def policy(self, run: StoredRun, like: DeepAgent | None = None) -> Policy | None:
        """The run's latest policy, or None if it has not been saved yet."""
        agent = rebuild(self._index.agents[run.position], like)
        if (found := self._latest_state(run)) is None:
            return None
        spec, (steps, arrays) = Spec(**self._index.specs[run.task]), found
        with fixed_numerics():
            shapes = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
        state = unflatten(arrays, dataclasses.replace(shapes, optimizer_state=None))
        state = jax.tree.map(jnp.asarray, state)
        return Policy(agent=agent, state=state, seed=run.labels["seed"], step=steps)

    def _list_shards(self) -> None:
        self._shards, self._damaged = checkpoint.find_shards(self.folder, self._manifest)
        self._latest, numbers = {}, self._index.numbers
        for shard in sorted(self._shards, key=lambda shard: shard.length):
            # A running training may have added an experiment since the manifest was read.
            if shard.experiment < len(numbers):
                tasks, positions = numbers[shard.experiment]
                for row, (at, seed) in enumerate(zip(shard.positions, shard.seeds, strict=True)):
                    self._latest[tasks[shard.task], positions[at], int(seed)] = shard, row

    def _latest_state(self, run: StoredRun) -> tuple[int, dict[str, np.ndarray]] | None:
        try:
            if found := self._latest.get((run.task, run.position, run.labels["seed"])):
                shard, row = found
                with advising_deletion(shard.path):
                    return shard.steps, {name: x[row] for name, x in shard.read("agent").items()}
            # The run may be in a shard whose header cannot be read.
            for error in self._damaged.values():
                raise error
        except DamagedFileError:
            if all(path.exists() for path in (*self._damaged, *(x.path for x in self._shards))):
                raise
            # A running training has replaced a shard since the folder was listed.
            self._list_shards()
            return self._latest_state(run)
        return None


def rebuild(record: Any, like: Any) -> Any:
    """The agent that `record` describes. `like` supplies a user's classes, but not their values."""

    def own_part(part: Any, path: tuple[str, ...]) -> Any:
        return _like(part, functools.reduce(lambda x, name: getattr(x, name, None), path, like))

    return from_description(without(record, _ONLY_FOR_LEARNING), own_part)


def _like(record: dict[str, Any], like: Any) -> Any:
    """`like`, an object of a user's class, with the recorded values in place of its own."""
    if like is None:
        raise MissingAgentError(
            f"this policy uses {record.get('type', 'code')}, which is not part of wqljax; in "
            "Python, pass the agent that was trained: load_policy(folder, like=agent)"
        )

    def outline_of(value: Any) -> Any:
        return outline(without(describe(value), _ONLY_FOR_LEARNING))

    settings = record.get("settings", {})
    changes = {
        name: rebuild(settings[name], own)
        for name, own in settings_of(like).items()
        if name in settings and outline_of(own) != outline(settings[name])
    }
    rebuilt = with_settings(like, changes)
    if wrong := differences(outline(record), outline_of(rebuilt), type(like).__name__):
        raise OtherAgentError(f"`like` is not the agent that this run trained: {wrong[0]}")
    return rebuilt


@jax.jit
def _greedy_action(
    agent: DeepAgent, state: AgentState, observation: Any, key: Array | None, mask: Any
) -> Array:
    key, seen = jax.random.key(0) if key is None else key, state.spec.from_zero(observation)
    return trainer.act_greedily(agent, state, 0.0, key, seen, mask) + state.spec.action_start


@functools.partial(jax.jit, static_argnums=(0, 1))
def _returns(
    task: DeviceTask,
    episodes: int,
    agent: DeepAgent,
    state: AgentState,
    seeds: Array,
    epsilon: float,
) -> Array:
    keys, policy = stream_keys(seeds[0]), device_loop.greedy_policy(agent, state, epsilon)
    key = jax.random.fold_in(keys[Stream.AFTER_TRAINING], seeds[1])
    return device_loop.play(task, task.instance(keys[Stream.ENVIRONMENT]), policy, key, episodes)
