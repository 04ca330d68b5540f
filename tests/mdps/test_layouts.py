"""Every layout of one task's arrays gives that task, and an ambiguous one is reported."""

import re

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import wqljax as wq
from tests.mdps.reference import dense_task
from wqljax.mdps.io.arrays import AmbiguousLayoutWarning

pytestmark = pytest.mark.filterwarnings("error::wqljax.mdps.io.arrays.AmbiguousLayoutWarning")
from_arrays = wq.FiniteMDP.from_arrays


def objects(matrices):
    return np.fromiter(matrices, object)


def sparse(matrices):
    return [scipy.sparse.csr_matrix(matrix) for matrix in matrices]


def square_task(seed=0):
    return dense_task(seed, states=4, actions=4, successors=2, terminals=0)


def refused(message):
    return pytest.raises(ValueError, match=re.escape(message))


@pytest.mark.parametrize("hold_rewards", [np.array, list, objects, sparse])
@pytest.mark.parametrize("hold", [np.array, list, tuple, objects, sparse])
def test_actions_first_data_in_any_container(hold, hold_rewards):
    for task, layout in ((dense_task(0), None), (square_task(), "ASS")):
        mdp = from_arrays(
            hold(task.transitions.swapaxes(0, 1)),
            hold_rewards(task.rewards.swapaxes(0, 1)),
            layout=layout,
            terminal=task.terminal,
            discount=task.discount,
        )
        assert_allclose(wq.solve(mdp).q, task.optimal_q(), atol=1e-12)


@pytest.mark.parametrize("hold", [np.array, sparse])
def test_the_forest_of_pymdptoolbox(hold):
    wait, cut = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3
    mdp = from_arrays(hold([wait, cut]), [[0, 0], [0, 1], [4, 2]], discount=0.9)
    # Always waiting: v₂ = v₁ + 4, v₁ = 0.09 v₀ + 0.81 v₂, v₀ = 0.09 v₀ + 0.81 v₁.
    assert_allclose(wq.solve(mdp).v, [26.244, 29.484, 33.484])


@pytest.mark.parametrize("hold", [lambda x: x.swapaxes(0, 1), np.array, sparse])
def test_rewards_by_state_are_paid_for_each_step_from_it(hold):
    transitions = hold(dense_task(1, states=5, actions=2).transitions.swapaxes(0, 1))
    _, rewards = from_arrays(transitions, [3, 1, 4, 1, 5]).to_arrays()
    assert_allclose(rewards, [[3, 3], [1, 1], [4, 4], [1, 1], [5, 5]])


def test_as_many_states_as_actions_are_read_states_first_with_a_warning():
    task = square_task()
    with pytest.warns(AmbiguousLayoutWarning, match="layout='SAS' or layout='ASS'") as caught:
        mdp = from_arrays(task.transitions, task.rewards)
    assert caught[0].filename == __file__
    assert_allclose(mdp.to_arrays()[0], task.transitions)
    assert mdp._describe() == from_arrays(task.transitions, task.rewards, layout="sas")._describe()
    with refused("fit both [S, A, S] and [A, S, S]"):
        from_arrays(task.transitions, task.rewards, layout="auto")
    with refused("fit both"):
        from_arrays(objects(task.transitions), task.rewards)


@pytest.mark.parametrize("layout", [None, "auto"])
@pytest.mark.parametrize("turn", [np.array, lambda x: x.swapaxes(0, 1)])
@pytest.mark.parametrize("clue", ["terminal", "available"])
def test_empty_rows_tell_the_layout(layout, turn, clue):
    transitions, flags = square_task().transitions, np.ones((4, 4), bool)
    flags[3 if clue == "terminal" else (3, 1)] = False
    transitions[~flags] = 0
    given = {"terminal": ~flags[:, 0]} if clue == "terminal" else {"available": flags}
    mdp = from_arrays(turn(transitions), np.zeros(4), layout=layout, **given)
    assert_allclose(mdp.to_arrays()[0][:3], transitions[:3])


