"""Steps a second of sweeps on tasks with no model, on one core.

    python -m benchmarks.simulators

Each rate is from the CPU time between two epochs' ends, so it leaves compilation out. A Gymnasium
environment is also timed alone, with actions that were drawn beforehand.
"""

import functools
import time
from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np

import wqljax as wq

RANGES: dict[str, Any] = {"discount": 0.99, "reward_range": (-10, 20)}


def pole_cell(observation: Any) -> tuple[Any, Any]:
    angle, turning = jnp.array([-0.1, -0.02, 0, 0.02, 0.1]), jnp.array([-0.8, 0, 0.8])
    return jnp.digitize(observation[2], angle), jnp.digitize(observation[3], turning)


def sweep_rate(task: Any, runs: int, steps: int) -> float:
    """`steps` counts those of all runs in an epoch."""
    times: list[float] = []
    epoch_steps = steps // runs
    wq.sweep(
        wq.WQL(),
        task,
        steps=3 * epoch_steps,
        epoch_steps=epoch_steps,
        seeds=runs,
        callback=lambda _: times.append(time.process_time()),
    )
    return runs * epoch_steps / min(np.diff(times))


def bare_rate(env_id: str, steps: int) -> float:
    with gymnasium.make(env_id, disable_env_checker=True) as env:
        actions = np.random.default_rng(0).integers(env.action_space.n, size=steps).tolist()
        env.reset(seed=0)
        began = time.process_time()
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        return steps / (time.process_time() - began)


def main() -> None:
    simulated: Any = functools.partial(wq.mdps.simulated, **RANGES)
    print("| Gymnasium | alone | WQL, 1 run | WQL, 32 runs |\n|---|---|---|---|")
    for env_id in ("Blackjack-v1", "FrozenLake-v1", "Taxi-v4"):
        rates = [bare_rate(env_id, 16_000)]
        rates += [sweep_rate(simulated(env_id), runs, 16_000) for runs in (1, 32)]
        print("|", " | ".join([env_id, *(f"{x:,.0f}" for x in rates)]), "|")

    tasks = [simulated(x) for x in ("DeepSea-bsuite", "Catch-bsuite", "FourRooms-misc")]
    tasks.append(simulated("gymnax:CartPole-v1", discretize=pole_cell, num_states=(6, 4)))
    print("\n| gymnax | WQL, 1 run | WQL, 64 runs |\n|---|---|---|")
    for task in tasks:
        rates = [sweep_rate(task, runs, 1_280_000) for runs in (1, 64)]
        print("|", " | ".join([task.name, *(f"{x:,.0f}" for x in rates)]), "|")


if __name__ == "__main__":
    main()
