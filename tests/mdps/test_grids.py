import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wqljax as wq
from tests.mdps.reference import outcomes_of

UP, DOWN, LEFT, RIGHT = range(4)


def test_frozen_lakes_map_has_frozen_lakes_value():
    lake = wq.mdps.grid_world("SFFF\nFHFH\nFFFH\nHFFG", slip=2 / 3, rewards={"F": 0})
    assert round(wq.solve(lake).start_value, 6) == 0.542026


def test_the_dynamics_of_a_small_map():
    # S0 #  G1
    # .2 M3 H4
    options = {"slip": 0.2, "step_reward": -1, "rewards": {"m": -4, "H": -9}}
    mdp = wq.mdps.grid_world(["S#G", ".MH"], **options)
    assert_array_equal(mdp.terminal, [0, 1, 0, 0, 1])
    assert mdp.state_names == ("r1c1", "r1c3", "r2c1", "r2c2", "r2c3")
    assert mdp.action_names == ("up", "down", "left", "right")
    for pair, expected in {
        (0, RIGHT): {(0, -1): 0.9, (2, -1): 0.1},
        (2, RIGHT): {(3, -5): 0.8, (0, -1): 0.1, (2, -1): 0.1},
        (3, UP): {(3, -5): 0.8, (2, -1): 0.1, (4, -10): 0.1},
        (3, LEFT): {(2, -1): 0.8, (3, -5): 0.2},
        (0, DOWN): {(2, -1): 0.8, (0, -1): 0.2},
    }.items():
        assert outcomes_of(mdp, *pair) == pytest.approx(expected), pair


def test_several_starts_are_equally_likely_and_any_mark_may_end_an_episode():
    mdp = wq.mdps.grid_world("SGS5", rewards={"5": 5}, terminal="5")
    assert_array_equal(mdp.initial, [0.5, 0, 0.5, 0])
    assert_array_equal(mdp.terminal, [0, 0, 0, 1])


@pytest.mark.parametrize("seed", range(5))
def test_a_cells_value_is_discounted_by_its_distance_through_the_maze(seed):
    marks = np.random.default_rng(seed).choice(list("#H."), (7, 9), p=[0.2, 0.1, 0.7])
    marks[0, 0], marks[3, 4] = "S", "G"
    steps = np.where(marks == "G", 0, np.inf)
    for _ in range(marks.size):
        around = np.pad(steps, 1, constant_values=np.inf)
        nearest = np.min(
            [around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]], 0
        )
        steps = np.where(np.isin(marks, ["S", "."]), nearest + 1, steps)
    values = wq.solve(wq.mdps.grid_world(["".join(row) for row in marks], discount=0.9)).v
    assert_allclose(values, np.where(steps > 0, 0.9 ** (steps - 1), 0)[marks != "#"], atol=1e-12)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("..G", {}, "at least one start"),
        ("", {}, "at least one start"),
        ("S.G\n.X.", {}, "row 2 has 'X'; use only S, G, H, . and #, or give another mark its"),
        ("S.G\n..", {}, "row 2 has 2 cells, but row 1 3"),
        (["S" * 501] * 500, {}, "250,500 free cells; the limit is 250,000"),
        ("SG", {"slip": 1.5}, r"slip must lie in \[0, 1\]"),
        ("SG", {"step_reward": np.inf}, "step_reward must be one finite number"),
        ("SG", {"rewards": [1]}, "must map marks to numbers"),
        ("SG", {"rewards": {"goal": 1}}, "a mark is one character"),
        ("SG", {"rewards": {"#": -1}}, "a mark is one character"),
        ("SG", {"rewards": {"g": 1, "G": 2}}, "names 'G' twice"),
        ("SG", {"rewards": {"G": "much"}}, "the reward of G must be one finite number"),
        ("SG", {"terminal": "GX"}, "terminal has 'X'"),
        ("SG", {"terminal": [1]}, "a string of marks"),
    ],
)
def test_mistakes_are_refused(rows, options, message):
    with pytest.raises(ValueError, match=message):
        wq.mdps.grid_world(rows, **options)
