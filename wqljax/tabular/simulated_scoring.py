"""What stands in for `Scoring` on a task with no model, and the job that runs on such a task."""

import dataclasses
import functools
import math
import warnings
from typing import Any

import numpy as np

from wqljax.experiments.compiled_job import CompiledJob
from wqljax.mdps.simulated_task import SimulatedTask
from wqljax.tabular import host_job, simulated_job
from wqljax.tabular.loop import Loop, Task
from wqljax.tabular.simulated_loop import LONGEST_EVALUATION, JaxLoop


@dataclasses.dataclass(frozen=True, eq=False)
class SimulatedScoring:
    mdp: SimulatedTask

    @property
    def best_return(self) -> float:
        return math.nan if self.mdp.best_return is None else self.mdp.best_return

    @functools.cached_property
    def uniform_return(self) -> float:
        """It is estimated only if a score can use it."""
        task = self.mdp
        if task.uniform_return is not None or task.best_return is None:
            return math.nan if task.uniform_return is None else task.uniform_return
        estimate = (host_job if task._is_on_host else simulated_job).uniform_return(task)
        if math.isnan(estimate):
            warnings.warn(
                f"on {task.name}, an episode of the uniform policy had not ended after "
                f"{LONGEST_EVALUATION:,} steps, so scores are NaN. Give the task a horizon, or "
                "its uniform_return",
                stacklevel=2,
            )
        return estimate

    def optimal_values(self, states: tuple[int, ...]) -> np.ndarray:
        return np.full((len(states), self.mdp.num_actions), np.nan)

    def earliest_times(self, states: tuple[int, ...]) -> tuple[int, ...]:
        return (0,) * len(states)

    def job(self, loop: Loop, visits: bool, **fields: Any) -> CompiledJob:
        """`loop` has the sweep's options."""
        task, spec = self.mdp, self.mdp.spec
        options: dict[str, Any] = vars(loop) | {"mark_greedy_actions": False}
        options["evaluates"] = loop.mark_greedy_actions
        pairs = np.ones((spec.num_states, spec.num_actions), bool) if visits else None
        tables, postprocessor = Task(None, None, reachable=pairs), self._postprocessor
        fields |= {"start_context": (spec, tables), "context": tables}
        fields["postprocess"] = functools.partial(postprocessor, fields["epoch_steps"])
        if task._is_on_host:
            on_host = host_job.HostLoop(**options, simulated=task)
            return host_job.HostJob(program=on_host, warn_once=postprocessor.warn_once, **fields)
        # A user's step is code whose rounding under vmap may depend on the batch width.
        fields["is_width_independent"] = False
        return simulated_job.JaxJob(program=JaxLoop(**options, simulated=task), **fields)

    @functools.cached_property
    def _postprocessor(self) -> simulated_job.Postprocessor:
        return simulated_job.Postprocessor(self.mdp)
