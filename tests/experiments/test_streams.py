import jax
import jax.numpy as jnp
import numpy as np
import pytest

from wqljax.experiments.streams import step_bits, step_keys

pytestmark = pytest.mark.backend
STEPS = jnp.array([0, 1, 2, 255, 256, 999_999_999])


@pytest.mark.parametrize("seed", range(3))
def test_step_bits_are_those_of_jaxs_own_threefry(seed):
    key = jax.random.split(jax.random.key(seed))[1]
    expected = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, STEPS))
    np.testing.assert_array_equal(np.transpose(step_bits(key, STEPS)), expected)


def test_neighbouring_step_keys_give_unrelated_bits():
    bits = jax.vmap(jax.random.bits)(step_keys(jax.random.key(0), jnp.arange(40_000)))
    flips = (np.asarray(bits[1:] ^ bits[:-1])[:, None] >> np.arange(32)) & 1
    np.testing.assert_allclose(flips.mean(axis=0), 0.5, atol=0.01)
