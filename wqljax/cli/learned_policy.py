"""`wqljax run --export-policy`."""

import numpy as np
import xarray as xr

from wqljax.mdps.io.policy_export import check_policy_file, export_policy
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.solver import evaluate_policy, offered, solve
from wqljax.tabular.plan import Plan


def check_exportable(plan: Plan, path: str) -> None:
    """That must show before the run, not after it."""
    if plan.runs > len(plan.seeds):
        raise ValueError("--export-policy needs one agent and no --grid")
    check_policy_file(path)


def export_learned_policy(results: xr.Dataset, mdp: FiniteMDP, path: str) -> None:
    """The first seed's, since picking the best run would need the model that the agent lacks."""
    means = results["q_mean"].sel(seed=0).values.reshape(mdp.available.shape)
    if np.isnan(means[mdp.available]).any():
        raise ValueError("there is no policy to export: the values of seed 0 became NaN")
    means = offered(mdp, means)
    is_best = mdp.available & (means == means.max(axis=1, keepdims=True))
    solution = evaluate_policy(mdp, is_best / is_best.sum(axis=1, keepdims=True))
    print(
        f"Policy:  {export_policy(mdp, solution, path)} (seed 0's; from the start it is worth "
        f"{solution.start_value:,.6f}, and the best {solve(mdp).start_value:,.6f})"
    )
