"""`Config`: an experiment as plain data, and how to get one from an experiment's description."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

import xarray as xr

from wqljax.configs import finite_tasks, simulated_tasks
from wqljax.experiments.experiment import Experiment
from wqljax.experiments.grid import UNCHANGED
from wqljax.experiments.identity import engines_in, origin

# The types of task that only a training has.
ENVIRONMENT_TYPES = ("gymnax", "gymnasium_env", "atari")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    is_training: bool
    # By label, as `identity.describe` gives them.
    agents: dict[str, Any]
    # By label: a table, or the reason why a stored task has none.
    tasks: dict[str, dict[str, Any] | str]
    # Those of "agent" and "task" that are dims of the results.
    labelled: tuple[str, ...]
    # The other arguments of `wq.sweep` or `wq.deep.train`, as `identity.describe` gives them.
    options: dict[str, Any]
    # What is known of the versions and the hardware that it was made with.
    origin: dict[str, str]
    # By label, the parameters of the tasks that are coordinates of the results.
    coordinates: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    # The tasks as results describe them, if it is from results.
    stored_tasks: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        return "training" if self.is_training else "sweep"

    @property
    def task_argument(self) -> str:
        return "env" if self.is_training else "mdp"


def as_config(source: Config | xr.Dataset) -> Config:
    return source if isinstance(source, Config) else _config_of_results(source)


def _config_of_results(results: xr.Dataset) -> Config:
    attributes = results.attrs
    description = json.loads(attributes.get("experiment", "{}"))
    # Curves from elsewhere have only the labels of their agents.
    if not all(description.get("agents", {"": None}).values()):
        raise ValueError(
            "these results do not describe one experiment of wqljax, so they cannot be run again"
        )
    labelled = [
        dim for dim in ("agent", "task") if dim in results.coords or len(description[f"{dim}s"]) > 1
    ]
    # These two decide how the runs round, though they are no part of the description.
    engine = "vmap" if engines_in(attributes) == {"vmap"} else None
    width = int(attributes["batch_width"]) if "num_envs" in description else None
    version = attributes["wqljax_version"]
    config = _config(
        description | {"engine": engine, "batch_width": width},
        labelled,
        json.loads(attributes.get("task_options", "{}")),
        attributes | {"wqljax_version": attributes.get("oldest_version", version)},
    )
    columns = {str(x): y.values for x, y in results.coords.items() if y.dims == ("task",)}
    labels = list(map(str, columns.pop("task", [])))
    return dataclasses.replace(config, coordinates=_by_task(labels, columns))


def config_of_experiment(experiment: Experiment, batch_width: int | None) -> Config:
    description = json.loads(json.dumps(experiment.description(for_resuming=False)))
    description |= {"engine": getattr(experiment, "engine", None), "batch_width": batch_width}
    options = json.loads(json.dumps(getattr(experiment, "task_options", {})))
    config = _config(description, experiment.labelled, options, origin())
    columns = experiment.task_columns
    return dataclasses.replace(config, coordinates=_by_task(list(experiment.tasks), columns))


def _by_task(labels: list[str], columns: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The parameters that each task has. A column holds NaN or `UNCHANGED` for the others."""
    listed = {name: column.tolist() for name, column in columns.items()}
    return {
        label: {name: x[at] for name, x in listed.items() if x[at] == x[at] != UNCHANGED}
        for at, label in enumerate(labels)
    }


def _config(
    description: dict[str, Any],
    labelled: Collection[str],
    task_options: dict[str, Any],
    made_with: Mapping[Any, Any],
) -> Config:
    is_training = "num_envs" in description
    options = {name: x for name, x in description.items() if x not in (None, {})}
    agents, records = options.pop("agents"), options.pop("tasks")

    def table_of(record: dict[str, Any]) -> dict[str, Any] | str:
        try:
            if is_training:
                from wqljax.configs import environments

                return environments.table_of(record, task_options)
            if simulated_tasks.TYPE in record:
                return simulated_tasks.table_of(record)
            return finite_tasks.table_of(record, task_options)
        except (TypeError, ValueError) as error:
            return str(error)

    return Config(
        is_training=is_training,
        agents=agents,
        tasks={label: table_of(record) for label, record in records.items()},
        labelled=tuple(labelled),
        options=options,
        origin={name: str(made_with[name]) for name in origin() if name in made_with},
        stored_tasks=records,
    )
