"""The agents of the paper benchmark, and the hyperparameters over which each is tuned."""

from typing import Any, NamedTuple

import wqljax as wq
from wqljax.experiments.grid import settings_of, with_settings
from wqljax.mdps.tasks.paper import PAPER_TASKS
from wqljax.registry import TABULAR_AGENTS
from wqljax.tabular.agents.base import paper_hyperparameters

Hyperparameters = dict[str, Any]

# The paper's names for WQL's exploration and estimator. The first two use one policy for both.
VARIANTS = {
    f"{x[0].upper()}X-{e[0].upper()}E": {"exploration": x, "estimator": e}
    for x, e in [
        ("optimistic", "optimistic"),
        ("posterior", "posterior"),
        ("optimistic", "mean"),
        ("optimistic", "posterior"),
        ("posterior", "mean"),
        ("posterior", "optimistic"),
    ]
}


class Candidates(NamedTuple):
    """An agent's configurations by label: the ones that the paper ran, and the ones added here."""

    published: dict[str, wq.Agent]
    added: dict[str, wq.Agent]


def paper_agent(name: str, task: str, **changes: Any) -> wq.Agent:
    """The agent of that command-line name, with the paper's hyperparameters for `task`."""
    agent, paper = TABULAR_AGENTS[name](), PAPER_TASKS[task]
    prior = {"q_min": paper.q_min, "q_max": paper.q_max} if "q_min" in settings_of(agent) else {}
    return with_settings(agent, prior | paper_hyperparameters(agent, task) | changes)


def candidates_by_agent(task: str) -> dict[str, Candidates]:
    """Twelve candidates for each agent, which vary how much it explores.

    WQL's prior was picked from the task's true values, so every baseline gets the prior's upper
    end too: as a range, as a temperature, or as the r_max for which it is r_max / (1 - discount).
    """
    paper = PAPER_TASKS[task]
    spec, q_max = paper.build().spec, paper.q_max
    true_r_max, informed = spec.reward_range[1], round(q_max * (1 - spec.discount), 9)

    def labelled(name: str, candidates: list[Hyperparameters]) -> dict[str, wq.Agent]:
        return {_label(values): paper_agent(name, task, **values) for values in candidates}

    def wql(name: str) -> Candidates:
        variants = {
            label: paper_agent(name, task, **variant) for label, variant in VARIANTS.items()
        }
        priors = labelled(name, [{"q_max": q_max * k} for k in (0.7, 0.85, 1.2, 1.5, 2, 4)])
        return Candidates(variants, {f"OX-OE, {label}": agent for label, agent in priors.items()})

    def baseline(
        name: str, authors: Hyperparameters, candidates: list[Hyperparameters]
    ) -> Candidates:
        label = _label(authors | paper_hyperparameters(paper_agent(name, task, **authors), task))
        return Candidates({label: paper_agent(name, task, **authors)}, labelled(name, candidates))

    dithering: list[Hyperparameters] = [{"exploration_power": power} for power in (0.1, 0.2, 0.4)]
    dithering += [
        {"double": double, "exploration": "cooling", "temperature": q_max * k}
        for double, factors in ((False, (0.03, 0.1, 0.3, 1, 3)), (True, (0.03, 0.3, 3)))
        for k in factors
    ]
    ensembles = [
        {"double": double, "q_max": q_max * k}
        for double in (False, True)
        for k in (0.15, 0.3, 0.5, 0.7, 1, 2)
        if (double, k) != (True, 1)
    ]
    delays = [{"m": m, "r_max": 0.7 * informed} for m in (1, 2, 5, 10, 17)]
    delays += [{"m": m, "r_max": informed} for m in (1, 2, 5, 10, 17, 50)]
    bonuses = [{"bonus": c, "r_max": true_r_max} for c in (0.01, 0.2, 1.5)]
    bonuses += [{"bonus": c, "r_max": informed} for c in (0.03, 0.1, 0.3, 1, 2, 3, 5, 10)]
    priors = [
        {"concentration": c, "reward_noise": noise}
        for c in (0.03, 0.1, 0.3, 1)
        for noise in (0.01, 0.1, 1)
    ]
    found = {
        "G-WQL": wql("wql"),
        "P-WQL": wql("pwql"),
        "BQL": baseline("bql", {"double": True, "q_max": q_max}, ensembles),
        "QL": baseline(
            "ql", {"double": True, "exploration": "boltzmann", "q_max": q_max}, dithering
        ),
        "Delayed-QL": baseline("delayed_ql", {"r_max": true_r_max}, delays),
        "MBIE-EB": baseline("mbie_eb", {"r_max": true_r_max}, bonuses),
    }
    # On taxi PSRL learns only with thousands of models a run, which would outlast all the rest.
    return found | ({} if task == "taxi" else {"PSRL": Candidates({}, labelled("psrl", priors))})


def is_slow(agent: wq.Agent, task: str) -> bool:
    is_costly = isinstance(agent, wq.MBIEEB) or getattr(agent, "estimator", "") == "posterior"
    return task == "taxi" and is_costly


def _label(values: Hyperparameters) -> str:
    return ", ".join(
        f"{name}={value:.7g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in sorted(values.items())
    )
