"""Tasks built from arrays hold what they were given."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wqljax as wq
from tests.mdps.reference import dense_task, outcomes_of

from_arrays = wq.FiniteMDP.from_arrays
TRANSITIONS = [[[0.25, 0.75], [1, 0]], [[0, 1], [0.5, 0.5]]]
REWARDS = [[1, 2], [3, 4]]


def test_rewards_of_pairs_round_trip():
    task = dense_task(0)
    rewards = task.rewards[:, :, 0]
    transitions_back, rewards_back = from_arrays(task.transitions, rewards).to_arrays()
    # Nearer than float32 could hold them.
    assert_allclose(transitions_back, task.transitions, rtol=1e-14)
    assert_allclose(rewards_back, rewards, rtol=1e-14)


def test_rewards_of_transitions_are_kept_apart_and_come_back_as_expectations():
    mdp = from_arrays(TRANSITIONS, [[[4, -8], [1, 99]], [[99, 2], [3, 5]]])
    assert outcomes_of(mdp, 0, 0) == {(0, 4): 0.25, (1, -8): 0.75}
    transitions, rewards = mdp.to_arrays()
    assert_array_equal(transitions, TRANSITIONS)
    assert_array_equal(rewards, [[-5, 1], [2, 4]])


@pytest.mark.parametrize("convert", [list, np.float32, jnp.asarray], ids=["list", "f32", "jax"])
def test_any_array_type_is_stored_in_float64(convert):
    mdp = from_arrays(convert(TRANSITIONS), convert(REWARDS), initial=convert([0.5, 0.5]))
    stored = (*mdp.to_arrays(), mdp.initial)
    for array, given in zip(stored, (TRANSITIONS, REWARDS, [0.5, 0.5]), strict=True):
        assert_array_equal(array, np.float64(given), strict=True)


def test_defaults():
    mdp = from_arrays(TRANSITIONS, REWARDS)
    assert repr(mdp) == "FiniteMDP('task', 2 states, 2 actions, discount=0.99, horizon=100)"
    assert_array_equal(mdp.initial, [1, 0])
    assert_array_equal(mdp.terminal, [False, False])


@pytest.mark.parametrize("state", [1, np.int32(1)])
def test_the_start_may_be_one_state(state):
    assert_array_equal(from_arrays(TRANSITIONS, REWARDS, initial=state).initial, [0, 1])


def test_only_possible_transitions_are_stored():
    mdp = dense_task(0, 50, 3, successors=2, terminals=0).build()
    assert {len(column) for column in mdp._outcomes} == {50 * 3 * 2}


def test_a_large_task_is_built_and_evaluated_without_a_dense_matrix():
    wq.evaluate_policy(wq.mdps.river_swim(), np.zeros(6))  # Imports must not be counted.
    states = 4_000
    tracemalloc.start()
    try:
        wq.evaluate_policy(wq.mdps.river_swim(states), np.zeros(states))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # One dense matrix of float64 takes eight times this.
    assert peak < states * states


@pytest.mark.parametrize("rows", [[[0, 0], [0, 0]], [[1, 0], [0.5, 0.5]]], ids=["zero", "given"])
def test_a_terminal_state_loops_unpaid_whatever_its_rows(rows):
    mdp = from_arrays([TRANSITIONS[0], rows], REWARDS, terminal=[False, True])
    transitions, rewards = mdp.to_arrays()
    assert_array_equal(transitions, [TRANSITIONS[0], [[0, 1], [0, 1]]])
    assert_array_equal(rewards, [[1, 2], [0, 0]])


def test_a_task_shares_no_array_with_its_caller():
    task = dense_task(0)
    mdp, untouched = task.build(), dense_task(0).build()
    for array in (task.transitions, task.rewards, task.initial, task.terminal, *mdp.to_arrays()):
        array[...] = 0
    assert mdp._describe() == untouched._describe()
    assert_array_equal(mdp.terminal, untouched.terminal)
    assert_array_equal(mdp.to_arrays()[1], untouched.to_arrays()[1])


def test_a_task_cannot_be_changed_in_place():
    mdp = from_arrays(TRANSITIONS, REWARDS)
    with pytest.raises(AttributeError, match="discount"):
        mdp.discount = 0.5
    for array in (mdp.initial, mdp.terminal):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


def test_replace_leaves_nothing_stale_and_the_original_alone():
    mdp = from_arrays([[[1]]], [[3]], discount=0.5, horizon=10)
    assert mdp.spec.discount == 0.5
    other = mdp.replace(discount=0.75, horizon=2, name="other")
    assert (other.name, other.spec.discount) == ("other", 0.75)
    for task, expected in ((mdp, (6, 30)), (other, (12, 6))):
        solution = wq.solve(task)
        assert (solution.start_value, solution.episode_return) == pytest.approx(expected)


def test_replace_cannot_change_the_dynamics():
    with pytest.raises(ValueError, match="num_states"):
        wq.mdps.chain().replace(num_states=3)


@pytest.mark.parametrize(
    "change",
    [
        {"transitions": [[[0.5, 0.5], [1, 0]], TRANSITIONS[1]]},
        {"rewards": [[1, 2], [3, 4 + 1e-12]]},
        {"initial": 1},
        {"terminal": [False, True]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_recorded_digest_tells_models_apart(change):
    def digest(**changes):
        arguments = {"transitions": TRANSITIONS, "rewards": REWARDS} | changes
        return from_arrays(**arguments)._describe()["sha256"]

    assert digest() == digest(name="same model") != digest(**change)
