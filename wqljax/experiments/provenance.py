"""Describe settings as JSON, so that results say how they were made."""

import dataclasses
import enum
import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_LARGEST_LISTED_ARRAY = 10_000


def describe(value: Any) -> Any:
    """Plain data for `value`. Objects become {"type": ..., "settings": {...}}."""
    if isinstance(value, enum.Enum):
        return str(value)
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _describe_array(value)
    if inspect.isroutine(value) or inspect.isclass(value):
        return _identify(value)
    if dataclasses.is_dataclass(value):
        settings = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, Mapping):
        return {str(name): describe(item) for name, item in value.items()}
    elif hasattr(value, "_asdict"):
        settings = value._asdict()
    elif isinstance(value, list | tuple | range):
        return [describe(item) for item in value]
    else:
        kept = getattr(value, "__dict__", {})
        settings = {name: item for name, item in kept.items() if not name.startswith("_")}
    described = {name.lstrip("_"): describe(item) for name, item in settings.items()}
    return _identify(type(value)) | {"settings": described}


def _describe_array(value: Any) -> Any:
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.size <= _LARGEST_LISTED_ARRAY:
        return describe(array.tolist())
    return {"shape": list(array.shape), "sha256": hashlib.sha256(array.tobytes()).hexdigest()}


def _identify(code: Any) -> dict[str, str]:
    module, name = str(getattr(code, "__module__", "")), getattr(code, "__qualname__", "")
    if module.partition(".")[0] == "wqljax":
        # Without the inner module, which a release is free to move.
        return {"type": f"wqljax.{name}"}
    identity = {"type": f"{module}.{name}"}
    # With edited code, the same name and settings are a different experiment.
    try:
        source = inspect.getsource(inspect.getmodule(code))  # type: ignore[arg-type]
    except (OSError, TypeError):
        return identity
    return identity | {"source_sha256": hashlib.sha256(source.encode()).hexdigest()}
