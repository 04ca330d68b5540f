"""Optimistic Gaussian WQL as one would first write it in JAX: vmap over a scan, with a key
split and a dense categorical draw at every step.
"""

import functools
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.mdps.tasks.paper import PaperTask


def prepare(paper: PaperTask) -> Callable[[int, int], float]:
    """A function of (runs, steps) that returns the mean reward per step."""
    mdp, z = paper.build(), NormalDist().inv_cdf(0.9)
    transitions, _ = mdp.to_arrays()
    paid = np.zeros_like(transitions)
    paid[mdp._outcomes[:3]] = mdp._outcomes.reward
    logits, start_logits = jnp.log(transitions), jnp.log(mdp.initial)
    rewards, terminal = jnp.asarray(paid), jnp.asarray(mdp.terminal)

    def greedy(mean: Array, std: Array) -> Array:
        bound = mean + z * std
        is_best = bound == bound.max()
        return is_best / is_best.sum()

    def step(carry: Any, _: None) -> tuple[Any, None]:
        key, mean, std, visits, state, length, total = carry
        key, act_key, move_key, start_key = jax.random.split(key, 4)
        action = jax.random.categorical(act_key, jnp.log(greedy(mean[state], std[state])))
        following = jax.random.categorical(move_key, logits[state, action])
        reward, pair = rewards[state, action, following], (state, action)
        weights = greedy(mean[following], std[following]) * mdp.discount * ~terminal[following]
        visits = visits.at[pair].add(1)
        size = visits[pair] ** -0.2
        mean = mean.at[pair].add(size * (reward + weights @ mean[following] - mean[pair]))
        std = std.at[pair].add(size * (weights @ std[following] - std[pair]))
        ends = terminal[following] | (length + 1 == mdp.horizon)
        state = jnp.where(ends, jax.random.categorical(start_key, start_logits), following)
        return (key, mean, std, visits, state, jnp.where(ends, 0, length + 1), total + reward), None

    @functools.partial(jax.jit, static_argnames="steps")
    def run_all(keys: Array, steps: int) -> Array:
        def run_one(key: Array) -> Array:
            key, start_key = jax.random.split(key)
            ones = jnp.ones((mdp.num_states, mdp.num_actions))
            mean = ones * (paper.q_min + paper.q_max) / 2
            std = ones * (paper.q_max - paper.q_min) / np.sqrt(12)
            state = jax.random.categorical(start_key, start_logits)
            carry = (key, mean, std, 0 * ones, state, 0, 0.0)
            return jnp.divide(jax.lax.scan(step, carry, length=steps)[0][-1], steps)

        return jax.vmap(run_one)(keys).mean()

    return lambda runs, steps: float(run_all(jax.random.split(jax.random.key(0), runs), steps))
