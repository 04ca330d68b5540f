"""Steps a second of `wq.deep.train`, beside a plain Python loop around the same jitted update.

`python -m benchmarks.deep_speed [ENV...]`. Compilation and evaluation are left out of both.
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import wqljax as wq
from wqljax.deep.envs import make_task


class PythonLoop:
    """The usual script: jitted acting, stepping and updating, and a NumPy replay between them."""

    def __init__(self, agent: Any, env: Any, params: Any) -> None:
        self.agent, self.env, self.params = agent, env, params
        self.spec = make_task(env, params).spec
        self.init = jax.jit(functools.partial(agent.init, spec=self.spec))

        # Keys are split inside the jitted calls, which spares the loop a dispatch each.
        def keyed(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(key: Any, *arguments: Any) -> Any:
                key, used = jax.random.split(key)
                return key, function(used, *arguments)

            return call

        self.act = jax.jit(keyed(lambda key, state, x, step: agent.act(key, state, x, step=step)))
        self.step = jax.jit(keyed(lambda key, state, action: env.step(key, state, action, params)))
        self.update = jax.jit(keyed(agent.update), donate_argnums=1)

    def run(self, steps: int) -> Any:
        agent, random, key = self.agent, np.random.default_rng(0), jax.random.PRNGKey(0)
        state, (observation, env_state) = self.init(key), self.env.reset(key, self.params)
        seen, following = np.zeros((2, steps, *observation.shape), np.float32)
        actions, rewards, ends = (np.zeros(steps, kind) for kind in (np.int32, np.float32, bool))
        for step in range(steps):
            seen[step] = observation
            key, action = self.act(key, state, observation, step)
            key, (observation, env_state, reward, ended, _, info) = self.step(
                key, env_state, action
            )
            actions[step], rewards[step], ends[step] = action, reward, ended
            following[step] = info["final_observation"]
            if (step + 1) % agent.steps_per_update == 0:
                at = random.integers(step + 1, size=agent.batch_size)
                batch = wq.deep.Batch(seen[at], actions[at], rewards[at], following[at], ends[at])
                key, (state, _) = self.update(key, state, batch)
        return jax.block_until_ready(state)


def measure(name: str, steps: int, repeats: int) -> dict[str, float]:
    """The median rate of each way, timed in turns. All have one environment for each run."""
    preset = wq.deep.preset(name)
    agent = dataclasses.replace(preset.agents["pdqn"], learning_starts=0)
    loop, options = (
        PythonLoop(agent, preset.env, preset.env_params),
        {"num_envs": 1, "eval_episodes": 0},
    )
    train = functools.partial(preset.train, agent, epoch_steps=steps, progress=False, **options)
    ways: dict[str, tuple[int, Callable[[], Any]]] = {
        "Python loop": (steps, lambda: loop.run(steps)),
        "1 seed": (4 * steps, lambda: train(steps=4 * steps)),
        "16 seeds": (16 * steps, lambda: train(steps=steps, seeds=16)),
    }
    rates: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(1 + repeats):
        for way, (total, run) in ways.items():
            began = time.perf_counter()
            run()
            rates[way].append(total / (time.perf_counter() - began))
    return {way: statistics.median(values[1:]) for way, values in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time PDQN's presets against a Python loop.")
    parser.add_argument("envs", nargs="*", default=["CartPole-v1"])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    devices = jax.local_devices()
    print(f"PDQN, steps a second on {len(devices)} {devices[0].device_kind} device(s)\n")
    print("| task | Python loop | 1 seed | 16 seeds |\n|---|---|---|---|")
    for name in options.envs:
        plain, *ours = measure(name, options.steps, options.repeats).values()
        cells = " | ".join(f"{rate:,.0f} ({rate / plain:.1f}×)" for rate in ours)
        print(f"| {name} | {plain:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    wq.use_cpu_devices()
    main()
