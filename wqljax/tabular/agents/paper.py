"""The settings that the paper's authors chose for the baselines on each task."""

from typing import Any

from wqljax.mdps.tasks.paper import PAPER_TASKS
from wqljax.tabular.agents.delayed_q import DelayedQ
from wqljax.tabular.agents.mbie_eb import MBIEEB
from wqljax.tabular.agents.q_learning import QLearning
from wqljax.tabular.protocol import Agent

# Taxi's are ours: the authors' m of 1900 learns nothing here, and they did not run MBIE-EB on it.
_DELAYED_M = {"chain": 17, "river_swim": 17, "six_arms": 25, "taxi": 1}
_MBIE_BONUS = {"chain": 0.3, "river_swim": 0.4, "six_arms": 0.8, "taxi": 0.3}


def paper_settings(agent: Agent, task: str) -> dict[str, Any]:
    """What `agent` takes from the paper on `task`, apart from a prior range."""
    if isinstance(agent, DelayedQ):
        return {"m": _DELAYED_M[task]}
    if isinstance(agent, MBIEEB):
        return {"bonus": _MBIE_BONUS[task]}
    if isinstance(agent, QLearning) and agent.exploration == "boltzmann":
        return {"q_max": PAPER_TASKS[task].q_max}
    return {}
