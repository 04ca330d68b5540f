"""The code that decides what one of the user's classes or functions does.

A long training must resume after an edit elsewhere in its script, and must not resume after an
edit to its network, in a notebook either. A whole module's source would do neither.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

_LIBRARIES = ("builtins", "flax", "gymnax", "jax", "numpy", "optax", "typing", "wqljax")
_CONSTANTS = (bool, int, float, str)


def own_code(code: Any) -> str:
    """Its methods' text, and that of the functions, classes and constants that they name."""
    return "\n".join(_texts(code, set()))


def _texts(code: Any, seen: set[int]) -> Iterator[str]:
    code = inspect.unwrap(code) if callable(code) else code
    package = str(getattr(code, "__module__", "")).partition(".")[0]
    if id(code) in seen or package in _LIBRARIES:
        return
    seen.add(id(code))
    if inspect.isclass(code):
        # The other special methods are mostly generated, and change with Python.
        special = ("__call__", "__post_init__" if dataclasses.is_dataclass(code) else "__init__")
        members = [x for name, x in vars(code).items() if name in special or name[:2] != "__"]
        for member in (*code.__bases__, *members):
            yield from _texts(member.fget if isinstance(member, property) else member, seen)
    elif inspect.isfunction(code):
        yield _text(code)
        for name in _names(code.__code__):
            value = code.__globals__.get(name)
            if type(value) in _CONSTANTS and name[:2] != "__":
                yield f"{name}={value!r}"
            elif getattr(value, "__module__", None) == code.__module__:
                yield from _texts(value, seen)


def _text(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except OSError:
        # Typed at a prompt.
        constants = [x for x in function.__code__.co_consts if not inspect.iscode(x)]
        return repr((function.__code__.co_code, function.__code__.co_names, constants))


def _names(code: Any) -> list[str]:
    inner = filter(inspect.iscode, code.co_consts)
    return [*code.co_names, *(name for each in inner for name in _names(each))]
