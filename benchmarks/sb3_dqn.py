"""Stable-Baselines3's DQN on CartPole, for `gymnasium_speed.py`. It does not import wqljax.

For each line of JSON on stdin, it trains once and prints the seconds and the CPU seconds.
"""

import json
import sys
import time

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env


def main() -> None:
    # For a network this small, more threads only slow it down.
    torch.set_num_threads(1)
    for line in sys.stdin:
        settings = json.loads(line)
        steps, num_envs = settings.pop("steps"), settings.pop("num_envs")
        began = time.perf_counter(), time.process_time()
        DQN("MlpPolicy", make_vec_env("CartPole-v1", num_envs), device="cpu", **settings).learn(
            steps
        )
        print(time.perf_counter() - began[0], time.process_time() - began[1], flush=True)


if __name__ == "__main__":
    main()
