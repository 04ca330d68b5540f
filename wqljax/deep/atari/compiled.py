"""What runs on the device: acting for all emulators, and a round of updates.

Stacks arrive as the emulators give them, [..., 4, 84, 84], and an agent sees them channels last.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from wqljax.core.posterior import Posterior
from wqljax.core.rng import step_keys
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.loop import Stream, stream_keys
from wqljax.deep.replay.host import Transitions
from wqljax.deep.spec import Batch, Spec


@functools.partial(jax.jit, static_argnums=1)
def initial_state(agent: DeepAgent, spec: Spec, seed: Array) -> AgentState:
    return agent.init(stream_keys(seed)[Stream.NETWORK], spec)


@jax.jit
def explore(
    agent: DeepAgent, state: AgentState, seed: Array, step: Array, stacks: Array, episodes: Array
) -> Array:
    """`episodes` holds a number for each emulator's episode, which no other episode has."""
    keys = stream_keys(seed)

    def act(index: Array, stack: Array, episode: Array) -> Array:
        key = step_keys(keys[Stream.ACTION], step + index)
        episode_key = step_keys(keys[Stream.EPISODE], episode)
        return agent.act(key, state, _as_seen(stack), step=step, episode_key=episode_key)

    return jax.vmap(act)(jnp.arange(len(stacks)), stacks, episodes)


@jax.jit
def exploit(
    agent: DeepAgent, state: AgentState, seeds: Array, stacks: Array, epsilon: ArrayLike
) -> Array:
    """`seeds` holds a fresh random number for each emulator."""

    def act(seed: Array, stack: Array) -> Array:
        key = stream_keys(seed)[Stream.EVALUATION]
        return agent.greedy_action(key, state, _as_seen(stack), epsilon)

    return jax.vmap(act)(seeds, stacks)


@functools.partial(jax.jit, donate_argnums=1)
def learn(
    agent: DeepAgent, state: AgentState, seed: Array, batches: Transitions, count: Array
) -> tuple[AgentState, Array]:
    """An update on each of the first `count` batches, and the sum of their losses.

    One call makes them all, because on a CPU each call pays again for its scratch memory.
    """
    update_key = stream_keys(seed)[Stream.UPDATE]

    def update(index: Array, carry: tuple[AgentState, Array]) -> tuple[AgentState, Array]:
        state, total = carry
        frames, action, reward, terminated = (jnp.asarray(x)[index] for x in batches)
        before, after = _as_seen(frames[:, :-1]), _as_seen(frames[:, 1:])
        batch = Batch(before, action.astype(jnp.int32), reward, after, terminated)
        state, loss = agent.update(step_keys(update_key, state.updates), state, batch)
        return state, total + loss

    return lax.fori_loop(0, count, update, (state, jnp.float32(0)))


@jax.jit
def posteriors(agent: DeepAgent, state: AgentState, stacks: Array) -> Posterior:
    return jax.vmap(lambda stack: agent.posteriors(state, _as_seen(stack)))(stacks)


@jax.jit
def spread(agent: DeepAgent, state: AgentState, stacks: Array) -> Array:
    return posteriors(agent, state, stacks).std.mean()


def _as_seen(stacks: Array) -> Array:
    return jnp.moveaxis(stacks, -3, -1)
