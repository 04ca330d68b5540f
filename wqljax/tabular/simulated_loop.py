"""The loop of `loop.py` on a task with no model, and its form for an environment in pure JAX."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.policies import random_argmax
from wqljax.core.rng import GENERATOR
from wqljax.core.sums import Sum
from wqljax.mdps.simulated_task import SimulatedTask
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import entry, with_entry
from wqljax.tabular.loop import Loop, Run, State, Sums, Task, epoch_keys, greedy_scores
from wqljax.tabular.protocol import Agent, Transition

# With no time limit, an evaluation gives up at an episode of this length, and its result is NaN.
LONGEST_EVALUATION = 1_000
# These have spaces, so that no metric of a user's can have the same name.
LEGAL, REWARDS_SEEN, FAULT = "legal actions", "rewards seen", "first fault"
# The random streams beside those of `Loop`, at indices which no step's number reaches.
_EVALUATION_BRANCH, _INSTANCE_BRANCH = 2**32 - 2, 2**32 - 3


class Environment(NamedTuple):
    """`Run.environment`. Checkpoints store the names of these fields."""

    # What each kind of environment keeps.
    inner: Any
    # The action mask of the latest observation, and [S, A]: the actions that were ever legal.
    mask: Array | None
    legal: Array | None
    # The extreme rewards so far, each as [among all steps, among those that did not terminate].
    lowest: Array
    highest: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimulatedLoop(Loop):
    """What the loops of all environments share."""

    simulated: SimulatedTask
    evaluates: bool = False

    def first_environment(self, inner: Any, mask: Array | None) -> Environment:
        shape = self.simulated.num_states, self.simulated.num_actions
        legal = jnp.zeros(shape, bool) if self.simulated._is_masked else None
        return Environment(inner, mask, legal, jnp.full(2, jnp.inf), jnp.full(2, -jnp.inf))

    def end_epoch(self, task: Task, agent: Agent, run: Run, sums: Sums) -> tuple[Run, Any]:
        run, report = super().end_epoch(task, agent, run, sums)
        # Which pairs can be reached is unknown.
        report.pop("coverage", None)
        seen = jnp.stack([run.environment.lowest, run.environment.highest], axis=-1)
        return run, report | {REWARDS_SEEN: seen}

    def finish(self, agent: Any, state: State) -> dict[str, Array]:
        final, legal = super().finish(agent, state), _maybe_legal(state[1].environment)
        is_needed = legal is not None and (self.keep_posteriors or self.tracked_states)
        return final | {LEGAL: legal} if is_needed else final

    def scores(self, agent: Agent, run: Run) -> Array:
        """What the greedy policy maximises."""
        return greedy_scores(agent, run.agent_state, _maybe_legal(run.environment))

    def _mask(self, task: Task, environment: Environment, observation: Array) -> Array | None:
        return environment.mask


def with_reward(environment: Environment, taken: Transition) -> Environment:
    counts = jnp.stack([True, ~taken.terminated])
    return environment._replace(
        lowest=jnp.minimum(environment.lowest, jnp.where(counts, taken.reward, jnp.inf)),
        highest=jnp.maximum(environment.highest, jnp.where(counts, taken.reward, -jnp.inf)),
    )


def with_action(
    environment: Environment, observation: Array, action: Array, num_actions: int
) -> tuple[Environment, Array]:
    """Note the mask under which the agent acted. Also returns whether its action is illegal."""
    is_illegal = action.astype(jnp.uint32) >= num_actions
    if environment.mask is None:
        return environment, is_illegal
    row = entry(environment.legal, observation) | environment.mask
    legal = with_entry(environment.legal, row, observation)
    return environment._replace(legal=legal), is_illegal | ~entry(environment.mask, action)


def _maybe_legal(environment: Environment) -> Any:
    """[S, A]. Nothing is known of a state in which the agent has never acted."""
    legal = environment.legal
    return None if legal is None else legal | ~legal.any(axis=-1, keepdims=True)


class Cause(enum.IntEnum):
    NONE = 0
    NO_INDEX = 1
    OBSERVATION = 2
    REWARD = 3
    NO_LEGAL_ACTION = 4
    ILLEGAL_ACTION = 5


class Fault(NamedTuple):
    """A run's first fault. Compiled code cannot raise, so the run goes on until the host looks."""

    cause: Array
    # The numbers that have no state index, or else copies of the one wrong value.
    values: Array

    def noting(self, cause: Cause, is_wrong: Array, values: Any = 0) -> "Fault":
        is_first = is_wrong & (self.cause == Cause.NONE.value)
        values = jnp.where(is_first, jnp.float32(values), self.values)
        return Fault(jnp.where(is_first, cause.value, self.cause), values)


