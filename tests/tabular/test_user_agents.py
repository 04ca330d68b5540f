"""Agents as people write them, each of which must learn that the last arm pays best."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wqljax as wq

BANDIT = wq.FiniteMDP.from_arrays(np.ones((1, 3, 1)), [[1.0, 2.0, 4.0]], discount=0, horizon=5)


class Greedy:
    start = 10.0

    def init(self, key, spec):
        return jnp.full((spec.num_states, spec.num_actions), self.start)

    def act(self, key, state, observation, mask=None):
        return state[observation].argmax()

    def update(self, key, state, transition):
        return state.at[transition.observation, transition.action].set(transition.reward)

    def q_values(self, state):
        return state


class Plain(Greedy):
    def __init__(self, start=10.0):
        self.start = start


@dataclasses.dataclass
class Unregistered(Greedy):
    start: float = 10.0


class AsTuple(NamedTuple):
    start: float = 10.0
    init, act, update, q_values = Greedy.init, Greedy.act, Greedy.update, Greedy.q_values


class Sorting(Greedy):
    def act(self, key, state, observation, mask=None):
        return jnp.argsort(state[observation])[-1]


class Multiplying(Greedy):
    def act(self, key, state, observation, mask=None):
        return (jnp.eye(64, 3).T @ jnp.tanh(jnp.eye(64) / 99) @ jnp.eye(64, 3) @ state[0]).argmax()


class Scattering(Greedy):
    def update(self, key, state, transition):
        twice = jnp.stack([transition.action] * 2)
        return state.at[0, twice].min(transition.reward)


class KeepingAKey(Greedy):
    def init(self, key, spec):
        return {"q": super().init(key, spec), "key": key}

    def act(self, key, state, observation, mask=None):
        return super().act(key, state["q"], observation)

    def update(self, key, state, transition):
        return state | {"q": super().update(key, state["q"], transition), "key": key}

    def q_values(self, state):
        return state["q"]


class KeepingNoHistory(KeepingAKey):
    def init(self, key, spec):
        return super().init(key, spec) | {
            "history": jnp.zeros((0, 2)),
            "spare_keys": jax.random.split(key, 0),
        }


def run(agent, **options):
    return wq.sweep(agent, BANDIT, steps=20, epoch_steps=10, seeds=3, **options)


@pytest.mark.parametrize("engine", ["kernel", "vmap"])
@pytest.mark.parametrize(
    "kind", [Greedy, Sorting, Multiplying, Scattering, KeepingAKey, KeepingNoHistory]
)
@pytest.mark.usefixtures("quick_kernels")
def test_ordinary_jax_code_runs_on_either_engine(kind, engine):
    assert run(kind(), engine=engine).regret.values.tolist() == [[3 + 2, 0]] * 3


@pytest.mark.parametrize("kind", [Plain, Unregistered, AsTuple])
@pytest.mark.usefixtures("quick_kernels")
def test_any_class_that_keeps_its_arguments_can_be_swept(kind):
    regret = run(kind(), grid={"start": [0.0, 10.0]}).regret.sum("epoch")
    # From a pessimistic start the first arm is never left.
    assert regret.values.tolist() == [[20 * 3] * 3, [3 + 2] * 3]


@pytest.mark.usefixtures("quick_kernels")
def test_a_hyperparameter_may_be_an_empty_array():
    @wq.frozen
    class Adding(Greedy):
        extras: jax.Array

        def init(self, key, spec):
            return super().init(key, spec) + self.extras.sum()

    assert run(Adding(extras=jnp.zeros(0))).regret.values.tolist() == [[3 + 2, 0]] * 3


@pytest.mark.usefixtures("quick_kernels")
def test_changing_an_agent_is_never_hidden_by_compiled_code():
    agent = Plain(10.0)
    assert run(agent).regret.sum() == 3 * 5
    agent.start = 0.0
    assert run(agent).regret.sum() == 3 * 60


@pytest.mark.parametrize("action", [3, -1])
@pytest.mark.usefixtures("quick_kernels")
def test_an_action_that_the_task_lacks_is_an_error(action):
    class OutOfRange(Greedy):
        def act(self, key, state, observation, mask=None):
            return jnp.int32(action)

    with pytest.raises(ValueError, match="its actions are 0 to 2"):
        run(OutOfRange())


@pytest.mark.parametrize(
    ("method", "code", "message"),
    [
        ("act", lambda self, key, state, at: state[at], r"one integer, got float32\[3\]"),
        ("act", lambda self, key, state, at: 0 if state[at, 0] else 1, "wq.static"),
        ("update", lambda self, key, state, step: state[0], "like the one it was given"),
        ("q_values", lambda self, state: state[0], r"must have shape \[1, 3\]"),
    ],
)
def test_a_mistake_in_an_agent_is_named_before_anything_compiles(
    method, code, message, compilations
):
    with pytest.raises(TypeError, match=f"Broken.{method}.*{message}"):
        run(type("Broken", (Greedy,), {method: code})())
    assert not compilations


@pytest.mark.usefixtures("quick_kernels")
def test_runs_that_diverge_are_nan_and_affect_no_others():
    @wq.frozen
    class Rooting(Greedy):
        under_root: float = 1.0

        def update(self, key, state, transition):
            return super().update(key, state, transition) * jnp.sqrt(self.under_root)

    with pytest.warns(UserWarning, match="3 of 6 runs ended with NaN"):
        results = run(Rooting(), grid={"under_root": [-1, 1]})
    np.testing.assert_array_equal(wq.summarize(results).regret, [np.nan, 3 + 2])
    assert wq.score(results).isnull().values.tolist() == [[True] * 3, [False] * 3]


@pytest.mark.usefixtures("quick_kernels")
def test_a_subclass_of_wql_runs_once_it_is_frozen_and_is_told_so():
    class AlwaysOne(wq.WQL):
        def act(self, key, state, observation, mask=None):
            return jnp.int32(1)

    with pytest.raises(TypeError, match=r"put @wq\.frozen above class AlwaysOne"):
        AlwaysOne()
    assert (run(wq.frozen(AlwaysOne)()).regret == 10 * 2).all()


class Blending(Greedy):
    """Its values are products and sums that XLA may round differently at each use."""

    def init(self, key, spec):
        return jax.random.uniform(key, (2, spec.num_states, spec.num_actions))

    def act(self, key, state, observation, mask=None):
        return 0

    def update(self, key, state, transition):
        return state

    def q_values(self, state):
        return state[0] * state[1] + state[1] * state[1]


@pytest.mark.parametrize("engine", ["kernel", "vmap"])
def test_computed_values_have_a_greedy_action_in_every_run(engine):
    results = wq.sweep(
        Blending(), BANDIT, steps=5, epoch_steps=5, seeds=64, greedy_return=True, engine=engine
    )
    # Five pulls of one arm.
    assert set(results.greedy_return.values.ravel()) == {5, 10, 20}
