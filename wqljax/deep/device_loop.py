"""One run on a pure JAX environment: an epoch of acting, learning and evaluating is one program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.numerics import ordered_sum
from wqljax.core.policies import legal_mask
from wqljax.core.rng import step_keys
from wqljax.core.sums import Sum
from wqljax.deep import trainer
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.envs.base import DeviceEnv, DeviceTask
from wqljax.deep.replay import Replay
from wqljax.deep.spec import Batch, encode
from wqljax.deep.trainer import Keys, Stream, stream_keys
from wqljax.experiments.metrics import Metrics

WRAPPER_RULE = "a wrapper that changes observations must change info['final_observation'] too"

# From a key, an observation and its action mask or None, to an action.
Player = Callable[[Array, Any, Any], Array]


class RunningEnv(NamedTuple):
    """One of a run's environments."""

    env_state: Any
    # In the agent's encoding.
    observation: Any
    episodes: Array
    # The two parts of a `Sum`.
    return_so_far: Array
    return_error: Array
    action_mask: Any = None


class Faults(NamedTuple):
    """Whether the environment has ever broken these rules."""

    # An observation must fit the agent's encoding.
    misfit: Array
    # Within an episode, `final_observation` must equal the observation.
    stale_final: Array


class Run(NamedTuple):
    """The whole state of one run. Checkpoints store the field names."""

    seed: Array
    agent: AgentState
    replay: Replay
    actors: RunningEnv
    # The step after which the loss was first not finite, or 0.
    nan_step: Array
    faults: Faults


