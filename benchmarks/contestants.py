"""The agents of the benchmarks, and the settings among which each is tuned."""

from typing import Any, NamedTuple

import wqljax as wq
from wqljax.experiments.grid import settings_of, with_settings
from wqljax.mdps.tasks.paper import PAPER_TASKS
from wqljax.registry import TABULAR_AGENTS
from wqljax.tabular.agents.base import paper_settings

Settings = dict[str, Any]

# The paper's names for WQL's exploration and estimator. The first two are the coherent forms.
FORMS = {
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


class Contestant(NamedTuple):
    """An agent's candidates by label: those that the paper ran, and those that we add."""

    published: dict[str, wq.Agent]
    added: dict[str, wq.Agent]


def paper_agent(name: str, task: str, **changes: Any) -> wq.Agent:
    """The agent of that command-line name, with the paper's prior and settings for `task`."""
    agent, paper = TABULAR_AGENTS[name](), PAPER_TASKS[task]
    prior = {"q_min": paper.q_min, "q_max": paper.q_max} if "q_min" in settings_of(agent) else {}
    return with_settings(agent, prior | paper_settings(agent, task) | changes)


def contestants(task: str) -> dict[str, Contestant]:
    """Twelve candidates for each agent, which vary how much it explores.

    WQL's prior was picked from the task's true values, so every rival is told its top too: as a
    range, a temperature, or the r_max whose r_max / (1 - discount) it is.
    """
    paper = PAPER_TASKS[task]
    spec, top = paper.build().spec, paper.q_max
    true_r_max, informed = spec.reward_range[1], round(top * (1 - spec.discount), 9)

    def labelled(name: str, candidates: list[Settings]) -> dict[str, wq.Agent]:
        return {_label(settings): paper_agent(name, task, **settings) for settings in candidates}

    def wql(name: str) -> Contestant:
        forms = {label: paper_agent(name, task, **form) for label, form in FORMS.items()}
        priors = labelled(name, [{"q_max": top * k} for k in (0.7, 0.85, 1.2, 1.5, 2, 4)])
        return Contestant(forms, {f"OX-OE, {label}": agent for label, agent in priors.items()})

    def rival(name: str, authors: Settings, candidates: list[Settings]) -> Contestant:
        label = _label(authors | paper_settings(paper_agent(name, task, **authors), task))
        return Contestant({label: paper_agent(name, task, **authors)}, labelled(name, candidates))

    dithering: list[Settings] = [{"exploration_power": power} for power in (0.1, 0.2, 0.4)]
    dithering += [
        {"double": double, "exploration": "cooling", "temperature": top * k}
        for double, factors in ((False, (0.03, 0.1, 0.3, 1, 3)), (True, (0.03, 0.3, 3)))
        for k in factors
    ]
    ensembles = [
        {"double": double, "q_max": top * k}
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
        "BQL": rival("bql", {"double": True, "q_max": top}, ensembles),
        "QL": rival("ql", {"double": True, "exploration": "boltzmann", "q_max": top}, dithering),
        "Delayed-QL": rival("delayed_ql", {"r_max": true_r_max}, delays),
        "MBIE-EB": rival("mbie_eb", {"r_max": true_r_max}, bonuses),
    }
    # On taxi PSRL learns only with thousands of models a run, which would outlast all the rest.
    return found | ({} if task == "taxi" else {"PSRL": Contestant({}, labelled("psrl", priors))})


def is_slow(agent: wq.Agent, task: str) -> bool:
    is_costly = isinstance(agent, wq.MBIEEB) or getattr(agent, "estimator", "") == "posterior"
    return task == "taxi" and is_costly


def _label(settings: Settings) -> str:
    return ", ".join(
        f"{name}={value:.7g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in sorted(settings.items())
    )
