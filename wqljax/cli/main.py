"""The `wqljax` command: parse the flags, run a subcommand, and report a user's error in one line.

Each subcommand is the function `execute` in the module of its name. This module imports no JAX, so
that --help answers at once.
"""

import argparse
import functools
import importlib
import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import wqljax
from wqljax.cli.words import count, plain
from wqljax.registry import DEEP_AGENTS, TABULAR_AGENTS

_TASK_HELP = (
    "chain, river_swim, six_arms, taxi, deep_sea or garnet; a Gymnasium id, such as FrozenLake-v1; "
    "or a file: a .csv of transitions, an .npz of arrays, or a .txt map of a grid world"
)
_AGENT_HELP = (
    f"one or more of {', '.join(TABULAR_AGENTS)}, or your own MODULE:CLASS (default: wql). "
    "planning_wql needs no prior"
)
_DISTRIBUTED_HELP = (
    "divide the runs among the processes of a SLURM, MPI or TPU job, or of the cluster given by "
    "JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID"
)
_SET_HELP = "set a hyperparameter of every agent, or of one agent as in {}"
_GRID_HELP = "run every combination of these hyperparameter values"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would become ambiguous when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0, 1 for a closed pipe, 2 for a user's error, 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parse(sys.argv[1:] if argv is None else list(argv))
        importlib.import_module(f"wqljax.cli.{options.command}").execute(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again at exit, and would report the same failure there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:
        print("wqljax: error:", *map(plain, str(error).split()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("wqljax: interrupted", file=sys.stderr)
        return 130
    return 0


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="wqljax", description="Wasserstein Q-Learning in JAX.")
    parser.add_argument("--version", action="version", version=f"wqljax {wqljax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_flags, summary in (
        ("run", _add_run_flags, "run many seeds of agents on a task, and score them"),
        ("train", _add_train_flags, "train deep agents on a gymnax environment or an Atari game"),
        ("evaluate", _add_evaluate_flags, "play greedy episodes with trained policies"),
        ("solve", _add_solve_flags, "print a task's exact optimal values and policy"),
        ("plot", _add_plot_flags, "plot stored results"),
    ):
        add_flags(commands.add_parser(name, help=summary, description=summary))

    if words and not words[0].startswith("-") and words[0] not in commands.choices:
        raise ValueError(_unknown_name("command", words[0], commands.choices))
    options, extra = parser.parse_known_args(words or ["--help"])
    if extra and extra[0].startswith("-"):
        flags = re.findall(r"--[\w-]+", commands.choices[options.command].format_usage())
        hint = ". A hyperparameter goes in --set NAME=VALUE" if "--set" in flags else ""
        hint += ". A task's parameter goes in --param NAME=VALUE" if "--param" in flags else ""
        raise ValueError(_unknown_name("flag", extra[0].partition("=")[0], flags) + hint)
    if extra:
        raise ValueError(f"unexpected argument {extra[0]!r}")
    return options


def _unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    from wqljax.checks import unknown_name  # That module imports JAX.

    return unknown_name(kind, name, known)


def _add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=text)


def _add_task_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", metavar="TASK", help=_TASK_HELP)
    _add_list(parser, "--param", "NAME=V", "parameters of the task, such as size=20 or slip=0.1")
    add("--discount", type=float, metavar="G", help="discount factor (default: the task's own)")
    add("--horizon", metavar="N", help="time limit in steps, or none (default: the task's own)")
    add("--start", metavar="S", help="start state, by name or number (default: the task's own)")
    add("--layout", metavar="AXES", help="axis order of an .npz file's transitions: SAS or ASS")


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add, add_list = parser.add_argument, functools.partial(_add_list, parser)
    _add_task_flags(parser)
    add_list("--agent", "NAME", _AGENT_HELP)
    add("--seeds", type=count, default=256, metavar="N", help="seeds 0 to N-1 (default: 256)")
    add("--steps", type=count, metavar="N", help="steps per run (default: to suit the task)")
    add("--epoch-steps", type=count, metavar="N", help="steps per epoch (default: likewise)")
    add_list("--set", "NAME=V", _SET_HELP.format("wql.delta=0.2"))
    add_list("--grid", "NAME=V,V", _GRID_HELP)
    add(
        "--prior",
        metavar="KIND",
        help="paper (the default on the paper's four tasks), or derived from the rewards",
    )
    add(
        "--continuing",
        "--unbroken",
        dest="unbroken",
        action="store_true",
        help="do not reset the task at the start of each epoch",
    )
    add("--greedy-return", action="store_true", help="record the greedy policy's exact return")
    add("--posteriors", action="store_true", help="record the final Q-posteriors")
    add(
        "--average-loss",
        action="store_true",
        help="record the average loss; implies --continuing and no time limit",
    )
    add(
        "--track-states",
        nargs="+",
        action="extend",
        metavar="S",
        help="record the Q-posteriors of these states (names or numbers) after each epoch",
    )
    add("--export-policy", metavar="FILE", help="write the policy that seed 0 learned as CSV")
    add("--out", metavar="DIR", help="output folder (default: results/TASK-ID)")
    add(
        "--checkpoint-seconds",
        type=float,
        default=60.0,
        metavar="S",
        help="seconds between checkpoints (default: 60)",
    )
    add("--engine", metavar="NAME", help="kernel or vmap (default: kernel, wherever it works)")
    add("--distributed", action="store_true", help=_DISTRIBUTED_HELP)


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    add, add_list = parser.add_argument, functools.partial(_add_list, parser)
    add(
        "env",
        metavar="ENV",
        help="an Atari game, such as Enduro-v5, or a gymnax id with discrete actions. "
        "DeepSea-bsuite, CartPole-v1, Acrobot-v1, MountainCar-v0 and the five MinAtar games, such "
        "as Breakout-MinAtar, have tuned presets",
    )
    add_list("--agent", "NAME", f"one or more of {', '.join(DEEP_AGENTS)} (default: pdqn)")
    add("--seeds", type=count, default=1, metavar="N", help="seeds 0 to N-1 (default: 1)")
    for flag, meaning in (
        ("--steps", "environment steps per run"),
        ("--epoch-steps", "steps per epoch, after which the agent is evaluated"),
        ("--num-envs", "copies of the environment in each run"),
        ("--eval-episodes", "greedy evaluation episodes after each epoch"),
    ):
        add(flag, type=count, metavar="N", help=f"{meaning} (default: the preset's)")
    add("--size", type=count, metavar="N", help="size of DeepSea (default: 10)")
    add(
        "--sticky",
        type=float,
        metavar="P",
        help="probability that the last action repeats (default: 0.1 on MinAtar, else 0)",
    )
    add_list("--set", "NAME=V", _SET_HELP.format("pdqn.q_max=2"))
    add_list("--grid", "NAME=V,V", _GRID_HELP)
    add("--batch-width", type=count, metavar="N", help="number of runs to vmap together")
    add(
        "--checkpoint-seconds",
        type=float,
        metavar="S",
        help="seconds between checkpoints (default: 60, on Atari 600)",
    )
    add("--tensorboard", action="store_true", help="write logs to DIR/tensorboard")
    add("--out", metavar="DIR", help="output folder (default: results/ENV-ID)")
    add("--distributed", action="store_true", help=_DISTRIBUTED_HELP)
    add = parser.add_argument_group("Atari", "A step is 4 frames.").add_argument
    add("--preset", metavar="NAME", help="paper (the default), or fast")
    add("--emulator", metavar="NAME", help="envpool (the default), or ale")
    add("--frames", type=count, metavar="N", help="frames per run, in place of --steps")
    add(
        "--epoch-frames",
        type=count,
        metavar="N",
        help="frames per epoch, in place of --epoch-steps",
    )
    add("--eval-steps", type=count, metavar="N", help="evaluate for at least this many steps")


def _add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="the output folder of a training, finished or not")
    add("--episodes", type=count, metavar="N", help="episodes per run (default: 100, on Atari 10)")
    add(
        "--epsilon",
        type=float,
        metavar="P",
        help="probability of a random action (default: 0, on Atari 0.05)",
    )
    add("--seed", type=count, default=0, metavar="N", help="seed of the episodes (default: 0)")
    add("--video", metavar="FILE", help="record an Atari game of the first run, as .mp4 or .gif")
    add("--video-seconds", type=count, metavar="S", help="maximum video length (default: 60)")


def _add_solve_flags(parser: argparse.ArgumentParser) -> None:
    _add_task_flags(parser)
    parser.add_argument("--all-states", action="store_true", help="list every state, not just 20")
    parser.add_argument("--out", metavar="FILE", help="write the optimal policy as CSV")


def _add_plot_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="a folder with results.nc, or a .nc file")
    add("--kind", default="curves", help="curves (the default), heatmap or posteriors")
    add(
        "--variable",
        metavar="NAME",
        help="for curves: online_return (the default), regret, cumulative_regret, episodes, "
        "greedy_return, average_loss, loss, or spread (the posterior standard deviation). "
        "For a heatmap: score (the default), mean_return, regret, final_return or peak_return",
    )
    add("--statistic", metavar="NAME", help="mean (the default), or iqm (interquartile mean)")
    add("--state", metavar="S", help="state for --kind posteriors (default: the first tracked)")
    add("--out", metavar="FILE", help="a .png, .svg or .pdf file (default: beside the results)")
