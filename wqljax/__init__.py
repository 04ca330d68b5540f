"""Wasserstein Q-Learning in JAX.

The names in `__all__` are the public interface. Each loads on first use, so that importing the
package is instant and leaves JAX untouched.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from wqljax import deep, mdps, schedules, testing
    from wqljax.core.barycenters import barycenter, mwtd_update, v_posterior, wtd_target, wtd_update
    from wqljax.core.distance import wasserstein, wasserstein_squared
    from wqljax.core.gaussian import Gaussian
    from wqljax.core.particles import Particles
    from wqljax.core.policies import (
        mean_policy,
        optimistic_policy,
        posterior_policy,
        random_argmax,
    )
    from wqljax.experiments.bootstrap import aggregate, bootstrap, probability_of_improvement
    from wqljax.experiments.devices import use_cpu_devices
    from wqljax.experiments.plots import plot_curves, plot_heatmap, plot_posteriors
    from wqljax.experiments.selection import select_best
    from wqljax.experiments.statistics import score, summarize
    from wqljax.experiments.storage import load_results, save_results
    from wqljax.mdps.model import FiniteMDP
    from wqljax.mdps.policy_files import export_policy
    from wqljax.mdps.solver import Solution, evaluate_policy, solve
    from wqljax.mdps.spec import TaskSpec
    from wqljax.pytrees import frozen, static
    from wqljax.tabular.baselines.bootstrapped_q import BootstrappedQ
    from wqljax.tabular.baselines.delayed_q import DelayedQ
    from wqljax.tabular.baselines.mbie_eb import MBIEEB
    from wqljax.tabular.baselines.psrl import PSRL
    from wqljax.tabular.baselines.q_learning import QLearning
    from wqljax.tabular.mwql import MWQL
    from wqljax.tabular.planning.agent import PlanningWQL
    from wqljax.tabular.prediction import WassersteinTD
    from wqljax.tabular.protocol import Agent, Transition
    from wqljax.tabular.sarsa import WassersteinExpectedSARSA, WassersteinSARSA
    from wqljax.tabular.sweep import sweep
    from wqljax.tabular.wql import WQL

_SUBMODULES = ("deep", "mdps", "schedules", "testing")
_HOMES = {
    "core.barycenters": ("barycenter", "mwtd_update", "v_posterior", "wtd_target", "wtd_update"),
    "core.distance": ("wasserstein", "wasserstein_squared"),
    "core.gaussian": ("Gaussian",),
    "core.particles": ("Particles",),
    "core.policies": ("mean_policy", "optimistic_policy", "posterior_policy", "random_argmax"),
    "experiments.bootstrap": ("aggregate", "bootstrap", "probability_of_improvement"),
    "experiments.devices": ("use_cpu_devices",),
    "experiments.plots": ("plot_curves", "plot_heatmap", "plot_posteriors"),
    "experiments.selection": ("select_best",),
    "experiments.statistics": ("score", "summarize"),
    "experiments.storage": ("load_results", "save_results"),
    "mdps.model": ("FiniteMDP",),
    "mdps.policy_files": ("export_policy",),
    "mdps.solver": ("Solution", "evaluate_policy", "solve"),
    "mdps.spec": ("TaskSpec",),
    "pytrees": ("frozen", "static"),
    "tabular.baselines.bootstrapped_q": ("BootstrappedQ",),
    "tabular.baselines.delayed_q": ("DelayedQ",),
    "tabular.baselines.mbie_eb": ("MBIEEB",),
    "tabular.baselines.psrl": ("PSRL",),
    "tabular.baselines.q_learning": ("QLearning",),
    "tabular.mwql": ("MWQL",),
    "tabular.planning.agent": ("PlanningWQL",),
    "tabular.prediction": ("WassersteinTD",),
    "tabular.sarsa": ("WassersteinExpectedSARSA", "WassersteinSARSA"),
    "tabular.protocol": ("Agent", "Transition"),
    "tabular.sweep": ("sweep",),
    "tabular.wql": ("WQL",),
}

__all__ = [
    "MBIEEB",
    "MWQL",
    "PSRL",
    "WQL",
    "Agent",
    "BootstrappedQ",
    "DelayedQ",
    "FiniteMDP",
    "Gaussian",
    "Particles",
    "PlanningWQL",
    "QLearning",
    "Solution",
    "TaskSpec",
    "Transition",
    "WassersteinExpectedSARSA",
    "WassersteinSARSA",
    "WassersteinTD",
    "aggregate",
    "barycenter",
    "bootstrap",
    "deep",
    "evaluate_policy",
    "export_policy",
    "frozen",
    "load_results",
    "mdps",
    "mean_policy",
    "mwtd_update",
    "optimistic_policy",
    "plot_curves",
    "plot_heatmap",
    "plot_posteriors",
    "posterior_policy",
    "probability_of_improvement",
    "random_argmax",
    "save_results",
    "schedules",
    "score",
    "select_best",
    "solve",
    "static",
    "summarize",
    "sweep",
    "testing",
    "use_cpu_devices",
    "v_posterior",
    "wasserstein",
    "wasserstein_squared",
    "wtd_target",
    "wtd_update",
]

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"wqljax.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"wqljax.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'wqljax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
