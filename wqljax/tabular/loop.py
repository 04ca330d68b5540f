"""The agent-environment loop: one run of any agent on a finite task, an epoch at a time.

These are pure functions of a single run. An engine compiles them and applies them to many runs.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.core.numerics import computed_once
from wqljax.core.particles import Particles
from wqljax.core.rng import GENERATOR, step_bits, step_keys
from wqljax.mdps.simulator import Simulator
from wqljax.mdps.spec import TaskSpec
from wqljax.pytrees import entry
from wqljax.tabular.protocol import Agent, Transition, takes_mask

# The random streams: for the task, `act`, `update`, and an on-policy agent's next action.
_STREAMS = 4
# Reward noise is drawn from the task's stream at this index, which no step's number reaches.
_NOISE_BRANCH = 2**32 - 1


class Task(NamedTuple):
    """The environment, and the exact solution by which a run is scored."""

    simulator: Simulator
    # v*(s) - q*(s, a), flattened over the pairs. The agent never sees it.
    regrets: Any
    # v*(s) and the discount, which are given only if the average loss is recorded.
    values: Any = None
    discount: Any = None


class Run(NamedTuple):
    """What passes from one step to the next. Checkpoints store the names of these fields."""

    agent_state: Any
    # The last transition, which the agent has yet to learn from, and the episode's length with it.
    pending: Transition
    episode_length: Array
    # The episode's return before the pending transition.
    episode_return: Array
    # Σ discount^k over the episode's steps before the pending one, if the loss is recorded.
    reward_weight: Array | None


# A key for each random stream, and the run.
State = tuple[Array, Run]


class _Sums(NamedTuple):
    """The sums behind an epoch's metrics, or the terms that one step adds to them."""

    returns: Array
    episodes: Array
    regret: Array
    illegal_actions: Array
    loss: Array | None


@dataclasses.dataclass(frozen=True)
class Loop:
    """The options of a run, and its three phases: `start`, `advance` for each epoch, `finish`."""

    reset_each_epoch: bool
    mark_greedy_actions: bool
    keep_posteriors: bool
    tracked_states: tuple[int, ...] = ()

    def start(self, context: tuple[TaskSpec, Task], agent: Agent, seed: Array) -> State:
        """Initialise the agent, and take the first action."""
        spec, task = context
        keys = jax.random.split(jax.random.key(seed, impl=GENERATOR), 3 + _STREAMS)
        state, (outcome_bits, start_bits) = agent.init(keys[0], spec), jax.random.key_data(keys[1])
        observation, length = task.simulator.reset(start_bits), jnp.int32(1)
        state = _observe_mask(task, agent, state, observation)
        action = _act(keys[2], task, agent, state, observation)
        noise_key = _noise_key(task, keys[1])
        pending = _step_env(outcome_bits, noise_key, task, observation, action, length)
        return keys[3:], Run(state, pending, length, jnp.float32(0), _zero_sums(task).loss)

    def advance(
        self, task: Task, agent: Agent, state: State, epoch: Array, steps: Any
    ) -> tuple[State, Any]:
        """Run one epoch of `steps` steps. Returns the new state and the epoch's metrics."""
        streams, run = state
        task_key, *agent_keys = (jax.random.fold_in(key, epoch) for key in streams)
        keys = (task_key, _noise_key(task, task_key), *agent_keys)

        def add_step(step: Array, carry: tuple[Run, _Sums, _Sums]) -> tuple[Run, _Sums, _Sums]:
            run, sums, errors = carry
            forces_reset = (step == steps - 1) & self.reset_each_epoch
            run, terms = _step(task, agent, keys, step, forces_reset, run)
            sums, errors = _kahan_add(sums, errors, terms)
            return run, sums, errors

        run, sums, _ = lax.fori_loop(0, steps, add_step, (run, _zero_sums(task), _zero_sums(task)))
        report = {
            "online_return": sums.returns / sums.episodes,
            "episodes": sums.episodes,
            "regret": sums.regret,
            "illegal_actions": sums.illegal_actions,
        }
        if sums.loss is not None:
            report["loss"] = sums.loss
        if self.mark_greedy_actions:
            report["is_greedy"] = _is_greedy(agent, run.agent_state, task.simulator.available)
        if self.tracked_states:
            for name, table in _estimates(agent, run.agent_state).items():
                if name in ("mean", "std"):
                    rows = [table[at] for at in self.tracked_states]
                    report[f"tracked_{name}"] = jnp.stack(rows)
        return (streams, run), report

    def finish(self, agent: Any, state: State) -> dict[str, Array]:
        """Whether the agent diverged, and on request its Q-posteriors or point estimates."""
        _, run = state
        final = {"diverged": jnp.isnan(agent.q_values(run.agent_state)).any()}
        if self.keep_posteriors:
            final |= {f"q_{name}": x for name, x in _estimates(agent, run.agent_state).items()}
        return final


