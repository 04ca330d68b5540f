"""The agents of the benchmarks, and the settings among which each is tuned."""

from typing import Any

import wqljax as wq
from wqljax.cli.catalogue import AGENTS
from wqljax.experiments.grid import settings_of, with_settings
from wqljax.mdps.paper import PAPER_TASKS
from wqljax.tabular.baselines.paper import paper_settings


def paper_agent(name: str, task: str, **changes: Any) -> wq.Agent:
    """The agent of that command-line name, with the paper's prior and settings for `task`."""
    agent, paper = AGENTS[name](), PAPER_TASKS[task]
    prior = {"q_min": paper.q_min, "q_max": paper.q_max} if "q_min" in settings_of(agent) else {}
    return with_settings(agent, prior | paper_settings(agent, task) | changes)
