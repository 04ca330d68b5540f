"""A task's exact values, as a sweep needs them."""

import math

import numpy as np

from wqljax.mdps.scoring import ExactValues
from wqljax.mdps.simulator import Simulator
from wqljax.tabular.loop import Task

# An agent needs a few float32 numbers between the values of two actions to tell them apart.
_SMALLEST_RELATIVE_GAP = 2.0**-22


class Scoring(ExactValues):
    def task(
        self,
        *,
        average_loss: bool,
        coverage: bool,
        calibration: bool,
        widths: tuple[int, int] = (1, 1),
    ) -> Task:
        """The task as the compiled loop takes it, with the tables for what it records."""
        mdp = self.mdp
        task = Task(Simulator.of(mdp, widths), self.regrets(), self.reward_errors())
        if coverage:
            choices = mdp.available & ~mdp.terminal[:, None]
            task = task._replace(reachable=choices & np.isfinite(self._first_steps)[:, None])
        if calibration:
            task = task._replace(optimal_values=self.reachable_values())
        if not average_loss:
            return task
        # The loss needs (1 - γ^t) / (1 - γ), whose limits at 0 and 1 are reached just beside them.
        log_discount = min(math.log(max(mdp.discount, 1e-30)), -1e-20)
        values = self.solution.v.astype(np.float32)
        return task._replace(values=values, log_discount=np.float32(log_discount))

    def precision_warning(self, has_per_step_agent: bool) -> str:
        """A message if an agent's float32 table cannot hold the differences between actions."""
        values, gaps = self._values_and_gaps
        if self.mdp.criterion == "finite_horizon" and not has_per_step_agent:
            # A stationary agent discounts.
            values = np.clip(values, *self.mdp.spec.value_range)
        if not gaps.size or np.median(abs(values) / gaps) * _SMALLEST_RELATIVE_GAP < 1:
            return ""
        return (
            f"on {self.mdp.name}, action values of about {np.median(abs(values)):.3g} differ by "
            f"about {np.median(gaps):.3g}, which is too little for the agents' float32 tables. "
            "Subtract a constant from the rewards, or lower the discount"
        )
