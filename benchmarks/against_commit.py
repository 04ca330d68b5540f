"""Every agent's steps a second, as ratios to an earlier commit's in the same rounds.

    python -m benchmarks.against_commit COMMIT [--runs N] [--rounds N] [--only TEXT...]

It needs git. Each side is a process of its own that has compiled already, and they take turns.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import wqljax as wq
from benchmarks.contestants import paper_agent
from examples.q_learning import QLearning
from wqljax.mdps.tasks.paper import PAPER_TASKS
from wqljax.registry import TABULAR_AGENTS

CHECKOUT = Path(__file__).parent.parent
# Planning is slow enough that these take as long with a share of the runs.
_SHARES = {"mbie_eb": 8, "psrl": 8}


def agents(task: str) -> dict[str, wq.Agent]:
    found = {name: paper_agent(name, task) for name in TABULAR_AGENTS}
    found |= {"prediction": wq.WassersteinTD(), "a user's Q-learning": QLearning()}
    policies = ("optimistic", "posterior")
    for form in itertools.product(("gaussian", "particles"), policies, ("mean", *policies)):
        settings = dict(zip(("family", "exploration", "estimator"), form, strict=True))
        found[" ".join(form)] = paper_agent("wql", task, **settings)
    return found


def serve() -> None:
    """Answer each line of input with a sweep's seconds, using the wqljax on the path."""
    wq.use_cpu_devices()
    for line in sys.stdin:
        task, name, runs, steps = json.loads(line)
        paper, agent = PAPER_TASKS[task], agents(task)[name]
        mdp, began = paper.build(), time.perf_counter()
        wq.sweep(agent, mdp, steps=steps, epoch_steps=paper.epoch_steps, seeds=runs, progress=False)
        print(time.perf_counter() - began, flush=True)


@contextlib.contextmanager
def timer_in(tree: Path) -> Iterator[Callable[..., float]]:
    script = f"import runpy; runpy.run_path({__file__!r})['serve']()"
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = os.environ | {"PYTHONPATH": str(tree)}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tree, env=variables, **pipes) as side:

        def seconds(*request: Any) -> float:
            assert side.stdin is not None
            assert side.stdout is not None
            print(json.dumps(request), file=side.stdin, flush=True)
            return float(side.stdout.readline())

        yield seconds


def compare(earlier: Path, options: argparse.Namespace) -> None:
    print(f"| agent | {' | '.join(options.task)} |\n|---{'|--:' * len(options.task)}|")
    names = [x for x in agents(options.task[0]) if any(part in x for part in options.only)]
    with timer_in(CHECKOUT) as now, timer_in(earlier) as before:
        for name in names:
            runs, cells = max(1, options.runs // _SHARES.get(name, 1)), []
            for task in options.task:
                for side in (now, before):
                    side(task, name, runs, PAPER_TASKS[task].epoch_steps)
                request = (task, name, runs, options.steps)
                rounds = [(now(*request), before(*request)) for _ in range(options.rounds)]
                rate = runs * options.steps / statistics.median(ours for ours, _ in rounds)
                ratio = statistics.median(theirs / ours for ours, theirs in rounds)
                cells.append(f"{rate / 1e6:.3g} ({ratio:.2f})")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("--runs", type=int, default=128)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    tasks = ["river_swim", "six_arms", "taxi"]
    parser.add_argument("--task", nargs="+", choices=PAPER_TASKS, default=tasks)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of agents' names")
    options = parser.parse_args()
    print(f"Million steps a second, and the ratio to {options.commit}\n")
    with tempfile.TemporaryDirectory() as earlier:
        tree = subprocess.check_output(["git", "archive", options.commit], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", earlier], input=tree, check=True)
        compare(Path(earlier), options)


if __name__ == "__main__":
    main()
