"""What MWQL's theorems promise, measured: its upper bounds, and its average loss against T.

    python -m benchmarks.mwql [--quick] [--out DIR]

Every sweep is kept in DIR, so the same command resumes after a stop.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

import wqljax as wq
from benchmarks.stored import stored_sweep
from wqljax.mdps.tasks.paper import PAPER_TASKS
from wqljax.pytrees import entry

BONUS_SCALES = [1.0, 0.1, 0.01, 1e-3, 1e-4, 1e-5]


class Watch(NamedTuple):
    agent_state: Any
    lowest_margin: Array


@wq.frozen
class Watched:
    """Wraps `agent`. Its q_values are the smallest margin so far of each upper bound over q*."""

    agent: wq.MWQL
    optimal: Any

    def for_run_length(self, steps: int) -> "Watched":
        return Watched(agent=self.agent.for_run_length(steps), optimal=self.optimal)

    def init(self, key: Array, spec: wq.TaskSpec) -> Watch:
        state = self.agent.init(key, spec)
        bounds = self.agent.posteriors(state).upper_bound(self.agent.delta)
        return Watch(state, jnp.min(bounds - self.optimal))

    def act(self, key: Array, state: Watch, observation: Any, mask: Any = None) -> Array:
        return self.agent.act(key, state.agent_state, observation, mask)

    def update(self, key: Array, state: Watch, transition: wq.Transition) -> Watch:
        learned = self.agent.update(key, state.agent_state, transition)
        # A step changes one pair's bound.
        pair = (transition.observation, transition.action)
        bound = self.agent.posteriors(learned)[pair].upper_bound(self.agent.delta)
        return Watch(learned, jnp.minimum(state.lowest_margin, bound - entry(self.optimal, *pair)))

    def q_values(self, state: Watch) -> Array:
        return jnp.full(self.optimal.shape, state.lowest_margin)


def share_of_runs_above_q_star(folder: Path, task: str, steps: int, seeds: int) -> xr.DataArray:
    """For each bonus scale, report the runs in which every bound stayed at or above q*."""
    mdp = PAPER_TASKS[task].build().replace(horizon=None)
    results = stored_sweep(
        folder,
        f"{task}-bounds",
        Watched(agent=wq.MWQL(), optimal=wq.solve(mdp).q),
        mdp,
        steps=steps,
        epoch_steps=steps,
        seeds=seeds,
        grid={"agent.bonus_scale": BONUS_SCALES},
        reset_each_epoch=False,
        posteriors=True,
    )
    return (results["q_mean"].isel(state=0, action=0) >= 0).mean("seed")


def average_losses(folder: Path, task: str, steps: int, seeds: int) -> xr.Dataset:
    return stored_sweep(
        folder,
        f"{task}-loss",
        wq.MWQL(),
        PAPER_TASKS[task].build().replace(horizon=None),
        steps=steps,
        epoch_steps=steps // 1_000,
        seeds=seeds,
        grid={"bonus_scale": BONUS_SCALES},
        reset_each_epoch=False,
        average_loss=True,
    )


def last_decade_slope(losses: xr.DataArray) -> tuple[float, float, float]:
    """The slope of log mean loss against log T over the last tenfold of T, and its 95% interval."""
    last = losses.sizes["epoch"]
    points = losses.isel(epoch=np.geomspace(last // 10, last, 11).round().astype(int) - 1)
    runs = points.transpose("seed", "epoch").values.astype(float)
    picks = np.random.default_rng(0).integers(len(runs), size=(2_000, len(runs)))
    means = np.vstack([runs.mean(axis=0), runs[picks].mean(axis=1)])
    x = np.log(points["step"].values)
    x -= x.mean()
    # A loss that noise has carried to 0 or below has no logarithm.
    slopes = np.log(np.where(means > 0, means, np.nan)) @ x / (x @ x)
    low, high = np.quantile(slopes[1:], [0.025, 0.975])
    return slopes[0], low, high


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure MWQL's bounds and average loss.")
    parser.add_argument("--quick", action="store_true", help="one task, and short runs")
    parser.add_argument("--out", type=Path, help="default: results/mwql, or results/mwql-quick")
    options = parser.parse_args(words)
    quick = options.quick
    folder = options.out or Path("results", "mwql-quick" if quick else "mwql")
    bound_tasks = ["river_swim"] if quick else list(PAPER_TASKS)
    loss_tasks = ["river_swim"] if quick else ["river_swim", "six_arms"]

    size = (20_000, 20) if quick else (200_000, 100)
    shares = {task: share_of_runs_above_q_star(folder, task, *size) for task in bound_tasks}
    size = (100_000, 4) if quick else (10_000_000, 16)
    losses = {task: average_losses(folder, task, *size) for task in loss_tasks}
    wq.plot_curves(
        {"": list(losses.values())}, folder / "average_loss.png", variable="average_loss"
    )

    headers = [f"bounds held: {task}" for task in shares]
    headers += [f"{what}: {task}" for task in losses for what in ("last loss", "slope")]
    print(f"\n| bonus_scale | {' | '.join(headers)} |\n|---|{'--:|' * len(headers)}")
    for index, scale in enumerate(BONUS_SCALES):
        cells = [f"{float(share[index]):.0%}" for share in shares.values()]
        for results in losses.values():
            curves = results["average_loss"].sel(bonus_scale=scale)
            cells.append(f"{float(curves[:, -1].mean()):,.0f}")
            cells.append("{:.2f} ({:.2f} to {:.2f})".format(*last_decade_slope(curves)))
            cells[-1] = cells[-1].replace("nan to nan", "no interval")
        print(f"| {scale:g} | {' | '.join(cells)} |")
    print(f"\nThe plot is {folder / 'average_loss.png'}.")


if __name__ == "__main__":
    wq.use_cpu_devices()
    main()
