"""What identifies a Gymnasium environment in results and checkpoints.

A record has the id and its options, the time limit, the wrappers, the code of a class that is not
Gymnasium's, and the attributes that set the environment apart. It leaves out the random generator
and the episode under way.
"""

import collections
import dis
import enum
import functools
import hashlib
import inspect
import json
import os
import sys
from typing import Any

import numpy as np

from wqljax.environments.gymnasium_copies import layers
from wqljax.experiments.identity import describe_for_resuming, describe_with_data

# Those that `gymnasium.make` adds. Only the time limit changes what an environment returns.
_STANDARD_WRAPPERS = ("PassiveEnvChecker", "OrderEnforcing", "HumanRendering", "RenderCollection")
_IGNORED = {"env", "spec", "metadata", "render_mode", "closed", "np_random", "np_random_seed"}
_IGNORED |= {"cached_spec", "saved_kwargs", "observation_space", "action_space"}
_LONGEST_LISTED_TEXT = 200
_DEEPEST_OBJECT = 4

Attributes = list[dict[str, Any]]


def record_of(env: Any, attributes: Attributes) -> dict[str, Any]:
    """`attributes` has those to record for each of the layers of `env`."""
    from gymnasium.wrappers import TimeLimit

    *wrappers, (base, own) = zip(layers(env), attributes, strict=True)
    # As in `gymnasium.make`, a time limit comes directly after the environment.
    wrappers = [(x, y) for x, y in wrappers[::-1] if not is_standard(x)]
    limit = wrappers.pop(0)[0] if wrappers and type(wrappers[0][0]) is TimeLimit else None
    return {
        "id": base.spec and base.spec.id,
        "options": summary(options_of(base)),
        "max_episode_steps": limit and limit._max_episode_steps,
        "class": _class(base),
        "attributes": own,
        "wrappers": [
            {"class": _class(x), "arguments": summary(_arguments(x)), "attributes": own}
            for x, own in wrappers
        ],
        "spaces": [summary(x) for x in single_spaces(env)],
    }


def options_of(base: Any) -> dict[str, Any]:
    """The keywords of `gymnasium.make` that its registration does not have."""
    from gymnasium import registry

    if base.spec is None:
        return {}
    usual = registry[base.spec.id].kwargs if base.spec.id in registry else {}
    return {
        name: x
        for name, x in sorted(base.spec.kwargs.items())
        if name != "render_mode" and (name not in usual or summary(usual[name]) != summary(x))
    }


def single_spaces(env: Any) -> tuple[Any, Any]:
    if hasattr(env, "single_action_space"):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def is_standard(layer: Any) -> bool:
    return _is_gymnasiums(type(layer)) and type(layer).__name__ in _STANDARD_WRAPPERS


def attributes_of(env: Any) -> Attributes:
    """For each layer, a summary of each attribute that episodes do not assign."""
    return list(map(_attributes, layers(env)))


def summary(value: Any) -> Any:
    """JSON data, or the digest of data that would be long."""
    text = json.dumps(data := _as_data(value, 0))
    if len(text) <= _LONGEST_LISTED_TEXT:
        return json.loads(text)
    if isinstance(value, dict) and len(value) <= 20:
        return {str(name): summary(x) for name, x in value.items()} if data else {}
    return {"sha256": hashlib.sha256(text.encode()).hexdigest()}


def _attributes(layer: Any) -> dict[str, Any]:
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    if isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
        return {}
    kind: type = type(layer)
    values = vars(layer)
    if layer is not layer.unwrapped and _is_gymnasiums(kind):
        # Its arguments, as they are now. The rest is derived from them, or is statistics.
        names = {name for x in getattr(layer, "_saved_kwargs", ()) for name in (x, f"_{x}")}
        values = {name: x for name, x in values.items() if name in names}
    constants = {
        name: x
        for base in kind.__mro__[::-1]
        if not _is_gymnasiums(base)
        for name, x in vars(base).items()
        if isinstance(x, int | float | str | tuple) and not name.startswith("_")
    }
    state = _episode_state(kind)
    return {
        name: summary(x)
        for name, x in sorted((constants | values).items())
        if name not in state and name.lstrip("_") not in _IGNORED and not name.startswith("__")
    }


def _arguments(wrapper: Any) -> dict[str, Any]:
    return {name: x for name, x in getattr(wrapper, "_saved_kwargs", {}).items() if name != "env"}


@functools.lru_cache(64)
def _episode_state(kind: type) -> frozenset[str]:
    """The attributes that `reset`, `step` and `render` assign, but for constructor arguments."""
    assigned, seen, waiting = set(), {"__init__"}, ["reset", "step", "render", "close"]
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        for method in (vars(base).get(name) for base in kind.__mro__):
            if inspect.isfunction(method):
                code = inspect.unwrap(method).__code__
                waiting += code.co_names
                assigned |= {
                    x.argval for x in dis.get_instructions(code) if x.opname == "STORE_ATTR"
                }
    return frozenset(assigned - inspect.signature(kind).parameters.keys())


def _class(layer: Any) -> Any:
    """Gymnasium's own are recorded by name alone, so that a checkpoint survives an upgrade."""
    kind = type(layer)
    return kind.__qualname__ if _is_gymnasiums(kind) else describe_for_resuming(kind)


def _is_gymnasiums(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "gymnasium"


def _as_data(value: Any, depth: int) -> Any:
    """`depth` counts the objects that it is within."""
    if isinstance(value, enum.Enum | os.PathLike | bytes | range | np.dtype):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return {str(name): _as_data(x, depth) for name, x in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return [_as_data(x, depth) for x in value]
    if isinstance(value, set | frozenset):
        return sorted((_as_data(x, depth) for x in value), key=str)
    if inspect.isclass(value) or inspect.ismodule(value):
        return describe_for_resuming(value)
    if inspect.isfunction(value):
        return describe_with_data(value)
    if isinstance(value, functools.partial):
        return _as_data([value.func, value.args, value.keywords], depth)
    if inspect.isroutine(value) or isinstance(value, np.ufunc):
        return value.__name__
    if hasattr(type(value), "__array__"):
        return _array_data(value, depth)
    return _object_data(value, depth)


def _array_data(value: Any, depth: int) -> Any:
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):
        # JAX's keys, and tensors on a GPU.
        return type(value).__name__
    if array.dtype == object or array.size <= _LONGEST_LISTED_TEXT:
        return _as_data(array.tolist(), depth)
    return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]


def _object_data(value: Any, depth: int) -> Any:
    from gymnasium import Env, Space

    kind = type(value)
    if isinstance(value, Space):
        # Its text would depend on NumPy's print options.
        names = ("n", "nvec", "start", "shape", "dtype", "low", "high", "spaces")
        parts = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return {kind.__name__: _as_data(parts, depth)}
    # Loggers, files and locks say nothing of the task, and differ between processes.
    is_system = kind.__module__.partition(".")[0] in sys.stdlib_module_names - {"types", "argparse"}
    if is_system or isinstance(value, Env) or depth == _DEEPEST_OBJECT:
        return kind.__name__
    fields = getattr(value, "__dict__", None) or {
        name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())
    }
    return {kind.__name__: _as_data(fields, depth + 1)}
