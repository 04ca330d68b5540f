"""PDQN beside Double DQN with the same options, on MinAtar's five games. See docs/scores.md.

    python -m benchmarks.minatar [pdqn] [adaptive_pdqn] [--games NAME...] [--out FOLDER]

Every training has a checkpoint, so the same command goes on after a stop.
"""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

import wqljax as wq
from wqljax.deep import DeepAgent, DoubleDQN

# DQN's scores after 5 million steps, read from the README of Young and Tian's MinAtar.
PUBLISHED_DQN = {"Asterix": 17, "Breakout": 10, "Freeway": 50, "Seaquest": 20, "SpaceInvaders": 44}
SEEDS, STEPS, EPOCH_STEPS = 3, 1_000_000, 50_000
# Both the steps between updates and the environments. With the agents' own 8 and 2 steps between
# updates, the runs would take two and four times as long.
STEPS_PER_UPDATE = {"pdqn": 16, "adaptive_pdqn": 8}


def pair(preset: wq.deep.Preset, name: str) -> dict[str, DeepAgent]:
    """The agent, and a Double DQN with every hyperparameter that they share except ε."""
    agent = dataclasses.replace(preset._named_agents[name], steps_per_update=STEPS_PER_UPDATE[name])
    shared = {x.name: getattr(agent, x.name) for x in dataclasses.fields(DoubleDQN)}
    shared["epsilon"] = preset.agents["ddqn"].epsilon
    return {name: agent, "ddqn": DoubleDQN(**shared)}


def train(name: str, games: Sequence[str], folder: Path) -> dict[str, xr.Dataset]:
    runs = {}
    for game in games:
        preset = wq.deep.preset(f"{game}-MinAtar")
        _, runs[game] = preset.train(
            pair(preset, name),
            steps=STEPS,
            epoch_steps=EPOCH_STEPS,
            seeds=SEEDS,
            num_envs=STEPS_PER_UPDATE[name],
            checkpoint=folder / name / game,
            # A fixed width, so that the figures do not depend on the number of cores.
            batch_width=SEEDS,
        )
    return runs


def report(runs: dict[str, xr.Dataset]) -> Iterator[str]:
    """A run's return is the mean of its last five evaluations."""
    scores = {}
    name, baseline = next(iter(runs.values()))["agent"].values
    yield f"| game | uniform policy | {name}, by seed | {baseline}, by seed |\n|---|--:|---|---|"
    for game, results in runs.items():
        returns = results["greedy_return"].isel(epoch=slice(-5, None)).mean("epoch", skipna=False)
        uniform = float(results["uniform_return"])
        scores[game] = (returns - uniform) / (PUBLISHED_DQN[game] - uniform)
        cells = (
            ", ".join(f"{x:.1f}" for x in returns.sel(agent=agent).values)
            for agent in (name, baseline)
        )
        yield f"| {game} | {uniform:.1f} | {' | '.join(cells)} |"
    # As matrices [runs, games], whose games are resampled separately. Resampling whole seeds
    # would give only ten different resamples.
    ours, theirs = (
        np.column_stack([x.sel(agent=agent) for x in scores.values()]) for agent in (name, baseline)
    )
    cells = (_interval(wq.aggregate(x)) for x in (ours, theirs))
    yield f"| IQM of the normalised scores | | {' | '.join(cells)} |"
    chance = _interval(wq.probability_of_improvement(ours, theirs))
    yield f"\nThe probability that a run of {name} beats one of {baseline}: {chance}"


def _interval(found: xr.Dataset) -> str:
    return "{:.2f} [{:.2f}, {:.2f}]".format(*(float(found[x]) for x in ("estimate", "low", "high")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("agents", nargs="+", choices=STEPS_PER_UPDATE)
    parser.add_argument("--games", nargs="+", choices=PUBLISHED_DQN, default=list(PUBLISHED_DQN))
    parser.add_argument("--out", type=Path, default=Path("results/minatar"))
    options = parser.parse_args()
    for name in options.agents:
        print(*report(train(name, options.games, options.out)), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
