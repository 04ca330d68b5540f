"""`wqljax solve`: print a task's exact optimal values and policy."""

import argparse
import math
import re

from wqljax.cli.tables import print_table
from wqljax.cli.tasks import find_task, notable_states, sizes
from wqljax.cli.terminal import escape, printing_warnings
from wqljax.mdps.io.policy_export import check_policy_file, export_policy
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.solver import solve, uniform_return

_STATES_SHOWN = 20
# From Gymnasium's documentation.
_ACTION_NAMES = {
    "FrozenLake": ("left", "down", "right", "up"),
    "CliffWalking": ("up", "right", "down", "left"),
    "Taxi": ("south", "north", "east", "west", "pick up", "drop off"),
}
_TOY_TEXT_ORIGIN = re.compile(rf"from_gymnasium\('({'|'.join(_ACTION_NAMES)})(8x8|Slippery)?-v\d+'")


def execute(options: argparse.Namespace) -> None:
    with printing_warnings():
        mdp, paper = find_task(options)
    if options.out is not None:
        check_policy_file(options.out)
    solution = solve(mdp)
    # Export first, because printing fails if the output is a pipe that was closed.
    file = None if options.out is None else export_policy(mdp, solution, options.out)
    print(
        f"{escape(mdp.name)}: {sizes(mdp)}",
        *([] if paper else notable_states(mdp, in_full=options.all_states)),
        f"v*(start)       {solution.start_value:,.6f}",
        f"best return     {_format_return(solution.episode_return)}",
        f"uniform return  {_format_return(uniform_return(mdp))}\n",
        sep="\n",
    )
    states = range(mdp.num_states)[: None if options.all_states else _STATES_SHOWN]
    names = mdp.state_names or list(map(str, states))
    actions = mdp.action_names or _action_labels(mdp)
    rows = []
    for state in states:
        best = "terminal" if mdp.terminal[state] else actions[solution.policy[state]]
        rows.append([names[state], f"{solution.v[state]:,.6f}", best])
    print_table(["state", "v*", "best action"], rows)
    if len(states) < mdp.num_states:
        print(f"\n{mdp.num_states - len(states)} more states: add --all-states to list them.")
    if file is not None:
        print(f"\nPolicy: {escape(str(file))}")


def _format_return(value: float) -> str:
    return "n/a: an episode may never end" if math.isnan(value) else f"{value:,.6f}"


def _action_labels(mdp: FiniteMDP) -> list[str]:
    """A label for each action: its number, and its meaning in a toy-text task."""
    known = _TOY_TEXT_ORIGIN.match(mdp._origin)
    if known is None or len(_ACTION_NAMES[known[1]]) != mdp.num_actions:
        return list(map(str, range(mdp.num_actions)))
    return [f"{meaning} ({number})" for number, meaning in enumerate(_ACTION_NAMES[known[1]])]
