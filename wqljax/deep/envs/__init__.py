"""The sources of environments. `base.py` says what one must provide."""

import importlib
from typing import Any

from wqljax.deep.envs.base import Task

# They are asked in this order.
SOURCES = [
    "wqljax.deep.envs.atari",
    "wqljax.deep.envs.gymnax",
]


def make_task(env: Any, params: Any = None) -> Task:
    """Check an environment without running it."""
    for source in SOURCES:
        if task := importlib.import_module(source).make_task(env, params):
            return task
    raise TypeError(
        "expected a gymnax environment, as in `env, env_params = gymnax.make(name)`, a function "
        f"from a key to one, or an Atari `Game`; got {env!r:.80}"
    )
