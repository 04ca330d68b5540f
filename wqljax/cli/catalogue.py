"""The agents that the command line knows by name."""

import functools
import importlib
import os
import sys
from collections.abc import Callable

from wqljax.names import unknown_name
from wqljax.tabular.baselines.bootstrapped_q import BootstrappedQ
from wqljax.tabular.baselines.delayed_q import DelayedQ
from wqljax.tabular.baselines.mbie_eb import MBIEEB
from wqljax.tabular.baselines.psrl import PSRL
from wqljax.tabular.baselines.q_learning import QLearning
from wqljax.tabular.mwql import MWQL
from wqljax.tabular.planning.agent import PlanningWQL
from wqljax.tabular.protocol import Agent, check_protocol
from wqljax.tabular.sarsa import WassersteinExpectedSARSA, WassersteinSARSA
from wqljax.tabular.wql import WQL

AGENTS: dict[str, Callable[[], Agent]] = {
    "wql": WQL,
    "pwql": functools.partial(WQL, family="particles"),
    "mwql": MWQL,
    "planning_wql": PlanningWQL,
    "sarsa": WassersteinSARSA,
    "expected_sarsa": WassersteinExpectedSARSA,
    "ql": QLearning,
    "double_ql": functools.partial(QLearning, double=True),
    "boltzmann_ql": functools.partial(QLearning, exploration="boltzmann"),
    "double_boltzmann_ql": functools.partial(QLearning, double=True, exploration="boltzmann"),
    "bql": BootstrappedQ,
    "single_bql": functools.partial(BootstrappedQ, double=False),
    "delayed_ql": DelayedQ,
    "mbie_eb": MBIEEB,
    "psrl": PSRL,
}


def find_agent(name: str) -> Agent:
    """A built-in name, or MODULE:NAME for an agent, or its class, in the user's own module."""
    if ":" not in name:
        key = name.lower().replace("-", "_")
        if key not in AGENTS:
            raise ValueError(unknown_name("agent", name, AGENTS))
        return AGENTS[key]()
    module_name, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise ValueError(f"write your agent as MODULE:CLASS, like my_agents:Sarsa, not {name!r}")
    import_from_here()
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ValueError(f"cannot import {module_name!r} for --agent {name}: {error}") from None
    if not hasattr(module, attribute):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise ValueError(unknown_name(f"agent in {module_name}:", attribute, classes))
    found = getattr(module, attribute)
    agent = found() if isinstance(found, type) else found
    check_protocol(agent)
    return agent


def import_from_here() -> None:
    """An installed command, unlike `python -m`, does not look in the working folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
