"""Steps a second on Gymnasium's CartPole-v1, as ratios to Stable-Baselines3's DQN.

    python -m benchmarks.gymnasium_speed [--peer-python PATH] [--steps N] [--rounds N] [--cpu-time]

Both have two hidden layers of 64 units, Adam, the Huber loss, clipped gradients, minibatches of 32,
the same ε and the same updates a step. Our nearest agent is Double DQN, whose update has one more
forward pass. A timing is a whole call without evaluations, after a short call that compiles. The
two take turns, and the table gives medians over the rounds. The peer runs in a process of its own,
with the `peers` extra or in the environment of --peer-python.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import wqljax as wq

# The environments, and the steps for each update.
CASES = [(1, 1), (1, 4), (8, 1), (8, 4)]
WARM_UP_STEPS, LEARNING_STARTS, TARGET_STEPS = 800, 200, 400


def our_seconds(kind: Any, steps: int, num_envs: int, period: int) -> tuple[float, float]:
    agent = kind(
        torso=wq.deep.MLP((64, 64)),
        learning_rate=1e-3,
        huber=1.0,
        max_grad_norm=10.0,
        epsilon=0.05,
        batch_size=32,
        steps_per_update=period,
        learning_starts=LEARNING_STARTS,
        target_period=TARGET_STEPS // period,
        replay_capacity=100_000,
    )
    began = time.perf_counter(), time.process_time()
    options: Any = {"num_envs": num_envs, "eval_episodes": 0, "progress": False}
    wq.deep.train(agent, "CartPole-v1", steps=steps, **options)
    return time.perf_counter() - began[0], time.process_time() - began[1]


def peer_seconds(peer: Any, steps: int, num_envs: int, period: int) -> tuple[float, ...]:
    settings = {
        "steps": steps,
        "num_envs": num_envs,
        "policy_kwargs": {"net_arch": [64, 64]},
        "learning_rate": 1e-3,
        "max_grad_norm": 10.0,
        "exploration_initial_eps": 0.05,
        "exploration_final_eps": 0.05,
        "batch_size": 32,
        # It counts the steps of all its environments together as one.
        "train_freq": math.ceil(period / num_envs),
        "gradient_steps": math.ceil(num_envs / period),
        "learning_starts": LEARNING_STARTS,
        "target_update_interval": TARGET_STEPS,
        "buffer_size": 100_000,
        "seed": 0,
    }
    print(json.dumps(settings), file=peer.stdin, flush=True)
    if not (answer := peer.stdout.readline()):
        raise SystemExit("the peer did not run: install the `peers` extra, or give --peer-python")
    return tuple(map(float, answer.split()))


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, of all threads")
    options = parser.parse_args(words)
    command = [options.peer_python, str(Path(__file__).with_name("sb3_dqn.py"))]
    agents = (wq.deep.DoubleDQN, wq.deep.PDQN)
    print("| environments | steps an update | Stable-Baselines3 | Double DQN | PDQN |")
    print("|---|---|---|---|---|")
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def rates(steps: int, *case: int) -> list[float]:
            ours = [our_seconds(kind, steps, *case) for kind in agents]
            return [steps / x[options.cpu_time] for x in (peer_seconds(peer, steps, *case), *ours)]

        for case in CASES:
            rates(WARM_UP_STEPS, *case)
            rounds = [rates(options.steps, *case) for _ in range(options.rounds)]
            cells = [f"{statistics.median(x):,.0f}" for x in zip(*rounds, strict=True)]
            for at in range(1, len(cells)):
                cells[at] += f" ({statistics.median(x[at] / x[0] for x in rounds):.1f}×)"
            print("|", " | ".join([*map(str, case), *cells]), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
