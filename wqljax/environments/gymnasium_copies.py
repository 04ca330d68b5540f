"""Independent copies of a user's Gymnasium environment, which is itself never stepped or closed."""

import copy
import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

_REMEDY = "Pass a function of no arguments that makes it, or its id"


def layers(env: Any) -> list[Any]:
    """Its wrappers from the outermost, then the environment itself."""
    from gymnasium import Wrapper
    from gymnasium.vector import VectorWrapper

    return [env, *layers(env.env)] if isinstance(env, Wrapper | VectorWrapper) else [env]


def all_layers(env: Any) -> list[Any]:
    """With those of a `SyncVectorEnv`'s environments."""
    from gymnasium.vector import SyncVectorEnv

    inner = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
    return [*layers(env), *(layer for each in inner for layer in layers(each))]


def copy_of(env: Any) -> Any:
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    # What `deepcopy` is to use in place of these objects.
    memo: dict[int, Any] = {}
    for layer in all_layers(env):
        # A window and its clock, which an environment makes again when it renders.
        memo |= {id(x): None for x in vars(layer).values() if _package(x) == "pygame"}
    vector = env.unwrapped
    if isinstance(vector, SyncVectorEnv):
        # It may be a generator that has been used up.
        memo[id(vector.env_fns)] = vector.env_fns
    if isinstance(vector, AsyncVectorEnv):
        names = list(inspect.signature(AsyncVectorEnv).parameters)
        memo[id(vector)] = type(vector)(**{name: getattr(vector, name) for name in names})
        memo[id(vector)].spec = vector.spec
    try:
        made = copy.deepcopy(env, memo)
    except Exception as error:
        raise TypeError(
            f"{env} cannot be copied ({type(error).__name__}: {error}), and each run and each "
            f"evaluation needs its own. {_REMEDY}"
        ) from error
    for original, new in zip(all_layers(env), all_layers(made), strict=True):
        if _is_rebuilt(original):
            kept = {name: x for name, x in vars(original).items() if _is_plain(x)}
            vars(new).update(copy.deepcopy(kept))
    return made


def check_copies(env: Any) -> None:
    """Raise or warn where a copy may not behave as `env` does."""
    from gymnasium.vector import AsyncVectorEnv

    if isinstance(env.unwrapped, AsyncVectorEnv):
        warnings.warn(
            "an AsyncVectorEnv cannot be copied, so it is made again from its env_fns, without any "
            "change by set_attr or call. Pass a function of no arguments that makes it",
            stacklevel=2,
        )
    own = set(map(id, all_layers(env)))
    for layer in all_layers(env):
        kind = type(layer).__name__
        for name, value in vars(layer).items():
            if any(id(x) in own for x in _captured(value, set())):
                raise TypeError(
                    f"the function {kind}.{name} refers to the environment, so in a copy it would "
                    f"still use the original. {_REMEDY}"
                )
        if _is_rebuilt(layer) and (lost := [x for x, y in vars(layer).items() if not _is_plain(y)]):
            warnings.warn(
                f"a copy of {kind} is built anew, and so lacks any change that you made to its "
                f"{', '.join(lost)}. {_REMEDY}",
                stacklevel=2,
            )


def _is_rebuilt(layer: Any) -> bool:
    """Whether its class decides what a copy gets. `EzPickle` calls the constructor again."""
    hooks = {"__deepcopy__", "__getstate__", "__reduce__", "__reduce_ex__"}
    return any(hooks & vars(kind).keys() for kind in type(layer).__mro__[:-1])


def _is_plain(value: Any) -> bool:
    from gymnasium import Space
    from gymnasium.envs.registration import EnvSpec

    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray):
        return value.dtype != object
    simple = bool | int | float | str | bytes | np.generic | np.random.Generator | Space | EnvSpec
    return value is None or isinstance(value, simple)


def _captured(value: Any, seen: set[int]) -> Iterator[Any]:
    """The objects that a function names, which `deepcopy` leaves shared."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, functools.partial):
        yield from _captured(value.func, seen)
    if inspect.isfunction(value):
        scope = inspect.getclosurevars(value)
        for x in (*scope.nonlocals.values(), *scope.globals.values(), *(value.__defaults__ or ())):
            yield x.__self__ if inspect.ismethod(x) else x
            if getattr(x, "__module__", None) == value.__module__:
                yield from _captured(x, seen)


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
