"""Particle DQN and its rivals in Flax, and whole trainings on gymnax.

The names in `__all__` are the public interface.
"""

from wqljax.deep import atari
from wqljax.deep.agent import AgentState, DeepAgent
from wqljax.deep.baselines import BootstrappedDQN, DoubleDQN
from wqljax.deep.deep_sea import deep_sea_cells, plot_deep_sea
from wqljax.deep.losses import (
    bootstrapped_dqn_loss,
    double_dqn_loss,
    gaussian_dqn_loss,
    particle_dqn_loss,
)
from wqljax.deep.networks import MultiHead
from wqljax.deep.policy import Policy, evaluate, load_policy
from wqljax.deep.presets import Preset, preset
from wqljax.deep.prior_pull import PriorPull
from wqljax.deep.spec import Batch, Spec
from wqljax.deep.torsos import MLP, MinAtar, Nature
from wqljax.deep.training import train
from wqljax.deep.wasserstein_dqn import PDQN, GaussianDQN

__all__ = [
    "MLP",
    "PDQN",
    "AgentState",
    "Batch",
    "BootstrappedDQN",
    "DeepAgent",
    "DoubleDQN",
    "GaussianDQN",
    "MinAtar",
    "MultiHead",
    "Nature",
    "Policy",
    "Preset",
    "PriorPull",
    "Spec",
    "atari",
    "bootstrapped_dqn_loss",
    "deep_sea_cells",
    "double_dqn_loss",
    "evaluate",
    "gaussian_dqn_loss",
    "load_policy",
    "particle_dqn_loss",
    "plot_deep_sea",
    "preset",
    "train",
]