def _step(
    task: Task, agent: Agent, keys: tuple[Any, ...], step: Array, forces_reset: Array, run: Run
) -> tuple[Run, _Sums]:
    """Learn from the pending transition, and then take the next action.

    In this order, every read of the agent's old table comes before the one write to it, so the
    table is updated in place and not copied.
    """
    task_key, noise_key, *agent_keys = keys
    act_key, update_key, next_action_key = (step_keys(key, step) for key in agent_keys)
    noise_key = None if noise_key is None else step_keys(noise_key, step)
    outcome_bits, start_bits = step_bits(task_key, step)

    taken = run.pending
    ended = taken.terminated | taken.truncated
    earned = run.episode_return + taken.reward
    pair = taken.observation * task.simulator.num_actions + taken.action
    loss, weight = None, run.reward_weight
    if weight is not None:
        # The average loss is the mean over t of v*(s_t) - Σ_{k≥t} γ^(k-t) r_k. Summed over t, the
        # reward r_k has the coefficient 1 + γ + γ² + ..., with a term for each step so far.
        weight = 1 + task.discount * weight
        loss = entry(task.values, taken.observation) - weight * taken.reward
        weight = jnp.where(ended, 0, weight)
    terms = _Sums(
        jnp.where(ended, earned, 0),
        ended,
        entry(task.regrets, pair),
        task.simulator.is_illegal(taken.observation, taken.action),
        loss,
    )

    # If the epoch's end cuts an episode short, it is not counted, but the agent sees a truncation.
    taken = taken._replace(truncated=taken.truncated | (forces_reset & ~taken.terminated))
    ended |= forces_reset
    taken = taken._replace(next_mask=task.simulator.mask(taken.next_observation))
    if getattr(agent, "on_policy", False):
        chosen = _act(next_action_key, task, agent, run.agent_state, taken.next_observation)
        taken = taken._replace(next_action=chosen)
    state = agent.update(update_key, run.agent_state, taken)

    # Start a new episode if the last one has ended, and act.
    restart = functools.partial(task.simulator.reset, start_bits)
    observation = lax.cond(ended, restart, lambda: taken.next_observation)
    state = _observe_mask(task, agent, state, observation)
    action = _act(act_key, task, agent, state, observation)
    if taken.next_action is not None:
        action = jnp.where(ended, action, taken.next_action)
    length = jnp.where(ended, 0, run.episode_length) + 1
    pending = _step_env(outcome_bits, noise_key, task, observation, action, length)
    return Run(state, pending, length, jnp.where(ended, 0, earned), weight), terms


@jax.jit
def _kahan_add(sums: _Sums, errors: _Sums, terms: _Sums) -> tuple[_Sums, _Sums]:
    """Add with compensation, since plain float32 sums drift over an epoch of millions of steps."""
    terms = jax.tree.map(jnp.add, terms, errors)
    totals = jax.tree.map(jnp.add, sums, terms)

    def rounding_error(term: Array, total: Array, before: Array) -> Array:
        is_float = jnp.issubdtype(term.dtype, jnp.floating)
        return term - (total - before) if is_float else jnp.zeros_like(term)

    return totals, jax.tree.map(rounding_error, terms, totals, sums)


def _observe_mask(task: Task, agent: Any, state: Any, observation: Array) -> Any:
    """Pass this state's action mask to the agent, as a start state may never be a next state."""
    if task.simulator.available is None or not hasattr(agent, "observe_mask"):
        return state
    return agent.observe_mask(state, observation, task.simulator.mask(observation))


def _act(key: Array, task: Task, agent: Agent, state: Any, observation: Array) -> Array:
    mask = task.simulator.mask(observation)
    keywords = {} if mask is None else {"mask": mask}
    return jnp.asarray(agent.act(key, state, observation, **keywords), jnp.int32)


def _noise_key(task: Task, task_key: Array) -> Array | None:
    is_noisy = task.simulator.reward_std is not None
    return jax.random.fold_in(task_key, jnp.uint32(_NOISE_BRANCH)) if is_noisy else None


@jax.jit
def _step_env(
    bits: Array, noise_key: Any, task: Task, observation: Array, action: Array, length: Array
) -> Transition:
    noise = None if noise_key is None else jax.random.normal(noise_key)
    next_state, reward, terminated = task.simulator.step(bits, observation, action, noise)
    truncated = (length == task.simulator.horizon) & ~terminated
    return Transition(observation, action, reward, next_state, terminated, truncated)


def _zero_sums(task: Task) -> _Sums:
    loss = None if task.values is None else jnp.float32(0)
    return _Sums(jnp.float32(0), jnp.int32(0), jnp.float32(0), jnp.int32(0), loss)


def _is_greedy(agent: Any, state: Any, available: Any) -> Array:
    """[S, A] booleans that mark each state's best legal actions."""
    method = getattr(agent, "greedy_scores", agent.q_values)
    wants_mask = available is not None and hasattr(agent, "greedy_scores") and takes_mask(method)
    keywords = {"mask": available} if wants_mask else {}
    scores = computed_once(jnp.asarray(method(state, **keywords)))
    if available is None:
        return scores == scores.max(axis=1, keepdims=True)
    return available & (scores == jnp.where(available, scores, -jnp.inf).max(axis=1, keepdims=True))


def _estimates(agent: Any, state: Any) -> dict[str, Array]:
    """The agent's Q-posteriors as named arrays, or its point estimates if it has none."""
    if not hasattr(agent, "posteriors"):
        return {"mean": agent.q_values(state)}
    q = agent.posteriors(state)
    particles = {"particles": q.values, "weights": q.weights} if isinstance(q, Particles) else {}
    return {"mean": q.mean, "std": q.std} | particles
