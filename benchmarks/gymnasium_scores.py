"""What PDQN learns on other people's environments. `python -m benchmarks.gymnasium_scores PART...`

The hyperparameters were chosen on seeds from 100 up, in JAX copies of the three environments. The
part `minigrid` needs `pip install minigrid`.
"""

import argparse
from collections import Counter
from typing import Any

import gymnasium
import numpy as np

import wqljax as wq
from wqljax.schedules import Linear

TAXI_STEPS, MINIGRID_STEPS = 60_000, 80_000
TAXI = wq.deep.PDQN(
    torso=wq.deep.MLP((64,)),
    q_max=20,
    discount=0.95,
    learning_rate=3e-3,
    epsilon=Linear(start=1, end=0.1, steps=40_000),
    target_period=25,
    batch_size=64,
    steps_per_update=4,
    learning_starts=1_000,
)
MINIGRID = wq.deep.PDQN(
    torso=wq.deep.MLP((64, 64), layer_norm=True),
    exploration="posterior",
    estimator="mean",
    discount=0.9,
    learning_rate=Linear(start=1e-3, end=1e-5, steps=60_000),
    epsilon=Linear(start=1, end=0.3, steps=20_000),
    target_period=50,
    batch_size=64,
    steps_per_update=4,
    learning_starts=1_000,
    n_step=2,
    prioritized_replay=wq.deep.PrioritizedReplay(
        alpha=0.4, beta=Linear(start=0.4, end=1, steps=50_000)
    ),
)
# Over every copy of Taxi, in training and in evaluation: whether each action was legal.
ACTIONS = Counter[bool]()


class CountMaskedActions(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        taxi: Any = self.unwrapped
        ACTIONS[bool(taxi.action_mask(taxi.s)[action])] += 1
        return super().step(action)


def cartpole(seeds: list[int]) -> str:
    _, results = wq.deep.preset("gymnasium:CartPole-v1").train("pdqn", seeds=seeds)
    return row("CartPole-v1", results)


def taxi(seeds: list[int]) -> str:
    def make() -> Any:
        return CountMaskedActions(gymnasium.make("Taxi-v4"))

    options: Any = {"steps": TAXI_STEPS, "epoch_steps": TAXI_STEPS // 20, "eval_episodes": 32}
    _, results = wq.deep.train(TAXI, make, seeds=seeds, **options)
    return f"{row('Taxi-v4', results)}\n\nMasked actions: {ACTIONS[False]} of {ACTIONS.total():,}"


def minigrid(seeds: list[int]) -> str:
    from minigrid.wrappers import ImgObsWrapper

    env = ImgObsWrapper(gymnasium.make("MiniGrid-Empty-8x8-v0"))
    # Its start is fixed and its steps are deterministic, so one episode is a whole evaluation.
    _, results = wq.deep.train(MINIGRID, env, steps=MINIGRID_STEPS, seeds=seeds, eval_episodes=1)
    return row("MiniGrid-Empty-8x8-v0", results)


def row(name: str, results: Any) -> str:
    lasts = results["greedy_return"].values[:, -5:].mean(1)
    cells = [f"{results.attrs['steps']:,}", f"{float(results['uniform_return']):.3g}"]
    cells += [", ".join(f"{x:.3g}" for x in lasts), f"{np.median(lasts):.3g}"]
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parts = {part.__name__: part for part in (cartpole, taxi, minigrid)}
    parser = argparse.ArgumentParser(description="Train PDQN on Gymnasium environments.")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    options = parser.parse_args()
    print("| environment | steps | uniform policy | last 5 evaluations, by seed | median |")
    print("|---|--:|--:|---|--:|")
    for name in options.parts:
        print(parts[name](options.seeds), flush=True)


if __name__ == "__main__":
    main()
