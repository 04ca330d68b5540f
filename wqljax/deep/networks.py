"""Several heads of action values over one torso."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from wqljax.deep.encodings import decode
from wqljax.deep.torsos import MLP


class MultiHead(nn.Module):
    """Maps a batch of observations to values [batch, actions, heads].

    Attributes:
        torso: any `flax.linen` module from a batch of observations to a batch of features.
        head_features: the units of each head's own hidden layer; 0 makes the heads linear. Heads
            with such a layer are the paper's, and start Glorot-uniform.
        shared_torso: False gives each head a torso of its own, which makes an ensemble.
        torso_gradient: what the gradient is multiplied by as it enters the torso.
    """

    torso: nn.Module
    num_actions: int
    num_heads: int
    head_features: int = 0
    shared_torso: bool = True
    torso_gradient: float = 1.0

    @nn.compact
    def __call__(self, observations: Any) -> Array:
        x = self._features(observations if isinstance(self.torso, MLP) else decode(observations))
        if self.torso_gradient != 1:
            x = lax.stop_gradient(x) + self.torso_gradient * (x - lax.stop_gradient(x))
        init = nn.initializers.lecun_normal
        if self.head_features:
            x = nn.relu(_HiddenLayers(self.num_heads, self.head_features, name="hidden")(x))
            init = nn.initializers.glorot_uniform
        output = _OutputLayers(self.num_heads, self.num_actions, init, name="output")
        return jnp.moveaxis(output(x), 0, -1)

    def _features(self, observations: Any) -> Array:
        """[batch, features], or [heads, batch, features] for an ensemble."""

        def flat(torso: nn.Module, observations: Any) -> Array:
            features = torso(observations)
            return features.reshape(len(features), -1)

        if self.shared_torso:
            return flat(self.torso, observations)
        each: Callable[..., Array] = nn.vmap(
            flat, {"params": 0}, {"params": True}, in_axes=None, axis_size=self.num_heads
        )
        return each(self.torso, observations)


class _HiddenLayers(nn.Module):
    """A dense layer for each head, from shared or own inputs to [heads, batch, features]."""

    num_heads: int
    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs, heads, features = x.shape[-1], self.num_heads, self.features
        init = nn.initializers.glorot_uniform(in_axis=2, out_axis=1, batch_axis=0)
        kernel = self.param("kernel", init, (heads, features, inputs))
        bias = self.param("bias", nn.initializers.zeros, (heads, features))
        if x.ndim == 3:
            return jnp.einsum("hbi,hoi->hbo", x, kernel) + bias[:, None]
        # A CPU repacks a product's right side every time, so the large kernel goes on the left.
        joined = kernel.reshape(-1, inputs) @ x.T
        return joined.reshape(heads, features, -1).swapaxes(1, 2) + bias[:, None]


class _OutputLayers(nn.Module):
    """The same for a few features, where the kernel is the small side."""

    num_heads: int
    features: int
    initializer: Callable[..., nn.initializers.Initializer]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs, heads, features = x.shape[-1], self.num_heads, self.features
        init = self.initializer(in_axis=0, out_axis=2, batch_axis=1)
        kernel = self.param("kernel", init, (inputs, heads, features))
        bias = self.param("bias", nn.initializers.zeros, (heads, features))
        if x.ndim == 3:
            return jnp.einsum("hbi,iho->hbo", x, kernel) + bias[:, None]
        # One plain matrix product is much quicker on a CPU than a batch of them.
        joined = x @ kernel.reshape(inputs, -1) + bias.ravel()
        return jnp.moveaxis(joined.reshape(-1, heads, features), 1, 0)


def with_output_bias(params: Any, bias: Array) -> Any:
    """`MultiHead` parameters in which head j's outputs start at bias[j]."""
    output = params["output"]
    return {**params, "output": {**output, "bias": jnp.zeros_like(output["bias"]) + bias[:, None]}}


def initial_params(network: MultiHead, key: Array, shape: tuple[int, ...]) -> Any:
    variables = network.init(key, jnp.zeros((1, *shape)))
    others = sorted(set(variables) - {"params"})
    if others and jax.tree.leaves([variables[name] for name in others]):
        raise ValueError(
            f"the torso keeps {others[0]!r}, and only parameters are trained; "
            "use a layer with no state, such as LayerNorm for BatchNorm"
        )
    return variables["params"]
