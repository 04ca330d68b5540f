"""The authors' Atari settings, and quicker ones."""

import dataclasses
from typing import Any

import xarray as xr

from wqljax.checks import check_choice
from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.agents.baselines import BootstrappedDQN, DoubleDQN
from wqljax.deep.agents.pdqn import PDQN, GaussianDQN
from wqljax.deep.atari.training import train
from wqljax.deep.envs.atari import FRAMES_PER_STEP, Game
from wqljax.deep.networks import Nature
from wqljax.deep.presets import pick_agents
from wqljax.schedules import Linear

# The games on which the authors ran posterior PDQN, and for how many frames.
_POSTERIOR_GAMES = {"Asterix-v5": 100_000_000, "Breakout-v5": 40_000_000}
_FRAMES = 10_000_000

_PAPER: dict[str, Any] = {
    "torso": Nature(),
    "head_features": 512,
    "optimizer": "rmsprop",
    "learning_rate": 2.5e-4,
    "huber": 1.0,
    "batch_size": 32,
    "steps_per_update": 4,
    # 10,000 steps.
    "target_period": 2_500,
    "learning_starts": 50_000,
    "replay_capacity": 1_000_000,
}
_FAST = _PAPER | {
    "head_features": 64,
    "optimizer": "adam",
    "learning_rate": 1e-4,
    "batch_size": 64,
    "steps_per_update": 8,
    # 4,000 steps.
    "target_period": 500,
    "learning_starts": 20_000,
}
# The agents' settings, the steps over which ε falls, and the options.
_PRESETS = {
    "paper": (_PAPER, 1_000_000, {"num_envs": 1, "eval_episodes": 8, "eval_steps": 125_000}),
    "fast": (_FAST, 250_000, {"num_envs": 32, "eval_episodes": 10}),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """A game, the four agents set up for it, and how long to train them.

    Attributes:
        agents: "pdqn", "gdqn", "ddqn" and "bdqn".
        options: the arguments for `train`, such as `steps`.
    """

    game: Game
    agents: dict[str, DeepAgent]
    options: dict[str, Any]

    def train(self, agent: Any = "pdqn", **options: Any) -> tuple[Any, xr.Dataset]:
        """`train`, for one of `agents` by name, a list of names, or agents of your own."""
        return train(pick_agents(self.agents, agent), self.game, **self.with_options(options))

    def with_options(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Asking for a number of evaluation games drops the preset's number of steps."""
        return self.options | ({"eval_steps": 0} if "eval_episodes" in changes else {}) | changes


def preset(game: str | Game, name: str = "paper", *, exploration: str | None = None) -> Preset:
    """The settings for an Atari game.

    Args:
        name: "paper" or "fast".
        exploration: the form of PDQN and Gaussian DQN, and their estimator too: "optimistic",
            which has no ε, or "posterior". By default the authors' choice for the game.
    """
    check_choice("preset", name, _PRESETS)
    game = game if isinstance(game, Game) else Game(game)
    settings, epsilon_steps, options = _PRESETS[name]
    shared: dict[str, Any] = settings | {"epsilon": Linear(start=1, end=0.05, steps=epsilon_steps)}
    if exploration is None:
        exploration = "posterior" if game.name in _POSTERIOR_GAMES else "optimistic"
    form: dict[str, Any] = {"q_max": 100, "exploration": exploration, "estimator": exploration}
    wasserstein = shared | form
    if exploration == "optimistic":
        wasserstein["epsilon"] = 0
    agents = {
        "pdqn": PDQN(**wasserstein),
        "gdqn": GaussianDQN(**wasserstein),
        "ddqn": DoubleDQN(**shared),
        "bdqn": BootstrappedDQN(**shared),
    }
    steps = _POSTERIOR_GAMES.get(game.name, _FRAMES) // FRAMES_PER_STEP
    return Preset(game=game, agents=agents, options={"steps": steps} | options)