class Simulation(NamedTuple):
    """`Environment.inner` of a JAX environment."""

    state: Any
    seed: Array
    # The steps up to the first fault, modulo 2³².
    steps: Array
    fault: Fault


@dataclasses.dataclass(frozen=True, kw_only=True)
class JaxLoop(SimulatedLoop):
    # The environment of the run that is being traced. Each seed may have its own.
    env: Any = None

    def start(
        self, context: tuple[TaskSpec, Task], agent: Agent, seed: Array, environment: Any = None
    ) -> State:
        inner = Simulation(None, seed, jnp.uint32(0), self._no_fault())
        return Loop.start(self.of(seed), context, agent, seed, self.first_environment(inner, None))

    def advance(
        self, task: Task, agent: Agent, state: State, epoch: Array, steps: Any
    ) -> tuple[State, Any]:
        loop = self.of(state[1].environment.inner.seed)
        (streams, run), report = Loop.advance(loop, task, agent, state, epoch, steps)
        inner, in_evaluation = run.environment.inner, self._no_fault()
        if self.evaluates:
            key = jax.random.fold_in(epoch_keys(task, streams, epoch)[0], _EVALUATION_BRANCH)
            scores, episodes = self.scores(agent, run), self.simulated.eval_episodes
            total, in_evaluation = loop.total_return(key, scores, episodes)
            report["greedy_return"] = total.stacked()
        place = jnp.stack([inner.seed, inner.steps, epoch.astype(jnp.uint32)])
        causes, values = (jnp.stack(x) for x in zip(inner.fault, in_evaluation, strict=True))
        faults = {f"{FAULT} place": place, f"{FAULT} cause": causes, f"{FAULT} values": values}
        return (streams, run), report | faults

    def of(self, seed: Array) -> "JaxLoop":
        key = jax.random.fold_in(jax.random.key(seed, impl=GENERATOR), _INSTANCE_BRANCH)
        return dataclasses.replace(self, env=self.simulated._source.instance(key))

    def total_return(self, key: Array, scores: Array | None, episodes: int) -> tuple[Sum, Fault]:
        """Over episodes of the greedy policy, or without `scores` of the uniform one."""
        horizon = self.simulated.horizon
        limit = horizon or LONGEST_EVALUATION

        def add_episode(carry: tuple[Array, Sum, Fault]) -> tuple[Array, Sum, Fault]:
            number, total, fault = carry
            reset_key, steps_key = jax.random.split(jax.random.fold_in(key, number))

            def add_step(carry: Any) -> Any:
                time, _, total, (observation, state, mask, fault) = carry
                act_key, step_key = jax.random.split(jax.random.fold_in(steps_key, time))
                row = jnp.zeros(self.simulated.num_actions)
                if scores is not None:
                    row = entry(scores, *(time, observation)[3 - scores.ndim :])
                action = random_argmax(act_key, row, mask)
                taken, *rest = self._step_env(step_key, state, observation, action, fault)
                ended, now = taken.terminated | taken.truncated, (taken.next_observation, *rest)
                return time + 1, ended, total.add(taken.reward), now

            first = jnp.int32(0), jnp.zeros((), bool), total, self._reset_env(reset_key, fault)
            _, ended, total, now = lax.while_loop(lambda x: (x[0] < limit) & ~x[1], add_step, first)
            is_known = ended | (horizon is not None)
            return number + 1, total.add(jnp.where(is_known, 0, jnp.nan)), now[-1]

        first = jnp.int32(0), Sum.zero(), self._no_fault()
        return lax.while_loop(
            lambda x: (x[0] < episodes) & ~jnp.isnan(x[1].value), add_episode, first
        )[1:]

    def _observe(
        self, task: Task, environment: Any, bits: Any, taken: Transition | None, ended: Any
    ) -> tuple[Array, Environment]:
        inner = environment.inner

        def restart() -> Any:
            key = jax.random.wrap_key_data(jnp.stack(bits), impl=GENERATOR)
            return self._reset_env(key, inner.fault)

        if taken is None:
            observation, state, mask, fault = restart()
        else:
            going_on = taken.next_observation, inner.state, environment.mask, inner.fault
            observation, state, mask, fault = lax.cond(ended, restart, lambda: going_on)
            environment = with_reward(environment, taken)
        inner = inner._replace(state=state, fault=fault)
        return observation, environment._replace(inner=inner, mask=mask)

    def _take(
        self,
        task: Task,
        environment: Any,
        noise: Any,
        observation: Array,
        action: Array,
        length: Any,
    ) -> tuple[Transition, Environment]:
        inner, actions = environment.inner, self.simulated.num_actions
        steps = inner.steps + (inner.fault.cause == Cause.NONE.value)
        environment, is_illegal = with_action(environment, observation, action, actions)
        fault = inner.fault.noting(Cause.ILLEGAL_ACTION, is_illegal, action)
        taken, state, mask, fault = self._step_env(
            noise[1], inner.state, observation, action, fault
        )
        if (horizon := self.simulated.horizon) is not None:
            is_cut = (length == horizon) & ~taken.terminated
            taken = taken._replace(truncated=taken.truncated | is_cut)
        inner = Simulation(state, inner.seed, steps, fault)
        return taken, environment._replace(inner=inner, mask=mask)

    def _reset_env(self, key: Array, fault: Fault) -> tuple[Array, Any, Any, Fault]:
        state, observation, mask = self.env.reset(key)
        index, fault = self._checked(observation, mask, fault)
        return index, state, mask, fault

    def _step_env(
        self, key: Array, state: Any, observation: Array, action: Array, fault: Fault
    ) -> tuple[Transition, Any, Any, Fault]:
        state, step = self.env.step(key, state, action)
        fault = fault.noting(Cause.REWARD, ~jnp.isfinite(step.reward), step.reward)
        # An agent that plans until its values settle might never return from a NaN.
        reward = jnp.where(jnp.isfinite(step.reward), step.reward, 0)
        index, fault = self._checked(step.final_observation, step.final_action_mask, fault)
        flags = step.terminated, step.truncated & ~step.terminated
        taken = Transition(observation, action, reward, index, *flags)
        return taken, state, step.final_action_mask, fault

    def _checked(self, observation: Any, mask: Any, fault: Fault) -> tuple[Array, Fault]:
        """The observation's state index."""
        if self.simulated._record["discretize"] is not None:
            # A discretiser would put a NaN in some bin.
            for leaf in jax.tree.leaves(observation):
                fault = fault.noting(Cause.OBSERVATION, jnp.isnan(leaf).any())
        index, is_valid, numbers = self.simulated._index.traced(observation)
        fault = fault.noting(Cause.NO_INDEX, ~is_valid, numbers)
        return index, fault if mask is None else fault.noting(Cause.NO_LEGAL_ACTION, ~mask.any())

    def _no_fault(self) -> Fault:
        return Fault(jnp.int32(Cause.NONE), jnp.zeros(len(self.simulated._index.sizes)))
