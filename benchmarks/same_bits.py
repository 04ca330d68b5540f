"""Check that every agent's results have the same bits as at an earlier commit.

    python -m benchmarks.same_bits COMMIT [--only TEXT...]

Run it after a change that should alter no number. It needs git. The earlier commit's digests are
kept in results/, since they hold for this machine alone. The exit status is 1 if any differ.
"""

import argparse
import functools
import hashlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

# Public names only, since this file also runs against the earlier commit.
import wqljax as wq

CHECKOUT = Path(__file__).parent.parent


def tabular_agents() -> dict[str, Any]:
    agents: dict[str, Any] = {
        "mwql": wq.MWQL(bonus_scale=1e-3),
        "planning_wql": wq.PlanningWQL(),
        "ql": wq.QLearning(),
        "double_boltzmann_ql": wq.QLearning(double=True, exploration="boltzmann"),
        "cooling_ql": wq.QLearning(exploration="cooling"),
        "bql": wq.BootstrappedQ(),
        "single_bql": wq.BootstrappedQ(double=False),
        "delayed_ql": wq.DelayedQ(m=3),
        "mbie_eb": wq.MBIEEB(),
        "psrl": wq.PSRL(),
    }
    estimators: Any = ("mean", "optimistic", "posterior")
    policies: Any = ("optimistic", "posterior")
    families: Any = ("gaussian", "particles")
    for family in families:
        agents[f"prediction {family}"] = wq.WassersteinTD(family=family)
    for family, exploration in itertools.product(families, policies):
        form, name = {"family": family, "exploration": exploration}, f"{family} {exploration}"
        agents[f"sarsa {name}"] = wq.WassersteinSARSA(**form)
        agents[f"expected_sarsa {name}"] = wq.WassersteinExpectedSARSA(**form)
        for estimator in estimators:
            agents[f"wql {name} {estimator}"] = wq.WQL(**form, estimator=estimator)
    return agents


def sweep(agent: Any, *, is_masked: bool, engine: Any = "kernel") -> Any:
    """On a random task with a terminal state, and maybe action masks and noisy rewards."""
    random = np.random.default_rng(0)
    extras: Any = {"available": ~np.eye(4, 3, dtype=bool), "reward_std": 0.5} if is_masked else {}
    mdp = wq.FiniteMDP.from_arrays(
        random.dirichlet([3, 3, 3, 1], (4, 3)),
        random.uniform(-1, 2, (4, 3, 4)) * (np.arange(4) < 3)[:, None, None],
        terminal=[False, False, False, True],
        discount=0.9,
        horizon=10,
        **extras,
    )
    records: Any = {"greedy_return": True, "posteriors": True, "track_states": [0]}
    return None, wq.sweep(agent, mdp, steps=3_000, seeds=5, engine=engine, **records)


def on_gymnax(name: str, env: str) -> Any:
    preset = wq.deep.preset(env, size=4) if env.startswith("DeepSea") else wq.deep.preset(env)
    grid = {"learning_starts": [64]}
    return preset.train(name, steps=640, epoch_steps=320, seeds=3, grid=grid, batch_width=2)


def on_atari(name: str) -> Any:
    game = wq.deep.atari.Game("Breakout", emulator="ale", max_steps=60)
    small = {"learning_starts": [40], "batch_size": [4], "head_features": [8]}
    options = {"steps": 240, "epoch_steps": 120, "num_envs": 2, "eval_episodes": 1, "eval_steps": 0}
    return wq.deep.atari.preset(game, "paper").train(name, grid=small, **options)


def cases() -> dict[str, Callable[[], Any]]:
    """Each returns the final agent states, if any, and the results."""
    found: dict[str, Callable[[], Any]] = {}
    for name, agent in tabular_agents().items():
        found[f"tabular {name}"] = functools.partial(sweep, agent, is_masked=False)
        found[f"masked {name}"] = functools.partial(sweep, agent, is_masked=True)
    found["vmap wql"] = functools.partial(sweep, wq.WQL(), is_masked=False, engine="vmap")
    for name in ("pdqn", "gdqn", "ddqn", "bdqn"):
        found[f"gymnax {name}"] = functools.partial(on_gymnax, name, "DeepSea-bsuite")
    found["gymnax cartpole pdqn"] = functools.partial(on_gymnax, "pdqn", "CartPole-v1")
    return found | {f"atari {x}": functools.partial(on_atari, x) for x in ("pdqn", "bdqn")}


def digest(name: str) -> str:
    """Of the numbers, and of the stored description by which a checkpoint is recognised."""
    states, results = cases()[name]()
    arrays = [*jax.tree.leaves(states), *(results[x] for x in sorted(results.variables))]
    # NaNs differ in their bits, but not as text.
    text = repr([np.asarray(x).tolist() for x in arrays]) + results.attrs["experiment"]
    return hashlib.sha256(text.encode()).hexdigest()


def digests_at(commit: str, names: list[str]) -> dict[str, str]:
    commit = subprocess.check_output(["git", "rev-parse", commit], cwd=CHECKOUT, text=True).strip()
    file = CHECKOUT / "results" / f"bits-{commit}.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    if missing := [name for name in names if name not in known]:
        script = (
            f"import json, runpy, sys; digest = runpy.run_path({__file__!r})['digest'];"
            "print(json.dumps({name: digest(name) for name in sys.argv[1:]}))"
        )
        with tempfile.TemporaryDirectory() as earlier:
            tree = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
            subprocess.run(["tar", "-x", "-C", earlier], input=tree, check=True)
            words, variables = [sys.executable, "-c", script, *missing], {"PYTHONPATH": earlier}
            known |= json.loads(
                subprocess.check_output(words, cwd=earlier, env=os.environ | variables)
            )
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(known))
    return known


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    options = parser.parse_args()
    names = [name for name in cases() if any(part in name for part in options.only)]
    expected = digests_at(options.commit, names)
    different = [name for name in names if digest(name) != expected[name]]
    print(f"{len(names) - len(different)} of {len(names)} cases have the same bits.")
    print(*(f"DIFFERENT: {name}" for name in different), sep="\n")
    return int(bool(different))


if __name__ == "__main__":
    sys.exit(main())
