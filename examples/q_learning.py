"""An agent written outside the package: ε-greedy Q-learning.

To compare it with WQL, run `wqljax run chain --agent wql examples.q_learning:QLearning`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import wqljax as wq


class State(NamedTuple):
    q: Array
    discount: Array


@wq.frozen
class QLearning:
    epsilon: float = 0.1
    step_size: float = 0.1
    initial_value: float = 0.0

    def init(self, key: Array, spec: wq.TaskSpec) -> State:
        q = jnp.full((spec.num_states, spec.num_actions), self.initial_value)
        return State(q, jnp.asarray(spec.discount))

    def act(self, key: Array, state: State, observation: Any, mask: Any = None) -> Array:
        coin_key, tie_key = jax.random.split(key)
        explores = jax.random.bernoulli(coin_key, self.epsilon)
        # To explore, make all scores equal: the random tie-break then picks any legal action.
        return wq.random_argmax(tie_key, jnp.where(explores, 0, state.q[observation]), mask)

    def update(self, key: Array, state: State, transition: wq.Transition) -> State:
        pair = (transition.observation, transition.action)
        q_next = state.q[transition.next_observation]
        v_next = q_next.max(where=transition.next_mask, initial=-jnp.inf)
        target = transition.reward + jnp.where(transition.terminated, 0, state.discount * v_next)
        learned = state.q[pair] + self.step_size * (target - state.q[pair])
        return state._replace(q=state.q.at[pair].set(learned))

    def q_values(self, state: State) -> Array:
        return state.q