class _Sums(NamedTuple):
    # For each environment.
    returns: Sum
    episodes: Array
    loss: Sum
    updates: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """One run, as pure functions. Equal loops share compiled code."""

    task: DeviceTask
    epoch_steps: int
    num_envs: int
    eval_episodes: int
    eval_epsilon: float
    metrics: Metrics = dataclasses.field(default_factory=Metrics)

    def start(self, agent: DeepAgent, seed: Array) -> Run:
        keys = stream_keys(seed)
        env = self.task.instance(keys[Stream.ENVIRONMENT])

        def reset(key: Array) -> tuple[RunningEnv, Array]:
            state, observation, mask = env.reset(key)
            encoded, fits = encode(observation, self.task.spec, agent.encoding)
            return RunningEnv(state, encoded, jnp.int32(0), *Sum.zero(), mask), fits

        actors, fits = jax.vmap(reset)(step_keys(keys[Stream.RESET], jnp.arange(self.num_envs)))
        seen, nothing = actors.observation, jnp.zeros(self.num_envs)
        like = Batch(seen, nothing.astype(jnp.int32), nothing, seen, nothing.astype(bool))
        like = like._replace(next_action_mask=actors.action_mask)
        return Run(
            seed=seed,
            agent=trainer.initial_state(agent, self.task.spec, seed),
            replay=Replay.empty(like, agent.replay_capacity),
            actors=actors,
            nan_step=jnp.int32(0),
            faults=Faults(~fits.all(), jnp.array(False)),
        )

    def advance(
        self, tracked: Any, agent: DeepAgent, run: Run, epoch: Array
    ) -> tuple[Run, dict[str, Array]]:
        """One epoch and its metrics. `tracked` is a batch of observations to measure, or None."""
        keys = stream_keys(run.seed)
        env = self.task.instance(keys[Stream.ENVIRONMENT])
        # A cycle is the shortest stretch with a whole number of both steps and updates.
        cycle = max(self.num_envs, agent.steps_per_update)

        def one_cycle(number: Array, carry: tuple[Run, _Sums]) -> tuple[Run, _Sums]:
            # All runs share `epoch`, so the lengths of the loops below are not batched.
            before = epoch * self.epoch_steps + number * cycle
            act = functools.partial(self._act, env, agent, keys, before)
            carry = lax.fori_loop(0, cycle // self.num_envs, act, carry)
            updates = (before + cycle >= agent.learning_starts) * (cycle // agent.steps_per_update)
            return lax.fori_loop(0, updates, functools.partial(_learn, agent, keys), carry)

        sums = _Sums(Sum.zero((self.num_envs,)), jnp.int32(0), Sum.zero(), jnp.int32(0))
        run, sums = lax.fori_loop(0, self.epoch_steps // cycle, one_cycle, (run, sums))
        run = _record_nan(run, trainer.is_finite(run.agent.params))
        key = step_keys(keys[Stream.POSTERIOR_STD], run.replay.added)
        replayed = run.replay.sample(key, agent.batch_size).observation
        metrics = {
            "online_return": ordered_sum(sums.returns.value) / sums.episodes,
            "episodes": sums.episodes,
            "loss": sums.loss.value / sums.updates,
            "nan_step": run.nan_step,
            **trainer.measure(agent, run.agent, replayed, tracked),
            **self.metrics(agent, run.agent),
        }
        if self.eval_episodes:
            policy = greedy_policy(agent, run.agent, self.eval_epsilon)
            key = step_keys(keys[Stream.EVALUATION], run.replay.added)
            metrics["greedy_return"] = mean_return(
                play(self.task, env, policy, key, self.eval_episodes)
            )
        return run, metrics

    def _act(
        self,
        env: DeviceEnv,
        agent: DeepAgent,
        keys: Keys,
        before: Array,
        number: Array,
        carry: tuple[Run, _Sums],
    ) -> tuple[Run, _Sums]:
        """One step of every environment."""
        run, sums = carry
        step = before + number * self.num_envs
        encoded = functools.partial(encode, spec=self.task.spec, encoding=agent.encoding)

        def one_env(
            index: Array, actor: RunningEnv
        ) -> tuple[RunningEnv, Batch, Array, Array, Faults]:
            episode = actor.episodes * self.num_envs + index
            action = trainer.act(
                agent, run.agent, keys, step, index, actor.observation, episode, actor.action_mask
            )
            key = step_keys(keys[Stream.STEP], step + index)
            state, outcome = env.step(key, actor.env_state, action)
            if outcome.final_observation is None:
                raise ValueError(f"{self.task.name}'s step gave no info['final_observation']")
            ended = outcome.ended
            total = Sum(actor.return_so_far, actor.return_error).add(outcome.score)

            observation, fits = encoded(outcome.observation)
            final, final_fits = encoded(outcome.final_observation)
            faults = Faults(~(fits & final_fits), ~(ended | _are_equal(observation, final)))
            so_far = Sum.zero().where(ended, total)
            moved = RunningEnv(
                state, observation, actor.episodes + ended, *so_far, outcome.action_mask
            )
            transition = Batch(actor.observation, action, outcome.reward, final, outcome.terminated)
            transition = transition._replace(next_action_mask=outcome.final_action_mask)
            return moved, transition, jnp.where(ended, total.value, 0), ended, faults

        each = jnp.arange(self.num_envs)
        actors, batch, returns, ended, faults = jax.vmap(one_env)(each, run.actors)
        faults = jax.tree.map(lambda before, now: before | now.any(), run.faults, faults)
        return (
            run._replace(actors=actors, replay=run.replay.add(batch), faults=faults),
            sums._replace(returns=sums.returns.add(returns), episodes=sums.episodes + ended.sum()),
        )


def _learn(agent: DeepAgent, keys: Keys, _: Array, carry: tuple[Run, _Sums]) -> tuple[Run, _Sums]:
    run, sums = carry
    batch = run.replay.sample(step_keys(keys[Stream.SAMPLE], run.agent.updates), agent.batch_size)
    state, loss = trainer.learn(agent, run.agent, keys, batch)
    return (
        _record_nan(run._replace(agent=state), jnp.isfinite(loss)),
        sums._replace(loss=sums.loss.add(loss), updates=sums.updates + 1),
    )


def greedy_policy(agent: DeepAgent, state: AgentState, epsilon: Any) -> Player:
    return functools.partial(trainer.act_greedily, agent, state, epsilon)


def uniform_policy(num_actions: int) -> Player:
    def policy(key: Array, _: Any, mask: Any) -> Array:
        legal_so_far = jnp.cumsum(legal_mask(mask, (num_actions,)))
        rank = (jax.random.uniform(key) * legal_so_far[-1]).astype(jnp.int32)
        return (legal_so_far <= rank).sum()

    return policy


def play(task: DeviceTask, env: DeviceEnv, policy: Player, key: Array, episodes: int) -> Array:
    """The undiscounted returns of whole episodes."""

    def step(keys: Array, seen: tuple[Any, Any], state: Any, time: Array) -> tuple[Any, ...]:
        return env.step(step_keys(keys[2], time), state, policy(step_keys(keys[1], time), *seen))

    def is_unfinished(carry: tuple[Any, ...]) -> Array:
        time, *_, ended = carry
        return ~ended.all() & (time < task.max_episode_steps)

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        time, seen, states, returns, ended = carry
        states, outcomes = jax.vmap(step, (0, 0, 0, None))(keys, seen, states, time)
        returns = returns.add(jnp.where(ended, 0, outcomes.score))
        seen = (outcomes.observation, outcomes.action_mask)
        return time + 1, seen, states, returns, ended | outcomes.ended

    keys = jax.random.split(key, (episodes, 3))
    states, *seen = jax.vmap(env.reset)(keys[:, 0])
    carry = (jnp.int32(0), tuple(seen), states, Sum.zero((episodes,)), jnp.zeros(episodes, bool))
    return lax.while_loop(is_unfinished, advance, carry)[3].value


def mean_return(returns: Array) -> Array:
    """Pairwise sums keep the precision that a running sum of many returns would lose."""
    return ordered_sum(returns) / len(returns)


def _are_equal(first: Any, second: Any) -> Array:
    """Compare two encoded observations, which a wrapper may have rounded differently."""
    (x,), (y,) = jax.tree.leaves(first), jax.tree.leaves(second)
    if x.shape != y.shape:
        raise ValueError(
            f"an observation is {list(x.shape)} and the final one {list(y.shape)}: {WRAPPER_RULE}"
        )
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.allclose(x, y, rtol=1e-4, atol=1e-6, equal_nan=True)
    return jnp.array_equal(x, y)


def _record_nan(run: Run, is_finite: Array) -> Run:
    is_first = (run.nan_step == 0) & ~is_finite
    return run._replace(nan_step=jnp.where(is_first, run.replay.added, run.nan_step))
