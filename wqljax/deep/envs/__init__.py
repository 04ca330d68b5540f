"""The sources of environments. `base.py` says what one must provide."""

import importlib
from typing import Any

from wqljax.deep.envs.base import Task

# They are asked in this order.
SOURCES = [
    "wqljax.deep.envs.finite",
    "wqljax.deep.envs.atari",
    "wqljax.deep.envs.gymnasium",
    "wqljax.deep.envs.gymnax",
]


def make_task(env: Any, params: Any = None) -> Task:
    """Check an environment, and find out what identifies it."""
    for source in SOURCES:
        if task := importlib.import_module(source).make_task(env, params):
            return task
    raise TypeError(
        "expected a gymnax environment, as in `env, env_params = gymnax.make(name)`, or a function "
        "from a key to one; a Gymnasium environment, its id, or a function of no arguments that "
        f"makes one; a `FiniteMDP`; or an Atari `Game`; got {env!r:.80}"
    )
