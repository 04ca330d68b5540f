"""`wqljax solve`."""

import argparse

import numpy as np

from wqljax.cli.catalogue import find_task
from wqljax.cli.tables import print_table
from wqljax.mdps.solver import solve, uniform_return

_STATES_SHOWN = 20


def execute(options: argparse.Namespace) -> None:
    mdp, _ = find_task(options.task, options.discount)
    solution = solve(mdp)
    print(
        f"{mdp.name}: {mdp.num_states} states, {mdp.num_actions} actions, "
        f"discount {mdp.discount}, horizon {mdp.horizon}\n"
        f"v*(start)       {solution.start_value:,.6f}\n"
        f"best return     {solution.episode_return:,.6f}\n"
        f"uniform return  {uniform_return(mdp):,.6f}\n"
    )
    states = np.arange(mdp.num_states)[: None if options.all_states else _STATES_SHOWN]
    actions = np.where(mdp.terminal, "terminal", solution.policy.astype(str))
    rows = [[str(state), f"{solution.v[state]:,.6f}", actions[state]] for state in states]
    print_table(["state", "v*", "best action"], rows)
    if len(states) < mdp.num_states:
        print(f"\n{mdp.num_states - len(states)} more states: add --all-states to list them.")
