"""Parse the flags, run a subcommand, and turn a user's mistake into one line."""

import argparse
import functools
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import wqljax
from wqljax.checks import unknown_name
from wqljax.cli.words import count, plain

_POSITIONAL = ("command", "task", "env", "folder", "folders")
_TASK_HELP = (
    "chain, river_swim, six_arms, taxi, deep_sea or garnet; a Gymnasium id, such as FrozenLake-v1; "
    "or a file: a .csv of transitions, an .npz of arrays, or a .txt map of a grid world"
)
_AGENT_HELP = (
    "one or more of wql (the default), pwql, mwql, planning_wql (which needs no prior), sarsa, "
    "expected_sarsa, ql, double_ql, boltzmann_ql, double_boltzmann_ql, bql, single_bql, "
    "delayed_ql, mbie_eb, psrl, or your own MODULE:CLASS"
)
_DISTRIBUTED_HELP = (
    "divide the runs among the processes of a SLURM, MPI or TPU job, or those that "
    "JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID describe"
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would become ambiguous when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 for a closed pipe, 2 for a mistake, 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parse(sys.argv[1:] if argv is None else list(argv))
        # Only now, since loading JAX would make --help slow.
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
        ("plot", _add_plot_flags, "draw stored results"),
    ):
        add_flags(commands.add_parser(name, help=summary, description=summary))

    if words and not words[0].startswith("-") and words[0] not in commands.choices:
        raise ValueError(unknown_name("command", words[0], commands.choices))
    options, extra = parser.parse_known_args(words or ["--help"])
    if extra and extra[0].startswith("-"):
        flags = [f"--{name.replace('_', '-')}" for name in vars(options)]
        flags = [flag for flag in flags if flag[2:] not in _POSITIONAL]
        hint = ". An agent's setting goes in --set NAME=VALUE" if "--set" in flags else ""
        hint += ". A task's parameter goes in --param NAME=VALUE" if "--param" in flags else ""
        raise ValueError(unknown_name("flag", extra[0].partition("=")[0], flags) + hint)
    if extra:
        raise ValueError(f"unexpected argument {extra[0]!r}")
    return options


def _add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=text)


