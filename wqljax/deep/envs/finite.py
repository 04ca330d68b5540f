"""A `FiniteMDP` as an environment. Its observation is the state's number."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from wqljax.core.rng import step_bits
from wqljax.core.sums import Sum
from wqljax.deep.envs.base import DeviceTask, TimeStep
from wqljax.deep.spec import Spec
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.scoring import ExactValues
from wqljax.mdps.simulator import Simulator
from wqljax.pytrees import entry


class Totals(NamedTuple):
    """Sums over one environment's steps."""

    regret: Sum
    rewards: Sum
    # What the rewards lose in float32. Added to a large sum of rewards, it would be lost again.
    reward_errors: Sum


class FiniteState(NamedTuple):
    """Checkpoints store the field names."""

    state: Array
    # The steps of the episode so far.
    time: Array
    totals: Totals


class FiniteEnv(NamedTuple):
    simulator: Simulator
    # As `ExactValues` gives them.
    regrets: Any
    reward_errors: Any
    # Under the average criterion, the rewards after a termination count too.
    continues_after_termination: bool

    def reset(self, key: Array) -> tuple[FiniteState, Array, Any]:
        state = self.simulator.reset(jax.random.bits(key, dtype=jnp.uint32))
        totals = Totals(Sum.zero(), Sum.zero(), Sum.zero())
        return FiniteState(state, jnp.int32(0), totals), state, self.simulator.mask(state)

    def step(self, key: Array, now: FiniteState, action: Array) -> tuple[FiniteState, TimeStep]:
        simulator = self.simulator
        outcome_bits, start_bits = step_bits(key, 0)
        noise_key = jax.random.fold_in(key, 1) if simulator.is_noisy else None
        final, reward, terminated = simulator.step(outcome_bits, now.state, action, noise_key)
        ended = terminated | (now.time + 1 == simulator.horizon)
        state = jnp.where(ended, simulator.reset(start_bits), final)
        if self.continues_after_termination:
            final, terminated = state, jnp.zeros((), bool)
        time, totals = jnp.where(ended, 0, now.time + 1), self._totals(now, action, reward)
        masks = simulator.mask(state), simulator.mask(final)
        outcome = TimeStep(state, final, reward, terminated, reward, ended, *masks)
        return FiniteState(state, time, totals), outcome

    def _totals(self, now: FiniteState, action: Array, reward: Array) -> Totals:
        regret, rewards, errors = now.totals
        pair = now.state * self.simulator.num_actions + action
        if self.regrets is not None:
            index = (pair,) if self.regrets.ndim == 1 else (now.time, pair)
            regret = regret.add(entry(self.regrets, *index))
        if self.reward_errors is not None:
            errors = errors.add(entry(self.reward_errors, pair))
        return Totals(regret, rewards.add(reward), errors)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FiniteTask(DeviceTask):
    """Its `max_episode_steps` is 0 if it has no time limit."""

    values: ExactValues = dataclasses.field(compare=False)

    @property
    def mdp(self) -> FiniteMDP:
        return self.values.mdp

    def instance(self, key: Array) -> FiniteEnv:
        return self._env

    @functools.cached_property
    def _env(self) -> FiniteEnv:
        tables = self.values.regrets(), self.values.reward_errors()
        return FiniteEnv(Simulator.of(self.mdp), *tables, self.mdp.criterion == "average")


def make_task(env: Any, params: Any = None) -> FiniteTask | None:
    if not isinstance(env, FiniteMDP):
        return None
    if params is not None:
        raise TypeError(f"a FiniteMDP takes no env_params; change {env.name} with its `replace`")
    spec = Spec(
        observation_shape=(env.num_states,),
        num_actions=env.num_actions,
        discrete=True,
        masked=not env.available.all(),
    )
    return FiniteTask(
        name=env.name,
        spec=spec,
        record=json.dumps(env._describe()),
        max_episode_steps=env._time_limit or 0,
        values=ExactValues(env),
    )
