"""PDQN with an exploration bonus from random network distillation (Burda et al. 2019).

The bonus is a predictor's error in copying a fixed random network, which shrinks only where there
is data. It is divided by its running mean, so that `bonus_scale` is the mean bonus in the replay.
To train it, run `wqljax train CartPole-v1 --agent examples.rnd:RND`.
"""

from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import wqljax as wq
from wqljax.deep import MLP, PDQN, AgentState, Batch, Spec

# LayerNorm makes the first errors about 2, whatever the scale of the observations.
EMBEDDING = nn.Sequential([MLP((64,)), nn.Dense(16), nn.LayerNorm()])
ADAM = optax.adam(1e-3)


@wq.frozen
class RND(PDQN):
    bonus_scale: float = 0.1

    def init(self, key: Array, spec: Spec) -> AgentState:
        (key, *keys), x = jax.random.split(key, 3), jnp.zeros((1, *spec.observation_shape))
        fixed, predictor = (EMBEDDING.init(each, x) for each in keys)
        extra = {"fixed": fixed, "predictor": predictor, "adam": ADAM.init(predictor)}
        return replace(super().init(key, spec), extra=extra | {"error": jnp.float32(2)})

    def errors(self, predictor: Any, state: AgentState, observations: Any) -> Array:
        x = self.network_inputs(state, observations)
        guess, truth = (EMBEDDING.apply(p, x) for p in (predictor, state.extra["fixed"]))
        return optax.squared_error(guess, truth).mean(-1)

    def losses(self, key: Array, params: Any, state: AgentState, batch: Batch) -> Array:
        # The bonus is added here, and not in `update`, so that priorities include it too.
        errors = self.errors(state.extra["predictor"], state, batch.next_observation)
        bonus = self.bonus_scale * errors / (state.extra["error"] + 1e-8)
        return super().losses(key, params, state, batch._replace(reward=batch.reward + bonus))

    def update(self, key: Array, state: AgentState, batch: Batch) -> tuple[AgentState, Array]:
        fit = jax.value_and_grad(lambda p: self.errors(p, state, batch.next_observation).mean())
        error, gradients = fit(state.extra["predictor"])
        changes, adam = ADAM.update(gradients, state.extra["adam"])
        predictor = optax.apply_updates(state.extra["predictor"], changes)
        error = 0.99 * state.extra["error"] + 0.01 * error
        extra = state.extra | {"predictor": predictor, "adam": adam, "error": error}
        state, loss = super().update(key, state, batch)
        return replace(state, extra=extra), loss

    def extra_metrics(self, state: AgentState) -> dict[str, Any]:
        return {"prediction_error": state.extra["error"]}
