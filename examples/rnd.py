"""PDQN with an exploration bonus from random network distillation (Burda et al. 2019).

A predictor learns to copy a fixed random network on replayed observations. Its error, which stays
large where there is little data, is added to the reward.

To train it, run `wqljax train CartPole-v1 --agent examples.rnd:RND`.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import wqljax as wq

EMBEDDING = nn.Sequential([wq.deep.MLP((64,)), nn.Dense(16)])


@wq.frozen
class RND(wq.deep.PDQN):
    bonus_scale: float = 1.0
    predictor_learning_rate: float = 1e-3

    def init(self, key, spec):
        agent_key, *keys = jax.random.split(key, 3)
        fixed, predictor = (
            EMBEDDING.init(k, jnp.zeros((1, *spec.observation_shape))) for k in keys
        )
        adam = optax.adam(self.predictor_learning_rate).init(predictor)
        extra = {"fixed": fixed, "predictor": predictor, "adam": adam, "error": jnp.float32(0)}
        return dataclasses.replace(super().init(agent_key, spec), extra=extra)

    def errors(self, predictor, state, observations):
        x = self.network_inputs(state, observations)
        gaps = EMBEDDING.apply(predictor, x) - EMBEDDING.apply(state.extra["fixed"], x)
        return (gaps**2).mean(-1)

    def losses(self, key, params, state, batch):
        # Here, and not in `update`, so that the priorities include the bonus too.
        errors = self.errors(state.extra["predictor"], state, batch.next_observation)
        batch = batch._replace(reward=batch.reward + self.bonus_scale * errors)
        return super().losses(key, params, state, batch)

    def update(self, key, state, batch):
        def mean_error(predictor):
            return self.errors(predictor, state, batch.next_observation).mean()

        extra, optimizer = state.extra, optax.adam(self.predictor_learning_rate)
        error, gradients = jax.value_and_grad(mean_error)(extra["predictor"])
        changes, adam = optimizer.update(gradients, extra["adam"])
        predictor = optax.apply_updates(extra["predictor"], changes)
        extra = extra | {"predictor": predictor, "adam": adam, "error": error}
        state, loss = super().update(key, state, batch)
        return dataclasses.replace(state, extra=extra), loss

    def extra_metrics(self, state):
        return {"bonus": self.bonus_scale * state.extra["error"]}
