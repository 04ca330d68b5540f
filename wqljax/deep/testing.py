"""Check that a deep agent, built in or your own, keeps to its protocol."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wqljax.checks import expect, rule
from wqljax.deep import trainer
from wqljax.deep.agents.base import AgentState, DeepAgent, is_overridden, with_fields
from wqljax.deep.policy import rebuild
from wqljax.deep.preflight import IGNORED_FIELDS, Traces
from wqljax.deep.spec import Batch, Spec, encode
from wqljax.experiments.archives import flatten, from_bytes, layout_of, to_bytes, unflatten
from wqljax.experiments.batching import group_variants
from wqljax.experiments.identity import describe_for_resuming
from wqljax.experiments.metrics import Metrics
from wqljax.experiments.runner import fixed_numerics

_DEFAULT_SPEC = Spec(observation_shape=(8,), num_actions=3, low=0, high=1)
_PROBE_STATES, _DRAWS = 4, 64
_MOST_UPDATES, _UPDATES_BETWEEN_TESTS = 5_000, 50


def check_agent(agent: DeepAgent, spec: Spec | None = None) -> None:
    """Raise AssertionError, naming the rule, if a deep agent breaks its protocol.

    It takes a few seconds. Pass `spec` if the agent's network fits only some observations, such as
    images. The default has 8 features and 3 actions.
    """
    spec = _DEFAULT_SPEC if spec is None else spec
    if not isinstance(spec, Spec):
        raise TypeError(f"a deep agent is checked on a wq.deep.Spec, got {spec!r:.80}")
    with rule("a deep agent is a @wq.frozen subclass of wq.deep.DeepAgent"):
        expect(isinstance(agent, DeepAgent), f"got {agent!r:.80}")
        expect(not jax.tree_util.all_leaves([agent]), "its class lacks the decorator")
    with fixed_numerics():
        _check_traces(Traces(agent, spec))
        _Probe(agent, spec).check()


def _check_traces(traces: Traces) -> None:
    """The rules that need nothing to be compiled."""
    agent, key = traces.agent, traces.key
    with rule("init traces; pass a Spec if the network needs other observations"):
        state = traces.state
        expect(
            isinstance(state, AgentState), f"it gave a {type(state).__name__}, not an AgentState"
        )
    arguments = (key, state, traces.batch, traces.observation)
    with rule("the methods trace, change no argument, and give the right shapes"):
        _check_losses(traces)
        first, shapes = _program(agent, *arguments)
        _check_shapes(traces, shapes)
    with rule("the methods are pure, so equal calls agree"):
        second, _ = _program(agent, *arguments)
        expect(first == second, "two calls differ. Draw random numbers only from the key")
    with rule("the methods can be vmapped over hyperparameters; mark as wq.static any that cannot"):
        (group,) = group_variants([agent])
        twice = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype),
            ([x[0] for x in group.numbers], *arguments),
        )
        jax.eval_shape(jax.vmap(lambda x, *rest: _call_all(group.skeleton.fill(x), *rest)), *twice)
    with rule("extra_metrics gives numbers or arrays, under names that the results lack"):
        Metrics().with_agent_names(traces.metric_names(), ())
    with rule("update uses n-step discounts, importance weights and action masks"):
        _expect_none(traces.ignored_fields(*IGNORED_FIELDS))
    with rule("act and greedy_action pick a legal action"):
        _expect_none([*traces.ignored_mask("act"), *traces.ignored_mask("greedy_action")])
    with rule("every hyperparameter and layer takes effect"):
        _expect_none([*traces.ignored_settings(), *traces.ignored_training_mode()])


def _check_losses(traces: Traces) -> None:
    agent, key, state, batch = traces.agent, traces.key, traces.state, traces.batch
    if is_overridden(agent, "losses"):
        losses = jax.eval_shape(lambda *x: agent.losses(*x), key, state.params, state, batch)
        _expect_shape("losses, one for each transition,", losses, agent.batch_size)
    if is_overridden(agent, "td_errors"):
        errors = jax.eval_shape(lambda *x: agent.td_errors(*x), key, state, batch)
        _expect_shape("td_errors", errors, agent.batch_size)


def _check_shapes(traces: Traces, found: dict[str, Any]) -> None:
    state = traces.state
    _expect_shape("update's loss", found["loss"])
    _expect_shape("the posteriors at one observation", found["mean"], traces.spec.num_actions)
    for name in ("act", "greedy_action"):
        _expect_shape(f"the result of {name}", found[name])
        expect(jnp.issubdtype(found[name].dtype, jnp.integer), f"{name} must give an integer")
    before, after = layout_of(state), layout_of(found["state"])
    for name in sorted(x for x in before | after if before.get(x) != after.get(x)):
        was, now = (x.get(name, "missing") for x in (before, after))
        expect(False, f"update must keep the state's structure, but {name} was {was} and is {now}")
    is_same = len({jax.tree.structure(x) for x in (state, found["state"])}) == 1
    expect(is_same, "update must keep the state's structure, but changes a container's type")


def _call_all(
    agent: DeepAgent, key: Any, state: AgentState, batch: Batch, observation: Any
) -> dict[str, Any]:
    # A new copy, in case a method changes its containers.
    leaves, structure = jax.tree.flatten(state)
    state = jax.tree.unflatten(structure, leaves)
    updated, loss = agent.update(key, state, batch)
    found = {
        "first_state": agent.init(key, state.spec),
        "state": updated,
        "loss": loss,
        "act": agent.act(key, state, observation, step=jnp.int32(0), episode_key=key),
        "greedy_action": agent.greedy_action(key, state, observation, 0.0),
        "mean": agent.posteriors(state, observation).mean,
    }
    is_unchanged = list(map(id, jax.tree.leaves(state))) == list(map(id, leaves))
    expect(is_unchanged, "a method changed its state in place. Use dataclasses.replace")
    return found


def _program(agent: DeepAgent, *arguments: Any) -> tuple[Any, dict[str, Any]]:
    """The traced code of `_call_all`, and the shapes of its results.

    Tracing makes Python's own random numbers into constants, so two traces then differ.
    """
    traced, shapes = jax.make_jaxpr(lambda *x: _call_all(agent, *x), return_shape=True)(*arguments)
    constants = [x.tobytes() for x in flatten([jnp.asarray(x) for x in traced.consts]).values()]
    return (re.sub(r" at 0x[0-9a-f]+", "", str(traced)), constants), shapes


def _expect_shape(name: str, value: Any, *shape: int) -> None:
    found = list(value.shape) if hasattr(value, "shape") else type(value).__name__
    expect(found == list(shape), f"{name} must have the shape {list(shape)}, got {found}")


def _expect_none(faults: Iterable[str]) -> None:
    for fault in faults:
        raise AssertionError(fault)


class _Probe:
    """A few states, in each of which one action pays 1, the others pay -1, and the episode ends."""

    def __init__(self, agent: DeepAgent, spec: Spec) -> None:
        self.agent, self.spec, self.random = agent, spec, np.random.default_rng(0)
        self.observations = jax.device_get(_distinct_observations(spec, agent.encoding))
        self.count = len(jax.tree.leaves(self.observations)[0])
        self.best = np.zeros(self.count, np.int32)

        # Nothing runs for long, so optimising the code would cost more time than it saves.
        jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
        self.fresh = jit(lambda: trainer.initial_state(agent, spec, jnp.uint32(0)))()
        self._update, self._actions = jax.jit(self._traced_update), jit(self._traced_actions)

    def check(self) -> None:
        with rule("act and greedy_action pick a legal action"):
            self._check_actions()
        with rule("update does not bootstrap from a terminal state"):
            self._check_terminal_states()
        with rule("the agent learns which action pays, in a task of one step"):
            state = self._learned_state()
        with rule("td_errors are distances; override the method if a loss can be negative"):
            errors = np.asarray(self._update(state, self._batch(), 0.9)[2])
            expect((errors >= 0).all(), "some are negative or NaN")
        with rule("a checkpoint restores the agent and its state"):
            stored = flatten(state)
            restored = flatten(unflatten(from_bytes(to_bytes(stored)), state))
            for name, values in stored.items():
                expect(values.tobytes() == restored[name].tobytes(), f"{name} differs")
            rebuild(describe_for_resuming(self.agent), self.agent)

    def _traced_update(self, state: AgentState, batch: Batch, discount: Any) -> Any:
        """The next state, the loss, and the TD errors if a user's code computes them."""
        agent, keys = with_fields(self.agent, discount=discount), trainer.stream_keys(jnp.uint32(0))
        is_own = is_overridden(agent, "losses") or is_overridden(agent, "td_errors")
        errors = trainer.td_errors(agent, state, keys, batch) if is_own else 0
        return *trainer.learn(agent, state, keys, batch), errors

    def _traced_actions(self, state: AgentState, observations: Any, masks: Any) -> Any:
        def both(key: Any, observation: Any, mask: Any) -> Any:
            arguments, agent = (key, state, observation), self.agent
            exploring = agent.act(*arguments, step=jnp.int32(0), episode_key=key, mask=mask)
            return exploring, agent.greedy_action(*arguments, 0.0, mask=mask)

        return jax.vmap(both)(jax.random.split(jax.random.key(0), _DRAWS), observations, masks)

    def _at(self, states: np.ndarray) -> Any:
        return jax.tree.map(lambda x: x[states], self.observations)

    def _greedy_actions(self, state: AgentState) -> np.ndarray:
        everywhere = self._at(np.arange(_DRAWS) % self.count)
        all_legal = np.ones((_DRAWS, self.spec.num_actions), bool)
        return np.asarray(self._actions(state, everywhere, all_legal)[1])[: self.count]

    def _batch(self) -> Batch:
        size = self.agent.batch_size
        states, following = self.random.integers(self.count, size=(2, size))
        actions = self.random.integers(self.spec.num_actions, size=size, dtype=np.int32)
        actions = np.where(self.random.random(size) < 0.25, self.best[states], actions)
        rewards = np.where(actions == self.best[states], 1, -1).astype(np.float32)
        return Batch(self._at(states), actions, rewards, self._at(following), np.ones(size, bool))

    def _check_actions(self) -> None:
        rows, count = np.arange(_DRAWS), self.spec.num_actions
        masks = self.random.random((_DRAWS, count)) < 0.3
        masks[rows, self.random.integers(count, size=_DRAWS)] = True
        chosen = jax.device_get(self._actions(self.fresh, self._at(rows % self.count), masks))
        for name, actions in zip(("act", "greedy_action"), chosen, strict=True):
            expect(np.isin(actions, range(count)).all(), f"{name} picked one out of range")
            expect(masks[rows, actions].all(), f"{name} picked one that its mask forbids")

    def _check_terminal_states(self) -> None:
        batch, state = self._batch(), self.fresh

        def loss(state: AgentState = state, batch: Batch = batch, discount: float = 0.9) -> float:
            return float(self._update(state, batch, discount)[1])

        def differs(**changes: Any) -> bool:
            return not np.isclose(loss(**changes), loss(), rtol=1e-5, atol=0, equal_nan=True)

        advice = "Take each transition's discount from self.discounts(batch)"
        expect(not differs(discount=0.1), f"the loss depends on the discount. {advice}")
        # Either alone is fine: a bonus may read the next state, and a penalty the target network.
        shifted = jax.tree.map(lambda x: x + x.dtype.type(0.1), jax.device_get(state.target_params))
        reads_target = differs(state=with_fields(state, target_params=shifted))
        reads_next = differs(batch=batch._replace(next_observation=self._batch().next_observation))
        expect(not (reads_target and reads_next), f"the loss depends on its value. {advice}")

    def _learned_state(self) -> AgentState:
        state = self.fresh
        # So that the untrained network is wrong in every state.
        self.best = (self._greedy_actions(state) + 1) % self.spec.num_actions
        for updates in range(_UPDATES_BETWEEN_TESTS, _MOST_UPDATES + 1, _UPDATES_BETWEEN_TESTS):
            for _ in range(_UPDATES_BETWEEN_TESTS):
                state, loss, _ = self._update(state, self._batch(), 0.9)
            expect(np.isfinite(loss), f"the loss is {loss} after {updates} updates")
            counted = f"state.updates is {state.updates} after {updates} updates"
            expect(int(state.updates) == updates, f"{counted}, and a run's keys follow from it")
            if np.array_equal(self._greedy_actions(state), self.best):
                return state
        raise AssertionError(
            f"after {_MOST_UPDATES:,} updates its greedy actions are still wrong. Check the "
            "loss's sign, that its gradient reaches `params`, and the learning rate"
        )


def _distinct_observations(spec: Spec, encoding: str) -> Any:
    random, size = np.random.default_rng(0), int(np.prod(spec.observation_shape))
    count = min(_PROBE_STATES, size)
    if spec.discrete:
        values: Any = np.arange(count)
    elif encoding != "raw":
        values = np.eye(count, size)
    else:
        low, high = spec.bounds()
        low = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
        values = random.uniform(low, np.where(np.isfinite(high), high, low + 2), (count, size))
    if not spec.discrete:
        values = values.reshape(count, *spec.observation_shape).astype(np.float32)
    return jax.jit(jax.vmap(lambda x: encode(x, spec, encoding)[0]))(values)
