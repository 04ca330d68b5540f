"""One training as a pure program: acting, replay, learning and evaluation, an epoch at a time."""

import dataclasses
import enum
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.particles import Particles
from wqljax.core.rng import GENERATOR, step_keys
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.envs.gymnax import Task, play
from wqljax.deep.replay.device import Replay
from wqljax.deep.spec import Batch, encode

WRAPPER_RULE = "a wrapper that changes observations must change info['final_observation'] too"


class Stream(enum.IntEnum):
    """A run's random numbers follow from its seed, their use and a counter."""

    ENVIRONMENT, NETWORK, RESET, ACTION, STEP, EPISODE, SAMPLE, UPDATE = range(8)
    SPREAD, EVALUATION, AFTERWARDS = range(8, 11)


def stream_keys(seed: Array) -> dict[Stream, Array]:
    keys = jax.random.split(jax.random.key(seed, impl=GENERATOR), len(Stream))
    return dict(zip(Stream, keys, strict=True))


class Actor(NamedTuple):
    """One of a run's environments."""

    env_state: Any
    # Encoded.
    observation: Any
    episodes: Array
    return_so_far: Array


class Faults(NamedTuple):
    """Whether the environment has ever broken these rules."""

    # An observation must fit the agent's encoding.
    misfit: Array
    # Within an episode, `final_observation` must be the observation.
    stale_final: Array


class Run(NamedTuple):
    """All that the rest of a training depends on."""

    seed: Array
    agent: AgentState
    replay: Replay
    actors: Actor
    # The step after which the loss was first not finite, or 0.
    nan_step: Array
    faults: Faults


