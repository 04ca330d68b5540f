"""Settings that learn untouched, for DeepSea, classic control and MinAtar."""

import dataclasses
from typing import Any

import xarray as xr

from wqljax.checks import check_choice, check_count, check_number, unknown_name
from wqljax.deep.agents.base import DeepAgent
from wqljax.deep.agents.baselines import BootstrappedDQN, DoubleDQN
from wqljax.deep.agents.pdqn import PDQN, GaussianDQN
from wqljax.deep.agents.regularizer import PriorPull
from wqljax.deep.networks import MLP, MinAtar
from wqljax.deep.training import train
from wqljax.schedules import Linear

DEEP_SEA = "DeepSea-bsuite"
LARGEST_DEEP_SEA = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """An environment, the four agents set up for it, and how long to train them.

    Attributes:
        agents: "pdqn", "gdqn", "ddqn" and "bdqn".
        options: the arguments for `train`, such as `steps`.
        note: what to say beside the results: what the preset knows of the task, or changes in it.
    """

    env: Any
    env_params: Any
    agents: dict[str, DeepAgent]
    options: dict[str, Any]
    note: str = ""

    def train(self, agent: Any = "pdqn", **options: Any) -> tuple[Any, xr.Dataset]:
        """`wq.deep.train`, for one of `agents` by name, a list of names, or agents of your own."""
        agent = pick_agents(self.agents, agent)
        return train(agent, self.env, self.env_params, **self.with_options(options))

    def with_options(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The preset's epoch gives way to the default one if it does not divide the new steps."""
        options = self.options | changes
        steps, epoch_steps = check_count("steps", options["steps"]), self.options.get("epoch_steps")
        if "epoch_steps" not in changes and epoch_steps and steps % epoch_steps:
            del options["epoch_steps"]
        return options


def pick_agents(agents: dict[str, DeepAgent], wanted: Any) -> Any:
    """The agent that a name stands for, or a dict for a list of names. Anything else, as it is."""
    if isinstance(wanted, list | tuple):
        return {name: pick_agents(agents, str(name)) for name in wanted}
    if isinstance(wanted, str):
        check_choice("agent", wanted, agents)
        return agents[wanted]
    return wanted


def preset(name: str, *, size: int | None = None, sticky: float | None = None) -> Preset:
    """The preset for a gymnax environment. One that has none of its own gets untuned settings.

    Args:
        name: a gymnax id, in any letter case. "CartPole" will do for "CartPole-v1".
        size: DeepSea's; 10 by default.
        sticky: the chance that the last action repeats; by default 0.1 on MinAtar, else 0.
    """
    import gymnax
    from gymnax.wrappers import StickyActionWrapper

    name = _full_name(name, gymnax.registered_envs)
    if size is not None and name != DEEP_SEA:
        raise ValueError(f"size belongs to {DEEP_SEA}, not to {name}")
    if sticky is not None:
        check_number("sticky", sticky, 0, 1)
    if name == DEEP_SEA:
        if sticky:
            raise ValueError(f"the preset for {DEEP_SEA} has no sticky actions")
        return _deep_sea(check_count("size", 10 if size is None else size, 2, LARGEST_DEEP_SEA))
    env, params = gymnax.make(name)
    is_minatar = name.endswith("-MinAtar")
    agents, options = _minatar() if is_minatar else _CONTROL.get(name, _untuned)()
    notes = [] if is_minatar or name in _CONTROL else [f"{name} has no preset: nothing is tuned."]
    if sticky := 0.1 * is_minatar if sticky is None else sticky:
        env = StickyActionWrapper(env, sticky)
        notes.append(f"An action repeats with chance {sticky:g}.")
    if is_minatar:
        notes.append(f"Episodes are cut at {params.max_steps_in_episode:,} steps.")
    return Preset(env=env, env_params=params, agents=agents, options=options, note=" ".join(notes))


@dataclasses.dataclass(frozen=True)
class _DeepSeas:
    """A DeepSea for each key. Unlike a lambda it equals its twins, so it compiles once."""

    size: int

    def __call__(self, key: Any) -> Any:
        import gymnax

        return gymnax.make(DEEP_SEA, size=self.size, action_mapping_key=key)[0]


def _deep_sea(size: int) -> Preset:
    steps = 50 * size * size
    shared: Any = {"torso": MLP((50, 50)), "target_period": 4, "encoding": "one_hot"}
    own = shared | {"replay_capacity": steps}
    # A pair that was tried once must be replayed soon, and its news must carry to the top row.
    wasserstein = own | {"batch_size": 256, "steps_per_update": 2, "discount": 0.998}
    wasserstein["regularizer"] = PriorPull(weight=0.02, count=64)
    # The settings of bsuite's Bootstrapped DQN (Osband et al. 2020).
    published = {"batch_size": 128, "learning_starts": 128, "replay_capacity": 10_000}
    agents = {
        "pdqn": PDQN(**wasserstein),
        "gdqn": GaussianDQN(**wasserstein),
        "ddqn": DoubleDQN(**own),
        "bdqn": BootstrappedDQN(
            num_heads=20, shared_torso=False, prior_scale=5, **shared | published
        ),
    }
    options = {"steps": steps, "epoch_steps": 10 * size, "eval_episodes": 1, "best_return": 0.99}
    note = (
        "Each seed has its own action map. The preset stores observations as one-hot indices, "
        "which saves time and changes nothing that is learned; its pull is the general one."
    )
    env = _DeepSeas(size)
    return Preset(env=env, env_params=None, agents=agents, options=options, note=note)


def _four_agents(shared: Any, wasserstein: Any, epsilon: Linear) -> dict[str, DeepAgent]:
    return {
        "pdqn": PDQN(**shared | wasserstein),
        "gdqn": GaussianDQN(**shared | wasserstein),
        "ddqn": DoubleDQN(**shared, epsilon=epsilon),
        "bdqn": BootstrappedDQN(**shared, epsilon=epsilon),
    }


def _untuned() -> tuple[dict[str, DeepAgent], dict[str, Any]]:
    epsilon = Linear(start=1, end=0.05, steps=10_000)
    return _four_agents({}, {"epsilon": epsilon}, epsilon), {"steps": 100_000}


def _minatar() -> tuple[dict[str, DeepAgent], dict[str, Any]]:
    epsilon = Linear(start=1, end=0.05, steps=100_000)
    shared = {
        "torso": MinAtar(),
        "encoding": "binary",
        "learning_rate": 5e-4,
        "huber": 1.0,
    }
    shared |= {"steps_per_update": 8, "learning_starts": 5_000, "target_period": 125}
    options = {"steps": 500_000, "epoch_steps": 20_000, "num_envs": 8, "eval_episodes": 20}
    return _four_agents(shared, {"q_max": 5, "epsilon": epsilon}, epsilon), options


def _control(
    steps: int, rescale: bool, target_period: int = 50, **wasserstein: Any
) -> tuple[dict[str, DeepAgent], dict[str, Any]]:
    shared = {"rescale": rescale, "target_period": target_period}
    shared |= {"steps_per_update": 4, "learning_starts": 1_000}
    epsilon = Linear(start=1, end=0.01, steps=10_000)
    return _four_agents(shared, wasserstein, epsilon), {"steps": steps, "epoch_steps": 5_000}


_CONTROL = {
    "CartPole-v1": lambda: _control(100_000, True, q_max=100),
    # Its speeds stay far inside their bounds, so rescaling would hide them.
    "Acrobot-v1": lambda: _control(100_000, False, q_min=-100, q_max=-50),
    # Without the pull, most seeds never reach the top.
    "MountainCar-v0": lambda: _control(
        150_000, True, 25, q_min=-100, q_max=0, regularizer=PriorPull(weight=0.003)
    ),
}


def _full_name(name: str, known: list[str]) -> str:
    for spelling in (str.lower, lambda full: full.lower().rpartition("-")[0]):
        for full in known:
            if spelling(full) == str(name).lower():
                return full
    raise ValueError(
        f"{unknown_name('gymnax environment', name, known)}. On the command line, an Atari game's "
        "name ends in -v5"
    )
