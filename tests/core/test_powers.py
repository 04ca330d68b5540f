import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from wqljax.core.numerics import count_power

pytestmark = pytest.mark.usefixtures("default_xla")
COUNTS = np.float32(np.unique(np.geomspace(1, 2**32, 3_000).round()))


@pytest.mark.parametrize("exponent", [-1, -0.7, -0.2, 0.5, 1])
def test_powers_of_counts_match_numpy(exponent):
    exponent = np.float32(exponent)
    found = jax.jit(count_power)(COUNTS, exponent)
    assert_allclose(found, np.float64(COUNTS) ** exponent, rtol=2e-6)


def test_a_first_step_and_a_power_of_zero_are_exactly_one():
    assert_array_equal(jax.jit(count_power)(COUNTS[:1], np.float32([-1, -0.2, 3])), 1)
    assert_array_equal(jax.jit(count_power)(COUNTS, 0.0), 1)


@pytest.mark.parametrize(
    ("exponent", "expected"), [(-50, 0), (-1e9, 0), (50, np.inf), (1e9, np.inf)]
)
def test_powers_out_of_range_saturate(exponent, expected):
    assert_array_equal(jax.jit(count_power)(COUNTS[-9:], float(exponent)), expected)
