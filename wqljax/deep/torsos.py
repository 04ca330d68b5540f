"""Torsos: Flax modules from a batch of observations to a batch of features."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
from jax import Array

from wqljax.checks import check_count, check_flag
from wqljax.deep.convolutions import Conv, convolve_blocks, convolve_patches
from wqljax.deep.encodings import OneHot, decode


class MLP(nn.Module):
    """Flattens the observation, then applies dense layers of `features` units with ReLU."""

    features: Sequence[int] = (64, 64)
    layer_norm: bool = False

    def __post_init__(self) -> None:
        listed = self.features if isinstance(self.features, Sequence) else [self.features]
        # A tuple, since compiled code is found again by the torso's hash.
        self.features = tuple(check_count("a layer's features", units) for units in listed)
        check_flag("layer_norm", self.layer_norm)
        super().__post_init__()

    @nn.compact
    def __call__(self, observations: Any) -> Array:
        x = observations
        for number, units in enumerate(self.features):
            x = _FlatDense(units, name=f"dense_{number}")(x)
            x = nn.relu(nn.LayerNorm(name=f"norm_{number}")(x) if self.layer_norm else x)
        return decode(x)


class MinAtar(nn.Module):
    """Young and Tian's network: 16 filters of 3 × 3, then 128 units. Takes [batch, H, W, C]."""

    filters: int = 16
    features: int = 128

    def __post_init__(self) -> None:
        self.filters = check_count("filters", self.filters)
        self.features = check_count("the MinAtar torso's features", self.features)
        super().__post_init__()

    @nn.compact
    def __call__(self, observations: Array) -> Array:
        x = nn.relu(Conv(self.filters, 3, 1, convolve_patches, name="conv")(observations))
        return nn.relu(_FlatDense(self.features, name="dense")(x))


class Nature(nn.Module):
    """The three convolutions of Mnih et al. (2015). Takes [batch, H, W, C], from 0 to 255.

    As in the paper, the weights start Glorot-uniform, and the dense layer of 512 belongs to each
    head: set `head_features=512`.
    """

    @nn.compact
    def __call__(self, observations: Array) -> Array:
        x, glorot = observations / 255, nn.initializers.glorot_uniform()
        for number, layer in enumerate([(32, 8, 4), (64, 4, 2), (64, 3, 1)]):
            x = nn.relu(Conv(*layer, convolve_blocks, glorot, name=f"conv_{number}")(x))
        return x


class _FlatDense(nn.Module):
    """A dense layer on the flattened input. A one-hot input looks its row up."""

    features: int

    @nn.compact
    def __call__(self, x: Any) -> Array:
        size = math.prod(x.shape if isinstance(x, OneHot) else decode(x).shape[1:])
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (size, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if isinstance(x, OneHot):
            return kernel.at[x.index].get(mode="fill", fill_value=0) + bias
        return decode(x).reshape(-1, size) @ kernel + bias
