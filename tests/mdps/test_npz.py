"""A task saved with NumPy reads back, and a file that is no such task is named as one."""

import io
import re
import zipfile

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import wqljax as wq
from tests.mdps.reference import dense_task

from_npz = wq.FiniteMDP.from_npz
SMALL = {"P": np.full((3, 2, 3), 1 / 3), "R": np.zeros(3)}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "plant.npz"


def refused(message):
    return pytest.raises(ValueError, match=re.escape(message))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("keys", ["transitions rewards", "P R", "t r", "Transitions REWARD"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_a_saved_task_has_its_values(file, save, keys, axes):
    task = dense_task(0)
    arrays = (task.transitions.transpose(axes), task.rewards.transpose(axes))
    extras = {"initial": task.initial, "terminal": task.terminal, "gamma": 0.9, "horizon": 20}
    save(file, **dict(zip(keys.split(), arrays, strict=True)), **extras)
    mdp = from_npz(str(file))
    assert_allclose(wq.solve(mdp).q, task.optimal_q(), atol=1e-12)
    assert_allclose(mdp.initial, task.initial)
    assert (mdp.name, mdp.horizon) == ("plant", 20)


def test_names_and_options_come_from_the_file_unless_given(file):
    available = np.array([[1, 0], [1, 1], [0, 1]], bool)
    names = {"states": ["NA", "007", "größe"], "action_names": [b"go", "é".encode()]}
    options = {"start": "007", "discount": [[0.5]], "horizon": np.inf, "name": "mill"}
    np.savez(file, **SMALL, **names, **options, mask=available, reward_std=2)
    mdp = from_npz(file)
    assert (mdp.state_names, mdp.action_names) == (("NA", "007", "größe"), ("go", "é"))
    assert (mdp.discount, mdp.horizon, mdp.name) == (0.5, None, "mill")
    assert_array_equal(mdp.initial, [0, 1, 0])
    assert_array_equal(mdp.available, available)
    assert_array_equal(mdp._reward_std, 2)
    mdp = from_npz(file, discount=0, horizon=5, initial=2, name=None)
    assert (mdp.discount, mdp.horizon, mdp.name, mdp.initial[2]) == (0, 5, "mill", 1)


def test_states_may_be_named_by_numbers(file):
    np.savez(file, **SMALL, states=[10, 20, 30], initial=1, horizon=9)
    mdp = from_npz(file, horizon=None)
    assert (mdp.state_names, mdp.initial[1], mdp.horizon) == (("10", "20", "30"), 1, None)


def test_an_ambiguous_layout_is_an_error(file):
    transitions = dense_task(0, states=4, actions=4).transitions
    np.savez(file, P=transitions, R=np.zeros(4))
    with refused("Say which, with layout="):
        from_npz(file)
    np.savez(file, P=transitions, R=np.zeros(4), layout="ASS")
    assert_allclose(from_npz(file).to_arrays()[0], transitions.swapaxes(0, 1))
    assert_allclose(from_npz(file, layout="SAS").to_arrays()[0], transitions)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "has no key 'transitions', nor P or T; it has nothing"),
        ({"P": SMALL["P"]}, "has no key 'rewards', nor R; it has P"),
        (SMALL | {"discont": 0.9}, "unknown key 'discont'; did you mean 'discount'?"),
        (SMALL | {"T": 100}, "gives the transitions twice, as 'P' and 'T'"),
        (SMALL | {"discount": [0.5, 0.9]}, "must be one value, got shape [2]"),
        (SMALL | {"R": np.zeros(3, complex)}, "must be real numbers or text, not complex128"),
        (SMALL | {"horizon": None}, "np.inf for no horizon"),
        (SMALL | {"R": np.zeros(4)}, "rewards must have shape [3, 2]"),
    ],
)
def test_wrong_contents(file, arrays, message):
    np.savez(file, **arrays)
    with refused(message):
        from_npz(file)


def test_other_kinds_of_file(file):
    with pytest.raises(FileNotFoundError):
        from_npz(file)
    np.savez(file, *SMALL.values())
    with refused("have no names"):
        from_npz(file)
    scipy.sparse.save_npz(file, scipy.sparse.eye_array(3, format="csr"))
    with refused("holds one SciPy sparse matrix"):
        from_npz(file)
    for content in (b"", b"state,action\n"):
        file.write_bytes(content)
        with refused("is damaged or is not an .npz file"):
            from_npz(file)


def test_nothing_is_unpickled(file, tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    np.savez(file, P=np.array([Touches()]), R=np.zeros(1))
    with refused("holds Python objects"):
        from_npz(file)
    assert not (tmp_path / "touched").exists()


def test_the_size_is_refused_from_the_headers_alone(file):
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (10**5, 2, 10**5)}
    np.lib.format.write_array_header_1_0(header, fields)
    np.savez(file, R=np.zeros(1))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("P.npy", header.getvalue())
    with refused("holds 20,000,000,001 numbers; the limit is 50,000,000"):
        from_npz(file)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_refused_or_still_the_same_task(file, save):
    save(file, **SMALL)
    whole, expected = file.read_bytes(), from_npz(file)._describe()
    random = np.random.default_rng(0)
    for at in range(0, len(whole), 3):
        changed = bytearray(whole)
        changed[at] ^= random.integers(1, 256)
        for content in (whole[:at], changed):
            file.write_bytes(content)
            try:
                found = from_npz(file)._describe()
            except ValueError as error:
                found = expected if file.name in str(error) else error
            assert found == expected