class _Sums(NamedTuple):
    returns: Array
    episodes: Array
    loss: Array
    updates: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    task: Task
    epoch_steps: int
    num_envs: int
    eval_episodes: int
    eval_epsilon: float

    def start(self, agent: DeepAgent, seed: Array) -> Run:
        keys = stream_keys(seed)
        env = self.task.instance(keys[Stream.ENVIRONMENT])

        def reset(key: Array) -> tuple[Actor, Array]:
            observation, state = env.reset(key, self.task.params)
            encoded, fits = encode(observation, self.task.spec, agent.encoding)
            return Actor(state, encoded, jnp.int32(0), jnp.float32(0)), fits

        actors, fits = jax.vmap(reset)(step_keys(keys[Stream.RESET], jnp.arange(self.num_envs)))
        seen, nothing = actors.observation, jnp.zeros(self.num_envs)
        like = Batch(seen, nothing.astype(jnp.int32), nothing, seen, nothing.astype(bool))
        return Run(
            seed=seed,
            agent=agent.init(keys[Stream.NETWORK], self.task.spec),
            replay=Replay.empty(like, agent.replay_capacity),
            actors=actors,
            nan_step=jnp.int32(0),
            faults=Faults(~fits.all(), jnp.array(False)),
        )

    def advance(
        self, tracked: Any, agent: DeepAgent, run: Run, epoch: Array
    ) -> tuple[Run, dict[str, Array]]:
        """`tracked` is a batch of observations whose posteriors are reported, or None."""
        keys = stream_keys(run.seed)
        env = self.task.instance(keys[Stream.ENVIRONMENT])
        # A cycle is the shortest stretch with a whole number of both steps and updates.
        cycle = max(self.num_envs, agent.steps_per_update)

        def one_cycle(number: Array, carry: tuple[Run, _Sums]) -> tuple[Run, _Sums]:
            # From `epoch`, which all runs share, so that the loops' lengths stay unbatched.
            before = epoch * self.epoch_steps + number * cycle
            act = functools.partial(self._act, env, agent, keys, before)
            carry = lax.fori_loop(0, cycle // self.num_envs, act, carry)
            updates = (before + cycle >= agent.learning_starts) * (cycle // agent.steps_per_update)
            return lax.fori_loop(0, updates, functools.partial(_learn, agent, keys), carry)

        sums = _Sums(jnp.float32(0), jnp.int32(0), jnp.float32(0), jnp.int32(0))
        run, sums = lax.fori_loop(0, self.epoch_steps // cycle, one_cycle, (run, sums))
        # The last update may be the one that broke the network, and no loss has shown it yet.
        is_sound = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(run.agent.params)])
        run = _note_nan(run, is_sound.all())
        report = {
            "online_return": sums.returns / sums.episodes,
            "episodes": sums.episodes,
            "loss": sums.loss / sums.updates,
            "nan_step": run.nan_step,
            **run.faults._asdict(),
        }
        return run, report | self._measure(env, tracked, agent, run, keys)

    def _act(
        self,
        env: Any,
        agent: DeepAgent,
        keys: dict[Stream, Array],
        before: Array,
        number: Array,
        carry: tuple[Run, _Sums],
    ) -> tuple[Run, _Sums]:
        """One step of every environment."""
        run, sums = carry
        step = before + number * self.num_envs
        pack = functools.partial(encode, spec=self.task.spec, encoding=agent.encoding)

        def one_env(index: Array, actor: Actor) -> tuple[Actor, Batch, Array, Array, Faults]:
            act_key = step_keys(keys[Stream.ACTION], step + index)
            episode_key = step_keys(keys[Stream.EPISODE], actor.episodes * self.num_envs + index)
            action = agent.act(
                act_key, run.agent, actor.observation, step=step, episode_key=episode_key
            )
            observation, state, reward, terminated, truncated, info = env.step(
                step_keys(keys[Stream.STEP], step + index),
                actor.env_state,
                action,
                self.task.params,
            )
            reward, terminated = jnp.float32(reward).reshape(()), jnp.bool(terminated).reshape(())
            ended = terminated | jnp.bool(truncated).reshape(())
            total = actor.return_so_far + reward

            observation, fits = pack(observation)
            last, last_fits = pack(info["final_observation"])
            faults = Faults(~(fits & last_fits), ~(ended | _are_equal(observation, last)))
            moved = Actor(state, observation, actor.episodes + ended, jnp.where(ended, 0, total))
            transition = Batch(actor.observation, action, reward, last, terminated)
            return moved, transition, jnp.where(ended, total, 0), ended, faults

        each = jnp.arange(self.num_envs)
        actors, batch, returns, ended, faults = jax.vmap(one_env)(each, run.actors)
        faults = jax.tree.map(lambda before, now: before | now.any(), run.faults, faults)
        return (
            run._replace(actors=actors, replay=run.replay.add(batch), faults=faults),
            sums._replace(
                returns=sums.returns + returns.sum(), episodes=sums.episodes + ended.sum()
            ),
        )

    def _measure(
        self, env: Any, tracked: Any, agent: DeepAgent, run: Run, keys: dict[Stream, Array]
    ) -> dict[str, Array]:
        sample_key = step_keys(keys[Stream.SPREAD], run.replay.added)
        posteriors = jax.vmap(functools.partial(agent.posteriors, run.agent))
        replayed = run.replay.sample(sample_key, agent.batch_size).observation
        report = {"spread": posteriors(replayed).std.mean()}
        if self.eval_episodes:

            def policy(key: Array, observation: Any) -> Array:
                return agent.greedy_action(key, run.agent, observation, self.eval_epsilon)

            key = step_keys(keys[Stream.EVALUATION], run.replay.added)
            returns = play(env, self.task.params, policy, key, self.eval_episodes)
            report["greedy_return"] = returns.mean()
        if tracked is not None:
            q = posteriors(tracked)
            report |= {"tracked_mean": q.mean, "tracked_std": q.std}
            if isinstance(q, Particles):
                report["tracked_particles"] = q.values
        return report


def _learn(
    agent: DeepAgent, keys: dict[Stream, Array], _: Array, carry: tuple[Run, _Sums]
) -> tuple[Run, _Sums]:
    run, sums = carry
    sample_key, key = (
        step_keys(keys[x], run.agent.updates) for x in (Stream.SAMPLE, Stream.UPDATE)
    )
    state, loss = agent.update(key, run.agent, run.replay.sample(sample_key, agent.batch_size))
    return (
        _note_nan(run._replace(agent=state), jnp.isfinite(loss)),
        sums._replace(loss=sums.loss + loss, updates=sums.updates + 1),
    )


def _are_equal(first: Any, second: Any) -> Array:
    """Of two encoded observations. A wrapper's arithmetic may round apart on the two."""
    (x,), (y,) = jax.tree.leaves(first), jax.tree.leaves(second)
    if x.shape != y.shape:
        raise ValueError(
            f"an observation is {list(x.shape)} and the final one {list(y.shape)}: {WRAPPER_RULE}"
        )
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.allclose(x, y, rtol=1e-4, atol=1e-6, equal_nan=True)
    return jnp.array_equal(x, y)


def _note_nan(run: Run, is_sound: Array) -> Run:
    is_first = (run.nan_step == 0) & ~is_sound
    return run._replace(nan_step=jnp.where(is_first, run.replay.added, run.nan_step))
