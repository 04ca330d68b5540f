"""A user's own metrics: functions of an agent and its state, recorded at the end of each epoch."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from wqljax.experiments.grid import RESERVED_NAMES
from wqljax.experiments.identity import describe_with_data

Metric = Callable[[Any, Any], Any]

# Beside `RESERVED_NAMES`, some results or the loops that compute them use these.
_TAKEN = re.compile(
    "mean_reward|criterion|time|frame|average_loss|loss|spread|nan_step|coverage|calibration|"
    "visits|returns|rewards|is_greedy|illegal_actions|diverged|cumulative_regret|score|"
    r"q_\w+|tracked_\w+|(state|action)_(name|number)"
)


@dataclasses.dataclass(frozen=True)
class Metrics:
    functions: tuple[tuple[str, Metric], ...] = ()
    # Their description. As a field, it keeps `jax.jit` from reusing code whose data has changed.
    record: str = ""
    # The names in the `extra_metrics` of any agent. An agent's description covers their code.
    agent_names: tuple[str, ...] = ()

    @classmethod
    def checked(cls, given: Mapping[str, Metric] | None, swept: Iterable[str]) -> "Metrics":
        """`swept` has the names of the hyperparameters that label the results."""
        if given is None:
            return cls()
        if not isinstance(given, Mapping) or not all(map(callable, given.values())):
            raise TypeError(f"metrics must be {{name: function(agent, state)}}, got {given!r:.80}")
        for name in given:
            _check_name(name, swept)
        return cls(tuple(given.items()), json.dumps(describe_with_data(given)))

    def with_agent_names(self, names: Iterable[str], swept: Iterable[str]) -> "Metrics":
        """These metrics, and those that the agents give in `extra_metrics`."""
        names, taken = tuple(dict.fromkeys(names)), [*swept, *dict(self.functions)]
        for name in names:
            _check_name(name, taken)
        return dataclasses.replace(self, agent_names=names)

    @property
    def names(self) -> list[str]:
        return [*dict(self.functions), *self.agent_names]

    def __call__(self, agent: Any, state: Any) -> dict[str, Array]:
        """Each value as a float32 array, so that a run which diverged or is missing can be NaN."""
        values = {name: _value(name, _call(name, f, agent, state)) for name, f in self.functions}
        return values | (agent_metrics(agent, state) if self.agent_names else {})


def agent_metrics(agent: Any, state: Any) -> dict[str, Array]:
    values = _call("extra_metrics", type(agent).extra_metrics, agent, state)
    if not isinstance(values, Mapping):
        raise TypeError(f"extra_metrics must return {{name: value}}, got a {type(values).__name__}")
    return {name: _value(name, value) for name, value in values.items()}


def _check_name(name: Any, taken: Iterable[str]) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w*", name):
        raise ValueError(f"a metric's name must be letters, digits and _, got {name!r}")
    if name in RESERVED_NAMES or name in taken or _TAKEN.fullmatch(name):
        raise ValueError(f"results already use the name {name!r}; rename that metric")


def _call(name: str, function: Metric, agent: Any, state: Any) -> Any:
    try:
        return function(agent, state)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            f"the metric {name!r} runs in compiled code, so it must use jax.numpy and must not "
            "turn an array into a Python or NumPy value"
        ) from error


def _value(name: str, value: Any) -> Array:
    if not jax.tree_util.all_leaves([value]) or isinstance(value, str):
        raise TypeError(
            f"the metric {name!r} must return one number or array, got a {type(value).__name__}"
        )
    return jnp.asarray(value, jnp.float32)
