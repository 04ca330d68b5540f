"""A trained policy: read from a checkpoint, and played."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.checks import check_count, check_number, unknown_name
from wqljax.core.posterior import Posterior
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.envs.gymnax import Task, make_task, play
from wqljax.deep.loop import Stream, stream_keys
from wqljax.deep.rebuilding import rebuild
from wqljax.deep.spec import Spec
from wqljax.experiments import checkpoints
from wqljax.experiments.runner import fixed_numerics
from wqljax.pytrees import frozen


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

    def __call__(self, observation: Any, key: Array | None = None) -> Array:
        """`key` breaks ties. Without one, a tie always falls the same way."""
        return _greedy_action(self.agent, self.state, observation, key)

    def posteriors(self, observation: Any) -> Posterior:
        return self.agent.posteriors(self.state, observation)


def load_policy(
    path: str | os.PathLike[str], /, *, like: DeepAgent | None = None, **where: Any
) -> Policy:
    """The latest policy of one run in a checkpoint folder, finished or not.

    Args:
        path: the folder of `train(checkpoint=...)` or `wqljax train --out`.
        like: the agent that was trained. Needed only if it, or its torso, is a class of your own.
            The run's recorded settings replace its own.
        where: the run's coordinates, like `seed=3, agent="pdqn"`. The seed defaults to the first.
    """
    folder = Path(path).expanduser()
    manifest = checkpoints.read_manifest(folder)
    batch, row, run = _find_run(manifest["index"]["batches"], where)
    agent = rebuild(manifest["index"]["agents"][run["agent"]], like)
    spec = Spec(**manifest["index"]["specs"][run["task"]])
    epochs, arrays = checkpoints.load_latest(folder, batch, "agent")
    stored = {name: x[row] for name, x in arrays.items()}
    with fixed_numerics():
        shapes = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
    state = checkpoints.unflatten(stored, dataclasses.replace(shapes, optimizer_state=None))
    # An Atari checkpoint can fall within an epoch, and says where.
    step = int(stored.get("step", epochs * manifest["experiment"]["epoch_steps"]))
    return Policy(
        agent=agent, state=jax.tree.map(jnp.asarray, state), seed=run["labels"]["seed"], step=step
    )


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
    seed = check_count("seed", seed, 0, 2**32 - 1)
    check_number("epsilon", epsilon, 0, 1)
    with fixed_numerics():
        task = make_task(env, env_params)
        check_fits(policy, task.spec, task.name)
        if not is_sound(policy.state):
            return np.full(episodes, np.nan, np.float32)
        seeds = np.array([policy.seed, seed], np.uint32)
        return np.asarray(_returns(task, episodes, policy.agent, policy.state, seeds, epsilon))


def check_fits(policy: Policy, spec: Spec, task: str) -> None:
    trained, given = ((s.observation_shape, s.num_actions) for s in (policy.state.spec, spec))
    if trained != given:
        raise ValueError(
            f"the policy has observations {list(trained[0])} and {trained[1]} actions, and "
            f"{task} has {list(given[0])} and {given[1]}"
        )


def is_sound(state: AgentState) -> bool:
    """A network of NaNs acts at random, and its returns must not pass for an agent's."""
    return all(np.isfinite(x).all() for x in jax.tree.leaves(state.params))


@jax.jit
def _greedy_action(
    agent: DeepAgent, state: AgentState, observation: Any, key: Array | None
) -> Array:
    return agent.greedy_action(jax.random.key(0) if key is None else key, state, observation)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _returns(
    task: Task, episodes: int, agent: DeepAgent, state: AgentState, seeds: Array, epsilon: float
) -> Array:
    def act(key: Array, observation: Any) -> Array:
        return agent.greedy_action(key, state, observation, epsilon)

    keys = stream_keys(seeds[0])
    key = jax.random.fold_in(keys[Stream.AFTERWARDS], seeds[1])
    return play(task.instance(keys[Stream.ENVIRONMENT]), task.params, act, key, episodes)


def _find_run(batches: list[list[Any]], where: dict[str, Any]) -> tuple[int, int, dict[str, Any]]:
    runs = [(batch, row, run) for batch, rows in enumerate(batches) for row, run in enumerate(rows)]
    first = runs[0][2]["labels"]
    for dim in where.keys() - first.keys():
        raise ValueError(unknown_name("coordinate", dim, first))
    for dim in first:
        known = list(dict.fromkeys(run["labels"][dim] for *_, run in runs))
        if dim not in where and dim != "seed" and len(known) > 1:
            raise ValueError(f"the checkpoint has several runs: give {dim}=, one of {known}")
        label = where.get(dim, known[0])
        if label not in known:
            raise ValueError(f"the checkpoint has no {dim} {label!r}; it has {known!s:.200}")
        runs = [entry for entry in runs if entry[2]["labels"][dim] == label]
    return runs[0]
