import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wqljax as wq
from wqljax.experiments.grid import make_grid, make_seeds, with_settings


def test_points_come_in_the_row_major_order_of_the_dims():
    grid = make_grid({"b": [2, 1], "a": ["x", None]}, None)
    assert [(p["b"], p["a"]) for p in grid.points] == [(2, "x"), (2, None), (1, "x"), (1, None)]
    assert {dim: labels.tolist() for dim, labels in grid.dims.items()} == {
        "b": [2, 1],
        "a": ["x", "None"],
    }


@pytest.mark.parametrize("kind", [tuple, iter, np.array, jnp.array])
def test_any_ordered_collection_gives_plain_values(kind):
    values = [point["a"] for point in make_grid({"a": kind([3, 1])}, None).points]
    assert values == make_seeds(kind([3, 1])).tolist() == [3, 1]
    assert {type(value) for value in values} == {int}


@pytest.mark.parametrize("count", [3, 3.0, np.int64(3), range(3)])
def test_a_count_of_seeds_starts_at_0(count):
    assert make_seeds(count).tolist() == [0, 1, 2]


def test_a_grid_past_the_limit_is_refused_before_it_is_built():
    with pytest.raises(ValueError, match="1,000,000,000,000 points; the limit"):
        make_grid({name: range(1_000) for name in "abcd"}, None)


def test_changed_settings_go_through_the_constructor_and_leave_the_original():
    agent = wq.WQL(delta=0.3, step_size=wq.schedules.Polynomial(offset=2))
    changed = with_settings(agent, {"step_size.power": 0.9, "q_max": 5})
    assert changed == wq.WQL(
        delta=0.3, q_max=5, step_size=wq.schedules.Polynomial(power=0.9, offset=2)
    )
    assert (agent.q_max, agent.step_size.power) == (None, 0.2)
    with pytest.raises(ValueError, match=r"cannot set step_size\.power: step_size is None"):
        with_settings(wq.WQL(), {"step_size.power": 0.9})


def test_a_setting_is_never_silently_reset_to_its_default():
    class Forgetful:
        def __init__(self, kept=1, renamed=2):
            self.kept, self._renamed = kept, renamed

    with pytest.raises(ValueError, match="does not keep its argument 'renamed'"):
        with_settings(Forgetful(renamed=5), {"kept": 3})


def test_labels_read_as_the_values_were_written():
    priors = [wq.Gaussian([0.1, 2], 0.5), None]
    dims = make_grid({"delta": jnp.array([0.05, 0.1]), "prior": priors}, None).dims
    assert dims["delta"].tolist() == [0.05, 0.1]
    assert dims["prior"].tolist() == ["Gaussian(mean=[0.1, 2.0], std=[0.5, 0.5])", "None"]


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_is_not_taken_for_two_seeds(make_key):
    with pytest.raises(TypeError, match="not a JAX key"):
        make_seeds(make_key(7))
