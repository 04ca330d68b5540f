"""Resident memory of an Atari training, as its replay fills and then wraps.

`python -m benchmarks.atari_memory`. Updates are made rare, so that it takes minutes and not hours.
"""

import argparse
import dataclasses
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil

import wqljax as wq
from wqljax.cli.main import count
from wqljax.deep import atari
from wqljax.experiments.results import SO_FAR

_EPOCHS_TO_FILL, _EPOCHS = 4, 8


def epochs_done(folder: Path) -> int:
    file = folder / SO_FAR
    return int(wq.load_results(file)["spread"].count()) if file.exists() else 0


def main() -> None:
    parser = argparse.ArgumentParser(description="Watch the memory of a training on Enduro.")
    parser.add_argument("--capacity", type=count, default=1_000_000)
    capacity = parser.parse_args().capacity
    preset, length = atari.preset("Enduro-v5", "fast"), capacity // _EPOCHS_TO_FILL
    agent = dataclasses.replace(
        preset.agents["pdqn"], replay_capacity=capacity, steps_per_update=1_024, learning_starts=0
    )
    options = {"steps": _EPOCHS * length, "epoch_steps": length, "eval_episodes": 1}
    resident = np.zeros(_EPOCHS + 1)
    with tempfile.TemporaryDirectory(dir=".") as name, ThreadPoolExecutor() as pool:
        training, epoch = pool.submit(preset.train, agent, checkpoint=name, **options), 0
        while not wait([training], timeout=1).done:
            epoch = max(epoch, epochs_done(Path(name)))
            resident[epoch] = max(resident[epoch], psutil.Process().memory_info().rss)
        training.result()
    print(f"| steps, with a replay of {capacity:,} | most resident memory, GB |\n|--:|--:|")
    for epoch in range(_EPOCHS):
        print(f"| {(epoch + 1) * length:,} | {resident[epoch] / 1e9:.2f} |")


if __name__ == "__main__":
    main()
