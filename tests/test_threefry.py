"""The tests' own compiled hash gives the bits of JAX's."""

import jax
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p

from tests.support import COMPILES_QUICKLY

pytestmark = pytest.mark.skipif(not COMPILES_QUICKLY, reason="JAX's own hash is in use")


@pytest.mark.parametrize(
    "shapes", [[()] * 4, [(), (), (37,), (37,)], [(5, 1), (5, 1), (1, 3), ()], [(), (), (0,), (0,)]]
)
def test_it_equals_jaxs_arithmetic(shapes):
    # Only here, since other versions of JAX keep it elsewhere.
    from jax._src.random.threefry2x32 import _threefry2x32_lowering

    random = np.random.default_rng(0)
    words = [random.integers(2**32, size=shape, dtype=np.uint32) for shape in shapes]
    expected = jax.jit(_threefry2x32_lowering)(*np.broadcast_arrays(*words))
    np.testing.assert_array_equal(threefry2x32_p.bind(*words), expected, strict=True)
