"""Prioritised experience replay (Schaul et al. 2016)."""

from wqljax.pytrees import frozen
from wqljax.schedules import Linear


@frozen
class PrioritizedReplay:
    """Sample a transition with probability proportional to (TD error + epsilon)^alpha."""

    alpha: float = 0.6
    beta: float | Linear = 0.4
    epsilon: float = 1e-6
