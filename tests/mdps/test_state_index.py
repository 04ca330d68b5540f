"""An observation's state index, in Python and in compiled code."""

import itertools

import gymnax
import jax
import numpy as np
import pytest
from gymnasium import spaces

from wqljax.mdps.state_index import StateIndex, gymnax_index

SPACES = [
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([[2, 3], [1, 4]], start=[[1, -1], [7, 0]]),
    spaces.MultiBinary([2, 2]),
    spaces.Box(np.array([0, 250]), np.array([2, 255]), dtype=np.uint8),
    spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2), spaces.Discrete(2, start=4)]),
    spaces.Dict(z=spaces.Discrete(2), a=spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)])),
]


@pytest.mark.parametrize(("space", "size"), [*zip(SPACES, (5, 24, 16, 18, 24, 12), strict=True)])
def test_indices_and_observations_correspond_one_to_one(space, size):
    index = StateIndex.of_space(space, "it")
    observations = list(map(index.observation, range(size)))
    assert index.size == len(set(index.names)) == size
    assert all(map(space.contains, observations))
    assert list(map(index, observations)) == list(range(size))
    stacked = jax.tree.map(lambda *rows: np.array(rows), *observations)
    traced, is_valid, _ = jax.jit(jax.vmap(index.traced))(stacked)
    assert (traced.tolist(), is_valid.all()) == (list(range(size)), True)


def test_the_last_entry_changes_fastest_and_nothing_is_clamped():
    index = StateIndex.of_sizes((2, 3))
    assert list(map(index, itertools.product(range(2), range(3)))) == list(range(6))
    wrong = np.array([(0, 3), (2, 0), (-1, 2), (0, -0.5), (0, 1.5), (np.nan, 0), (0, 2**32 + 1)])
    assert not jax.jit(jax.vmap(index.traced))(wrong)[1].any()
    for numbers in wrong:
        with pytest.raises(ValueError, match=r"whole numbers from \(0, 0\) to \(1, 2\)"):
            index(numbers)


@pytest.mark.parametrize(
    ("space", "error"),
    [
        (spaces.Dict(x=spaces.Box(0, 1, (2,))), r"observation\['x'\] is continuous"),
        (spaces.Box(0, np.inf, (1,), np.int64), "is unbounded"),
        (spaces.Box(0, 255, (84, 84), np.uint8), r"about 10\^16993 possible observations"),
    ],
)
def test_a_space_that_fits_no_table_is_refused(space, error):
    with pytest.raises(ValueError, match=error):
        StateIndex.of_space(space, "it")


def test_gymnaxs_boards_give_their_positions():
    def index_of(name):
        env, params = gymnax.make(name)
        return gymnax_index(name, env.observation_space(params))

    board = np.zeros((10, 5))
    board[3, 4] = board[9, 1] = 1
    assert index_of("Catch-bsuite")(board) == (3 * 5 + 4) * 5 + 1
    sea = index_of("DeepSea-bsuite")
    assert (sea(np.eye(64)[10].reshape(8, 8)), sea(np.zeros((8, 8)))) == (10, 64)
    assert index_of("FourRooms-misc")(np.array([0.0, 1, 0, 2])) == 12**2 + 2
