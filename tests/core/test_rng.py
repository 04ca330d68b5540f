import jax
import jax.numpy as jnp
import numpy as np
import pytest

from wqljax.core.rng import step_bits, step_keys

pytestmark = pytest.mark.backend


def test_step_bits_are_threefrys():
    # The first of Random123's known answers for Threefry-2x32 with 20 rounds.
    key = jax.random.wrap_key_data(jnp.zeros(2, jnp.uint32), impl="threefry2x32")
    assert list(map(int, step_bits(key, 0))) == [0x6B200159, 0x99BA4EFE]


def test_neighbouring_step_keys_give_unrelated_bits():
    bits = jax.vmap(jax.random.bits)(step_keys(jax.random.key(0), jnp.arange(40_000)))
    flips = (np.asarray(bits[1:] ^ bits[:-1])[:, None] >> np.arange(32)) & 1
    np.testing.assert_allclose(flips.mean(axis=0), 0.5, atol=0.01)
