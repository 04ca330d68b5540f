"""Initialise and apply any `flax.linen` module, in training mode or in evaluation mode.

In training mode dropout is random and BatchNorm uses the batch's statistics. The mode reaches a
module through an argument of its `__call__` that has one of the usual names, if nothing else sets
that argument.

Collections other than "params", such as BatchNorm's statistics, are kept among the parameters,
under `COLLECTIONS`. The target network and the prior network then have their own.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

COLLECTIONS = "flax_collections"
# Each argument's value in training mode.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
MODE_ADVICE = (
    "give the module's __call__ an argument `train`, which the agent sets, and use "
    "deterministic=not train or use_running_average=not train in its layers"
)
_RECORDED: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("recorded_collections")


def check_module(name: str, module: Any) -> None:
    if isinstance(module, nn.Module):
        return
    kind = module if isinstance(module, type) else type(module)
    if any(base.__module__.startswith("flax.nnx") for base in kind.__mro__):
        raise TypeError(
            f"{name} must be a flax.linen module, and {kind.__name__} is from flax.nnx. Wrap its "
            f"class and arguments: flax.nnx.bridge.to_linen({kind.__name__}, ...)"
        )
    raise TypeError(f"{name} must be a flax.linen module, like MLP(), got {module!r:.200}")


def initial_params(network: nn.Module, key: Array, shape: tuple[int, ...]) -> Any:
    """Random parameters, for observations of this shape."""
    check_module("the result of network(spec)", network)
    with _mode(is_training=False):
        variables = dict(network.init(_streams(key), jnp.zeros((1, *shape))))
    if "params" not in variables:
        raise ValueError(f"the network, a {type(network).__name__}, has no parameters to train")
    weights = variables.pop("params")
    return joined(weights, {name: x for name, x in variables.items() if jax.tree.leaves(x)})


def apply(network: nn.Module, params: Any, inputs: Any, training_key: Array | None) -> Any:
    """The network's outputs, in training mode if there is a key."""
    weights, collections = split(params)
    variables = {"params": weights, **collections}
    if training_key is None:
        try:
            with _mode(is_training=False):
                return network.apply(variables, inputs)
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            raise ValueError(
                "the network may draw random numbers or change its variables only in training "
                f"mode, but does so in evaluation mode: {MODE_ADVICE}"
            ) from error
    with _mode(is_training=True):
        outputs, changed = network.apply(
            variables, inputs, rngs=_streams(training_key), mutable=list(collections)
        )
    _RECORDED.get([]).append(changed)
    return outputs


def with_new_collections(loss: Callable[[Any], Array], collections: Any) -> Callable[[Any], Any]:
    """Make `loss(params)` a function of the weights alone, which also returns the collections.

    They are as its first pass in training mode left them. An agent's `losses` returns only losses,
    so `apply` records them on the side.
    """

    def loss_and_collections(weights: Any) -> tuple[Array, Any]:
        token = _RECORDED.set(recorded := list[Any]())
        try:
            value = loss(joined(weights, collections))
        finally:
            _RECORDED.reset(token)
        changed = recorded[0] if recorded else collections
        if len({jax.tree.structure(changed), jax.tree.structure(collections)}) > 1:
            raise ValueError(
                f"the network's collections ({', '.join(collections)}) must keep their structure, "
                "but grew in an update. Sow only into 'intermediates', which is not stored"
            )
        return value, changed

    return loss_and_collections


def split(params: Any) -> tuple[Any, dict[str, Any]]:
    """The weights that the optimiser trains, and the other collections."""
    if not isinstance(params, dict) or COLLECTIONS not in params:
        return params, {}
    return {name: x for name, x in params.items() if name != COLLECTIONS}, params[COLLECTIONS]


def joined(weights: Any, collections: dict[str, Any]) -> Any:
    return {**weights, COLLECTIONS: collections} if collections else weights


def is_bridged(module: nn.Module) -> bool:
    """Whether it wraps a `flax.nnx` module."""
    return type(module).__module__.startswith("flax.nnx.bridge")


def has_modes(module: nn.Module) -> bool:
    """Whether it may differ between training mode and evaluation mode."""
    arguments = inspect.signature(type(module).__call__).parameters
    return is_bridged(module) or not _MODE_ARGUMENTS.keys().isdisjoint(arguments)


@contextlib.contextmanager
def called_modules() -> Iterator[list[nn.Module]]:
    """A list that gains each module that is called."""
    called = list[nn.Module]()

    def note(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "__call__":
            called.append(context.module)
        return call(*args, **kwargs)

    with nn.intercept_methods(note):
        yield called


def _streams(key: Array) -> dict[str, Array]:
    """A stream that is not given, such as "dropout", comes from "params", or in nnx "default"."""
    return {"params": key, "default": jax.random.fold_in(key, 2**31)}


@contextlib.contextmanager
def _mode(is_training: bool) -> Iterator[None]:
    with nn.intercept_methods(functools.partial(_call_in_mode, is_training)):
        yield


def _call_in_mode(is_training: bool, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    if isinstance(module, nn.Dropout) and not is_training:
        # Even with deterministic=False, which is how a module with no `train` argument is written.
        return args[0] if args else kwargs["inputs"]
    method = context.orig_method
    if is_bridged(module):
        method = functools.partial(module.nnx_class.__call__, None)
    signature = inspect.signature(method)
    given = signature.bind_partial(*args, **kwargs).arguments
    unset = {
        name: value == is_training
        for name, value in _MODE_ARGUMENTS.items()
        if name in signature.parameters and name not in given and vars(module).get(name) is None
    }
    return call(*args, **kwargs, **unset)
