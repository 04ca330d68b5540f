import jax
import numpy as np
import pytest

from wqljax.deep.convolutions import convolve_blocks, convolve_natively, convolve_patches


@pytest.mark.parametrize("convolve", [convolve_blocks, convolve_patches, convolve_natively])
@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_values_and_gradients_match_a_plain_loop_when_pixels_are_left_over(convolve, size, stride):
    random = np.random.default_rng(size)
    x, kernel = random.normal(size=(2, 15, 13, 3)), random.normal(size=(size, size, 3, 2))
    expected = np.zeros((2, (15 - size) // stride + 1, (13 - size) // stride + 1, 2))
    weights, by_x, by_kernel = random.normal(size=expected.shape), 0 * x, 0 * kernel
    for i, j in np.ndindex(expected.shape[1:3]):
        patch = np.s_[:, i * stride : i * stride + size, j * stride : j * stride + size]
        expected[:, i, j] = np.einsum("bhwc,hwcf->bf", x[patch], kernel)
        by_x[patch] += np.einsum("bf,hwcf->bhwc", weights[:, i, j], kernel)
        by_kernel += np.einsum("bf,bhwc->hwcf", weights[:, i, j], x[patch])

    @jax.jit
    def both(x, kernel, weights):
        y, backward = jax.vjp(lambda *inputs: convolve(*inputs, stride), x, kernel)
        return y, *backward(weights)

    for ours, theirs in zip(both(x, kernel, weights), (expected, by_x, by_kernel), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