def _add_task_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", metavar="TASK", help=_TASK_HELP)
    _add_list(parser, "--param", "NAME=V", "of the task, such as size=20, seed=3 or slip=0.1")
    add("--discount", type=float, metavar="G", help="default: the task's own")
    add("--horizon", metavar="N", help="an episode's most steps, or none (default: the task's own)")
    add("--start", metavar="S", help="a state's name or number (default: the task's own)")
    add("--layout", metavar="AXES", help="of an .npz file's transitions: SAS or ASS")


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add, add_list = parser.add_argument, functools.partial(_add_list, parser)
    _add_task_flags(parser)
    add_list("--agent", "NAME", _AGENT_HELP)
    add("--seeds", type=count, default=256, metavar="N", help="seeds 0 to N-1 (default: 256)")
    add("--steps", type=count, metavar="N", help="steps per run (default: to suit the task)")
    add("--epoch-steps", type=count, metavar="N", help="steps per report (default: likewise)")
    add_list("--set", "NAME=V", "fix a setting of every agent, or as wql.delta=0.2, of one")
    add_list("--grid", "NAME=V,V", "try every combination of these values")
    add("--prior", metavar="KIND", help="paper (the default on its four tasks), or derived")
    add("--unbroken", action="store_true", help="do not reset the task at each epoch")
    add("--greedy-return", action="store_true", help="record the greedy policy's exact return")
    add("--posteriors", action="store_true", help="record the final Q-posteriors")
    add("--average-loss", action="store_true", help="record it, on a run with no time limit")
    add(
        "--track-states",
        nargs="+",
        action="extend",
        metavar="S",
        help="record these states' Q-posteriors after each epoch; by name or number",
    )
    add("--export-policy", metavar="FILE", help="write the policy that seed 0 learned as CSV")
    add("--out", metavar="DIR", help="for results.nc and curves.png (default: results/TASK-ID)")
    add("--checkpoint-seconds", type=float, default=60.0, metavar="S", help="default: 60")
    add("--engine", metavar="NAME", help="kernel or vmap (default: kernel, wherever it works)")
    add("--distributed", action="store_true", help=_DISTRIBUTED_HELP)


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    add, add_list = parser.add_argument, functools.partial(_add_list, parser)
    add(
        "env",
        metavar="ENV",
        help="an Atari game, such as Enduro-v5, or a gymnax id with discrete actions. "
        "DeepSea-bsuite, CartPole-v1, Acrobot-v1, MountainCar-v0 and the five GAME-MinAtar have "
        "presets",
    )
    add_list("--agent", "NAME", "one or more of pdqn (the default), gdqn, ddqn and bdqn")
    add("--seeds", type=count, default=1, metavar="N", help="seeds 0 to N-1 (default: 1)")
    for flag, meaning in (
        ("--steps", "environment steps per run"),
        ("--epoch-steps", "steps per report and evaluation"),
        ("--num-envs", "copies of the environment in each run"),
        ("--eval-episodes", "greedy episodes after each epoch"),
    ):
        add(flag, type=count, metavar="N", help=f"{meaning} (default: the preset's)")
    add("--size", type=count, metavar="N", help="of DeepSea (default: 10)")
    add("--sticky", type=float, metavar="P", help="chance that an action repeats (MinAtar: 0.1)")
    add_list("--set", "NAME=V", "fix a setting of every agent, or as pdqn.q_max=2, of one")
    add_list("--grid", "NAME=V,V", "try every combination of these values")
    add("--batch-width", type=count, metavar="N", help="runs that are vmapped together")
    add("--checkpoint-seconds", type=float, metavar="S", help="default: 60, and on Atari 600")
    add("--tensorboard", action="store_true", help="write logs to DIR/tensorboard")
    add("--out", metavar="DIR", help="for results and checkpoints (default: results/ENV-ID)")
    add("--distributed", action="store_true", help=_DISTRIBUTED_HELP)
    add = parser.add_argument_group("Atari", "A step is 4 frames.").add_argument
    add("--preset", metavar="NAME", help="paper (the default), or fast")
    add("--emulator", metavar="NAME", help="envpool (the default), or ale")
    add("--frames", type=count, metavar="N", help="in place of --steps")
    add("--epoch-frames", type=count, metavar="N", help="in place of --epoch-steps")
    add("--eval-steps", type=count, metavar="N", help="play whole games for at least this long")


def _add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="the --out of a training, finished or not")
    add("--episodes", type=count, metavar="N", help="for each run (default: 100, on Atari 10)")
    add("--epsilon", type=float, metavar="P", help="chance of a random action (0, on Atari 0.05)")
    add("--seed", type=count, default=0, metavar="N", help="of the episodes (default: 0)")
    add("--video", metavar="FILE", help="an .mp4 or .gif of the first run's Atari game")
    add("--video-seconds", type=count, metavar="S", help="the video's longest (default: 60)")


def _add_solve_flags(parser: argparse.ArgumentParser) -> None:
    _add_task_flags(parser)
    parser.add_argument("--all-states", action="store_true", help="list more than the first 20")
    parser.add_argument("--out", metavar="FILE", help="write the optimal policy as CSV")


def _add_plot_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="a folder with results.nc, or a .nc file")
    add("--kind", default="curves", help="curves (the default), heatmap or posteriors")
    add(
        "--variable",
        metavar="NAME",
        help="for curves: online_return (the default), regret, cumulative_regret, episodes, "
        "greedy_return, average_loss, loss or spread. For a heatmap: score (the default), "
        "mean_return, regret, final_return or peak_return",
    )
    add("--statistic", metavar="NAME", help="mean (the default), or iqm")
    add("--state", metavar="S", help="for posteriors (default: the first tracked)")
    add("--out", metavar="FILE", help="a .png, .svg or .pdf file (default: beside the results)")
