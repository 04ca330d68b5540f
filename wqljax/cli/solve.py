"""`wqljax solve`: print a task's exact optimal values and policy."""

import argparse
import math
from collections.abc import Sequence

from wqljax.cli.tables import print_table
from wqljax.cli.tasks import find_task, notable_states, sizes
from wqljax.cli.terminal import escape, printing_warnings
from wqljax.mdps.io.gymnasium import action_labels
from wqljax.mdps.io.policy_export import check_policy_file, export_policy
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.solver import Solution, solve, uniform_return

_STATES_SHOWN = 20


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
    actions = mdp.action_names or action_labels(mdp)
    rows = [_row(mdp, solution, state, actions) for state in states]
    print_table(["state", "v*", "best action"], rows)
    if len(states) < mdp.num_states:
        print(f"\n{mdp.num_states - len(states)} more states: add --all-states to list them.")
    if file is not None:
        print(f"\nPolicy: {escape(str(file))}")


def _format_return(value: float) -> str:
    return "n/a: an episode may never end" if math.isnan(value) else f"{value:,.6f}"


def _row(mdp: FiniteMDP, solution: Solution, state: int, actions: Sequence[str]) -> list[str]:
    return [
        str(state) if mdp.state_names is None else mdp.state_names[state],
        f"{solution.v[state]:,.6f}",
        "terminal" if mdp.terminal[state] else actions[solution.policy[state]],
    ]
