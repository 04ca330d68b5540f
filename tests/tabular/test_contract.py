"""The tests that every built-in agent must pass. The registry lists the agents."""

import contextlib
import dataclasses
import hashlib
import re

import numpy as np
import pytest

import wqljax as wq
from tests.support import VARIANTS, random_task
from wqljax.cli import main
from wqljax.registry import TABULAR_AGENTS
from wqljax.tabular.agents.base import BuiltInAgent

EVERY_AGENT = {"-".join(form.values()): wq.WQL(**form) for form in VARIANTS}
EVERY_AGENT |= {
    name: make() for name, make in TABULAR_AGENTS.items() if name not in ("wql", "pwql")
}
EVERY_AGENT |= {"cooling_ql": wq.QLearning(exploration="cooling"), "td": wq.WassersteinTD()}
KINDS = sorted({type(agent) for agent in EVERY_AGENT.values()}, key=str)
TASK = random_task()

# The results of commit f17e3b3. Kernels round alike on every CPU, so a new digest means that old
# experiments no longer repeat. An agent that was added later needs no entry.
DIGESTS = {
    "gaussian-optimistic-mean": "55f4d2995cb5f69f",
    "gaussian-optimistic-optimistic": "e89693b8302126c3",
    "gaussian-optimistic-posterior": "104c27b86cbd46b3",
    "gaussian-posterior-mean": "c86db0c254d56fea",
    "gaussian-posterior-optimistic": "a68837689fa7eab1",
    "gaussian-posterior-posterior": "782e9d44553ba885",
    "particles-optimistic-mean": "f54f17d17fa3d1f4",
    "particles-optimistic-optimistic": "9fa0debb6ad748a9",
    "particles-optimistic-posterior": "155a702f341c6bec",
    "particles-posterior-mean": "a0608062b46c8b79",
    "particles-posterior-optimistic": "1af1a29493b53c79",
    "particles-posterior-posterior": "597ebd34b3ad5fb6",
    "mwql": "6cd921dba7b4430b",
    "planning_wql": "7f864588b4f2a886",
    "sarsa": "5fa3e2789d40cd87",
    "expected_sarsa": "e89693b8302126c3",
    "ql": "0da52a63c033600e",
    "double_ql": "fbe03758c9f4386f",
    "boltzmann_ql": "d990c6267d10686d",
    "double_boltzmann_ql": "557913653dc5fe43",
    "bql": "2dfbcd8a868d3e02",
    "single_bql": "100196d6ce0b0436",
    "delayed_ql": "f35bf7d5f38ff4b4",
    "mbie_eb": "252402a3966e2c3a",
    "psrl": "c0823effde97fcb6",
    "cooling_ql": "7bbcfb8f6f225c40",
    "td": "d426125ad0172598",
}


def digest(agent):
    """Regret is left out, since it depends on how the machine's BLAS rounds the exact solution."""
    options = {"steps": 2_000, "epoch_steps": 500, "seeds": 4, "posteriors": True}
    results = wq.sweep(agent, TASK, engine="kernel", **options)
    names = sorted({"online_return", "episodes", "q_mean", "q_std", "q_particles"} & set(results))
    text = repr([np.asarray(results[name]).tolist() for name in names])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", EVERY_AGENT)
def test_it_keeps_the_contract(name):
    assert wq.testing.check_agent(EVERY_AGENT[name], TASK) is None


@pytest.mark.parametrize("name", DIGESTS)
def test_its_results_have_the_recorded_bits(name):
    assert digest(EVERY_AGENT[name]) == DIGESTS[name]


def test_no_agent_is_left_out_of_this_suite_or_the_help(capsys):
    exported = [getattr(wq, name) for name in wq.__all__]
    classes = [kind for kind in exported if isinstance(kind, type)]
    built_in = {kind for kind in classes if issubclass(kind, BuiltInAgent)}
    assert {type(EVERY_AGENT[name]) for name in DIGESTS} <= built_in <= set(KINDS)
    with contextlib.suppress(SystemExit):
        main.main(["run", "--help"])
    assert set(TABULAR_AGENTS) <= set(re.findall(r"\w+", capsys.readouterr().out))


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("value", ["many", float("nan"), [1, 2]])
def test_a_bad_value_of_any_hyperparameter_is_refused_by_name(kind, value):
    for field in dataclasses.fields(kind):
        with pytest.raises((ValueError, TypeError), match=field.name):
            kind(**{field.name: value}).validate(wq.mdps.chain().spec)


@pytest.mark.parametrize(
    ("kind", "hyperparameters"),
    [
        (wq.QLearning, {"temperature": 1}),
        (wq.QLearning, {"q_max": 1}),
        (wq.QLearning, {"epsilon": 0.1, "exploration": "boltzmann"}),
        (wq.QLearning, {"exploration_power": 0.3, "epsilon": 0.1}),
        (wq.BootstrappedQ, {"learning_probability": 0.5}),
        (wq.WassersteinSARSA, {"num_particles": 5}),
        (wq.WassersteinExpectedSARSA, {"delta": 0.3, "exploration": "posterior"}),
        (wq.WassersteinTD, {"num_particles": 5}),
    ],
)
def test_a_hyperparameter_of_another_variant_is_refused_by_name(kind, hyperparameters):
    with pytest.raises(ValueError, match=f"^{next(iter(hyperparameters))} does not belong"):
        kind(**hyperparameters)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_hyperparameter_of_another_agent_is_refused_by_name(kind):
    foreign = "m" if kind is wq.WQL else "estimator"
    with pytest.raises(TypeError, match=f"'{foreign}'"):
        kind(**{foreign: 1})
    with pytest.raises(ValueError, match=f"unknown {kind.__name__} hyperparameter '{foreign}'"):
        wq.sweep(kind(), wq.mdps.chain(), steps=1_000, grid={foreign: [1]})
