"""Sparse matrices give the task that the equal dense arrays give, or the same complaint."""

import re

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import wqljax as wq
from tests.mdps.reference import dense_task

from_arrays = wq.FiniteMDP.from_arrays
FORMATS = ("csr", "csc", "coo", "lil", "dok", "dia", "bsr")
STAY = scipy.sparse.eye_array(3)


def per_action(dense, kind=scipy.sparse.csr_array):
    return [kind(matrix) for matrix in np.swapaxes(dense, 0, 1)]


def digest(mdp):
    return mdp._describe()["sha256"]


@pytest.mark.parametrize("kind", [f"{f}_{kind}" for f in FORMATS for kind in ("array", "matrix")])
def test_every_format_gives_the_dense_task(kind):
    task, kind = dense_task(0, successors=5), getattr(scipy.sparse, kind)
    task.rewards[task.rewards < 0] = 0
    options = {"initial": task.initial, "terminal": task.terminal}
    transitions, by_pair = per_action(task.transitions, kind), task.rewards[:, :, 0]
    for dense, sparse in ((task.rewards, per_action(task.rewards, kind)), (by_pair, by_pair)):
        expected = from_arrays(task.transitions, dense, **options)
        assert digest(from_arrays(transitions, sparse, **options)) == digest(expected)


@pytest.mark.parametrize("holder", [tuple, lambda x: np.fromiter(x, object)])
def test_a_tuple_or_an_object_array_may_hold_them_beside_dense_matrices(holder):
    turn = np.roll(np.eye(3), 1, axis=1)
    transitions, rewards = from_arrays(holder([STAY, turn]), holder([2 * turn, STAY])).to_arrays()
    assert_array_equal(transitions, np.stack([np.eye(3), turn], axis=1))
    assert_array_equal(rewards, 0)


def test_duplicates_are_summed_in_float64_and_the_users_matrices_left_alone():
    chances, where = [0.5, 0.25, 0.25, 0, 1], ([0, 0, 0, 1, 1], [1, 0, 1, 0, 1])
    transitions = scipy.sparse.coo_array((chances, where))
    rewards = scipy.sparse.coo_array((np.full(5, 100, np.int8), where))
    expected = from_arrays([[[0.25, 0.75]], [[0, 1]]], [[[100, 200]], [[100, 100]]])
    assert digest(from_arrays([transitions], [rewards])) == digest(expected)
    assert_array_equal(transitions.data, chances)
    assert rewards.nnz == 5


def test_terminal_states_alone_need_no_entry():
    nothing = [scipy.sparse.csr_array((2, 2))]
    assert_array_equal(wq.solve(from_arrays(nothing, nothing, terminal=[True, True])).v, 0)


@pytest.mark.parametrize(
    ("row", "reward"),
    [([0.5, 0.3, 0.1], 0), ([0, 0, 0], 0), ([1.25, -0.25, 0], 0), ([1, np.nan, 0], 0)]
    + [([1, 0, 0], reward) for reward in (np.nan, np.inf, -1e38)],
)
def test_a_bad_number_gets_the_dense_forms_message(row, reward):
    transitions, rewards = np.full((3, 2, 3), 1 / 3), np.ones((3, 2, 3))
    transitions[2, 1], rewards[2, 1, 1] = row, reward
    with pytest.raises(ValueError, match="state 2, action 1") as dense:
        from_arrays(transitions, rewards)
    for form in (per_action(rewards), rewards[:, :, 1]):
        with pytest.raises(ValueError, match=re.escape(str(dense.value))):
            from_arrays(per_action(transitions), form)


@pytest.mark.parametrize(
    ("transitions", "rewards", "message"),
    [
        (STAY, np.zeros((3, 1)), "transitions must be a list of one [S, S] matrix per action"),
        ([STAY], STAY, "rewards must be a list of one [S, S] matrix per action"),
        ([STAY.tocsr()[:2]], 0, "transitions[0] must have shape [S, S], got [2, 3]"),
        ([STAY, np.eye(4)], 0, "transitions[1] must have shape [3, 3], got [4, 4]"),
        ([STAY, "text"], 0, "transitions[1] must be a rectangular array of numbers"),
        ([STAY] * 2, np.zeros((2, 3)), "rewards must have shape [3, 2] or be one sparse matrix"),
        ([STAY] * 2, [STAY], "one matrix for each of the 2 actions, got 1"),
        ([STAY], [scipy.sparse.eye_array(4)], "rewards[0] must have shape [3, 3], got [4, 4]"),
        (np.eye(3)[:, None], [STAY], "rewards may be sparse matrices only if transitions are too"),
    ],
)
def test_a_wrong_layout_is_named(transitions, rewards, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        from_arrays(transitions, rewards)


@pytest.mark.parametrize("rewards", [np.c_[[0, 0, 5]], [scipy.sparse.diags_array([0.0, 0, 5])]])
def test_a_reward_put_on_a_terminal_state_gets_a_warning(rewards):
    with pytest.warns(UserWarning, match="the reward 5 of terminal state 2 is never paid"):
        from_arrays([STAY], rewards, terminal=[False, False, True])
