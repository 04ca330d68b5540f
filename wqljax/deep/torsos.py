"""Torsos: Flax modules from a batch of observations to a batch of features."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from wqljax.checks import check_count, check_flag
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
        x = nn.relu(_PatchConv(self.filters, 3, 1, name="conv")(observations))
        return nn.relu(_FlatDense(self.features, name="dense")(x))


class Nature(nn.Module):
    """The three convolutions of Mnih et al. (2015). Takes [batch, H, W, C], from 0 to 255.

    The dense layer of 512 belongs to each head, as in the paper: set `head_features=512`.
    """

    @nn.compact
    def __call__(self, observations: Array) -> Array:
        x = observations / 255
        for number, layer in enumerate([(32, 8, 4), (64, 4, 2), (64, 3, 1)]):
            x = nn.relu(_PatchConv(*layer, name=f"conv_{number}")(x))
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


class _PatchConv(nn.Module):
    """`nn.Conv` with no padding, as patches times a matrix.

    Inside a compiled loop on a CPU, the gradient of a convolution is several times slower.
    """

    features: int
    size: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        size, stride = self.size, self.stride
        if x.ndim != 4 or min(x.shape[1:3]) < size:
            raise ValueError(
                f"this torso needs images [height, width, channels] that are large enough for its "
                f"{size} × {size} filters, and got {list(x.shape[1:])}; try torso=MLP()"
            )
        shape = (size, size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        rows, columns = (length - size + 1 for length in x.shape[1:3])
        strips = jnp.concatenate([x[:, :, j : j + columns : stride] for j in range(size)], -1)
        patches = jnp.concatenate([strips[:, i : i + rows : stride] for i in range(size)], -1)
        flat = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, self.features)
        return flat.reshape(*patches.shape[:-1], self.features) + bias
