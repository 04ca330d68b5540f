"""What the deep presets learn. `python -m benchmarks.deep PART...`

Every training has a checkpoint under results/deep, so the same command goes on after a stop.
"""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

import wqljax as wq
from wqljax.analysis.plots import figures
from wqljax.experiments.grid import with_settings

# Each arm's folder, the preset's agent that it starts from, its changes, and its largest size.
DEEP_SEA_ARMS: dict[str, tuple[str, str, dict[str, Any], int]] = {
    "PDQN with prior regularisation": ("pdqn", "pdqn", {}, 50),
    "the paper's PDQN": ("paper", "pdqn", {"regularizer": None}, 30),
    "Double DQN": ("ddqn", "ddqn", {}, 30),
    "Bootstrapped DQN with priors": ("bdqn", "bdqn", {}, 30),
}
CONTROL = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
AGENTS = ("pdqn", "gdqn", "ddqn", "bdqn")


@dataclasses.dataclass(frozen=True)
class Benchmark:
    folder: Path

    def train(self, name: str, preset: Any, agent: Any, seeds: int, width: int = 1) -> xr.Dataset:
        # A fixed width, so that the figures do not depend on the number of cores.
        where = {"checkpoint": self.folder / name, "batch_width": width}
        return preset.train(agent, seeds=seeds, **where)[1]

    def deep_sea(self) -> list[str]:
        runs = dict[str, dict[int, xr.Dataset]]()
        for label, (name, base, changes, largest) in DEEP_SEA_ARMS.items():
            for size in (size for size in (10, 20, 30, 50) if size <= largest):
                preset = wq.deep.preset("DeepSea", size=size)
                agent = with_settings(preset.agents[base], changes)
                # Twenty networks at size 30 take ten minutes a seed on a CPU core.
                seeds = 1 if (name, size) == ("bdqn", 30) else 5
                results = self.train(f"DeepSea-{size}/{name}", preset, agent, seeds)
                runs.setdefault(label, {})[size] = results
        return deep_sea_report(runs, self.folder / "deep_sea.png")

    def control(self) -> list[str]:
        return greedy_table(
            {
                (name, agent): self.train(f"{name}/{agent}", wq.deep.preset(name), agent, 5, 5)
                for name in CONTROL
                for agent in AGENTS
            }
        )

    def breakout(self) -> list[str]:
        name, preset = "Breakout-MinAtar", wq.deep.preset("Breakout")
        runs = {agent: self.train(f"{name}/{agent}", preset, agent, 3) for agent in AGENTS}
        wq.plot_curves(runs, self.folder / "breakout.png", variable="greedy_return")
        return greedy_table({(name, agent): results for agent, results in runs.items()})


def deep_sea_outcomes(results: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """For each seed: the episodes by the end of the epoch of its first reward, or infinity, and
    how many of the last 100 episodes were rewarded."""
    # An episode's moves cost at most 0.01, so ten episodes' total gives their rewards exactly.
    assert (results["episodes"] == 10).all()
    rewarded = np.ceil(10 * results["online_return"].values - 1e-3).clip(0)
    first = np.where(rewarded.any(-1), 10 * (1 + (rewarded > 0).argmax(-1)), np.inf)
    return first, rewarded[:, -10:].sum(-1)


@figures.style()
def deep_sea_report(runs: dict[str, dict[int, xr.Dataset]], picture: Path) -> list[str]:
    table = [
        "| agent | size | first reward by episode | rewarded, of the last 100 | seeds that pass |",
        "|---|---|---|---|---|",
    ]
    axes = Figure(figsize=(7, 4.8), layout="constrained").add_subplot()
    sizes = sorted({size for by_size in runs.values() for size in by_size})
    never, handles = 90 * sizes[-1], dict[str, Any]()
    for rank, (label, by_size) in enumerate(runs.items()):
        firsts = []
        for size, results in by_size.items():
            first, last = deep_sea_outcomes(results)
            cells = (", ".join(f"{x:.0f}".replace("inf", "–") for x in xs) for xs in (first, last))
            table.append(
                f"| {label} | {size} | {' | '.join(cells)} | {(last >= 90).sum()} of {len(last)} |"
            )
            firsts.append(first)
        style, places = (
            figures.line_style(rank),
            np.array(list(by_size)) + 0.9 * (rank - (len(runs) - 1) / 2),
        )
        middle = np.array([np.median(first) for first in firsts])
        (handles[label],) = axes.plot(places, np.where(middle < np.inf, middle, np.nan), **style)
        for place, first in zip(places, firsts, strict=True):
            axes.plot([place], [np.minimum(first, never)], ".", color=style["color"], alpha=0.6)
            if misses := np.isinf(first).sum():
                axes.text(place, 1.1 * never, str(misses), color=style["color"], ha="center")
    (handles["budget: 50 × size"],) = axes.plot(sizes, 50 * np.array(sizes), "0.5", linewidth=0.8)
    axes.set(yscale="log", xticks=sizes, xlabel="size", ylabel="episodes to the first reward")
    ticks = [tick for tick in (10, 30, 100, 300, 1_000) if tick < never]
    axes.set_yticks([*ticks, never], [*map(str, ticks), "none"])
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylim(top=1.5 * never)
    title = ("DeepSea", "each seed, and the median; digits count seeds with none")
    figures.label_panels([axes], [title], handles)
    figures.finish(axes, picture)
    return table


def greedy_table(runs: dict[tuple[str, str], xr.Dataset]) -> list[str]:
    table = [
        "| task | agent | steps | uniform policy | best evaluation, by seed | mean of the last 5 |",
        "|---|---|---|---|---|---|",
    ]
    for (task, agent), results in runs.items():
        greedy = results["greedy_return"].values
        bests, lasts = (
            ", ".join(f"{x:.1f}" for x in xs) for xs in (greedy.max(1), greedy[:, -5:].mean(1))
        )
        uniform = float(results["uniform_return"])
        table.append(
            f"| {task} | {agent} | {results.attrs['steps']:,} | {uniform:.1f} | {bests} | {lasts} |"
        )
    return table


def main() -> int:
    names = ("deep_sea", "control", "breakout")
    parser = argparse.ArgumentParser(description="Train the deep presets, and report.")
    parser.add_argument("parts", nargs="+", choices=names)
    parser.add_argument("--out", type=Path, default=Path("results", "deep"))
    options = parser.parse_args()
    for name in options.parts:
        part: Callable[[], list[str]] = getattr(Benchmark(options.out), name)
        print(*part(), "", sep="\n", flush=True)
    return 0


if __name__ == "__main__":
    wq.use_cpu_devices()
    sys.exit(main())
