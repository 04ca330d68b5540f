"""The steps of deep Q-learning that every training loop shares: act, learn and measure.

`device_loop.py` calls them inside one compiled program, and `host_loop.py` from Python. Every
random number follows from the run's seed, a stream and a counter, so a checkpoint needs no keys.
"""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from wqljax.core.particles import Particles
from wqljax.core.policies import legal_mask
from wqljax.core.rng import GENERATOR, step_keys
from wqljax.deep.agents.base import AgentState, DeepAgent, accepts
from wqljax.deep.spec import Batch, Spec


class Stream(enum.IntEnum):
    """The uses of a run's random numbers. Their order decides what a seed gives."""

    ENVIRONMENT, NETWORK, RESET, ACTION, STEP, EPISODE, SAMPLE, UPDATE = range(8)
    POSTERIOR_STD, EVALUATION, AFTER_TRAINING = range(8, 11)


Keys = dict[Stream, Array]


def stream_keys(seed: Array) -> Keys:
    keys = jax.random.split(jax.random.key(seed, impl=GENERATOR), len(Stream))
    return dict(zip(Stream, keys, strict=True))


def initial_state(agent: DeepAgent, spec: Spec, seed: Array) -> AgentState:
    return agent.init(stream_keys(seed)[Stream.NETWORK], spec)


def act(
    agent: DeepAgent,
    state: AgentState,
    keys: Keys,
    step: Array,
    env_index: Array,
    observation: Any,
    episode: Array,
    mask: Any = None,
) -> Array:
    """The exploring action of one environment. No two episodes of a run share an `episode`."""
    key = step_keys(keys[Stream.ACTION], step + env_index)
    episode_key = step_keys(keys[Stream.EPISODE], episode)
    return _legal(agent, "act", mask, key, state, observation, step=step, episode_key=episode_key)


def act_greedily(
    agent: DeepAgent, state: AgentState, epsilon: Any, key: Array, observation: Any, mask: Any
) -> Array:
    return _legal(agent, "greedy_action", mask, key, state, observation, epsilon)


def own_action(agent: DeepAgent, name: str, mask: Any, *args: Any, **keywords: Any) -> Array:
    """Call the method `name`. A user's override of it need not take a mask."""
    method = getattr(agent, name)
    is_given = mask is not None and accepts(method, "mask")
    return method(*args, **keywords, **({"mask": mask} if is_given else {}))


def _legal(agent: DeepAgent, name: str, mask: Any, *args: Any, **keywords: Any) -> Array:
    """The method's action. If an override chooses an illegal one, `DeepAgent`'s method chooses."""
    action, inherited = own_action(agent, name, mask, *args, **keywords), getattr(DeepAgent, name)
    if mask is None or getattr(type(agent), name) is inherited:
        return action
    is_legal = legal_mask(mask, jnp.shape(mask))[action]
    return jnp.where(is_legal, action, inherited(agent, *args, **keywords, mask=mask))


def learn(
    agent: DeepAgent, state: AgentState, keys: Keys, batch: Batch
) -> tuple[AgentState, Array]:
    """One gradient step, and its loss."""
    return agent.update(step_keys(keys[Stream.UPDATE], state.updates), state, batch)


def td_errors(agent: DeepAgent, state: AgentState, keys: Keys, batch: Batch) -> Array:
    """Those of the gradient step that `learn` makes from the same arguments."""
    return agent.td_errors(step_keys(keys[Stream.UPDATE], state.updates), state, batch)


def posteriors(agent: DeepAgent, state: AgentState, observations: Any) -> Any:
    return jax.vmap(functools.partial(agent.posteriors, state))(observations)


def measure(
    agent: DeepAgent, state: AgentState, replayed: Any, tracked: Any = None
) -> dict[str, Array]:
    """The metrics of the Q-posteriors, at replayed observations and at any that the user tracks."""
    metrics = {"spread": posteriors(agent, state, replayed).std.mean()}
    if tracked is not None:
        q = posteriors(agent, state, tracked)
        metrics |= {"tracked_mean": q.mean, "tracked_std": q.std}
        if isinstance(q, Particles):
            metrics["tracked_particles"] = q.values
    return metrics


@jax.jit
def is_finite(params: Any) -> Array:
    """A network with a NaN acts at random, and its returns must not pass for an agent's.

    The loops check it after each epoch, because no loss has yet shown the last update's effect.
    """
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(params)]).all()