def test_layouts_that_agree_are_not_ambiguous():
    adding = np.eye(3)[np.add.outer(range(3), range(3)) % 3]
    assert_array_equal(from_arrays(adding, np.arange(3), layout="auto").to_arrays()[0], adding)
    with refused("fit both"):
        from_arrays(adding, np.arange(27).reshape(3, 3, 3), layout="auto")


def test_an_error_is_located_under_each_layout():
    transitions = square_task().transitions
    transitions[1, 2] /= 2
    with pytest.raises(ValueError, match=r"state 1, action 2 .*\[A, S, S\].* state 2, action 1"):
        from_arrays(transitions, np.zeros(4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout": "SSA"}, "unknown layout 'SSA'"),
        ({"layout": 1}, "unknown layout 1"),
        ({"layout": "ASS"}, "must have shape [A, S, S], got [3, 2, 3], which fits layout='SAS'"),
        ({"transitions": sparse([np.eye(3)] * 2), "layout": "SAS"}, "their layout is 'ASS'"),
        ({"transitions": np.ones((3, 3, 2))}, "the last axis is the next state"),
        ({"rewards": np.zeros((2, 3))}, "for [A, S] data use .T"),
        ({"reward_std": -1}, "the reward_std of state 0, action 0 is -1.0"),
        ({"reward_std": [0, np.nan, 0]}, "the reward_std of state 1, action 0 is nan"),
        ({"reward_std": [1, 1]}, "reward_std must have shape [3, 2] or [3, 2, 3], got [2]"),
        ({"available": np.ones((2, 3))}, "shape [3, 2]; got shape [2, 3]"),
        ({"available": [[0, 1], [0, 2], [1, 1]]}, "booleans, not action numbers; got 2"),
        ({"available": [[0, 1], [0, 0], [1, 1]]}, "state 1 has no legal action"),
        ({"state_names": "abc"}, "state_names must be a list of strings, got a str"),
        ({"state_names": {"a", "b", "c"}}, "state_names must be a list of strings, got a set"),
        ({"state_names": ["a", "b"]}, "must name all 3 states, got 2"),
        ({"action_names": ["a", "a"]}, "2 actions are called 'a'"),
        ({"action_names": ["a", " "]}, "must be text, and not blank; got ' '"),
        ({"action_names": ["a", 1]}, "must be text, and not blank; got 1"),
        ({"state_names": ["new", "worn", "out"], "initial": "wron"}, "did you mean 'worn'?"),
        (
            {"state_names": list("xyz"), "action_names": list("ab"), "rewards": [0, np.inf, 0]},
            "the reward of state 'y', action 'a' is inf",
        ),
    ],
)
def test_mistakes(changes, message):
    arguments = {"transitions": np.full((3, 2, 3), 1 / 3), "rewards": np.zeros((3, 2))}
    with refused(message):
        from_arrays(**arguments | changes)


def test_the_record_tells_apart_what_is_in_use_and_nothing_else():
    def record(**options):
        return str(from_arrays(np.full((3, 2, 3), 1 / 3), np.zeros(3), **options)._describe())

    assert record() == record(available=np.ones((3, 2)), reward_std=0, layout="SAS")
    variants = [
        {},
        {"available": [[1, 1], [1, 1], [1, 0]]},
        {"available": [[1, 1], [1, 1], [0, 1]]},
        {"reward_std": 1},
        {"reward_std": [1, 1, 2]},
        {"state_names": list("abc")},
        {"state_names": list("acb")},
        {"action_names": list("ab")},
    ]
    assert len({record(**options) for options in variants}) == len(variants)


def test_a_fault_that_both_layouts_share_is_said_once():
    with pytest.raises(ValueError, match=r"^rewards must have shape \[2, 2\] or \[2, 2, 2\], got"):
        wq.FiniteMDP.from_arrays(np.full((2, 2, 2), 0.5), [1, 2, 3])
