"""Finite MDPs ("tasks"): their model, simulator, exact solver, readers and built-in examples."""

from wqljax.mdps.simulated_task import simulated
from wqljax.mdps.tasks.generated import deep_sea, garnet
from wqljax.mdps.tasks.grid_world import grid_world
from wqljax.mdps.tasks.paper import chain, river_swim, six_arms, taxi

__all__ = [
    "chain",
    "deep_sea",
    "garnet",
    "grid_world",
    "river_swim",
    "simulated",
    "six_arms",
    "taxi",
]

BUILT_IN_TASKS = tuple(name for name in __all__ if name != "simulated")
