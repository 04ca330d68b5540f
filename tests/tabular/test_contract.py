"""One suite for every built-in agent."""

import dataclasses

import pytest

import wqljax as wq
from tests.support import FORMS
from wqljax.cli import main
from wqljax.registry import TABULAR_AGENTS
from wqljax.tabular.agents.base import BuiltInAgent

EVERY_AGENT = {"-".join(form.values()): wq.WQL(**form) for form in FORMS}
EVERY_AGENT |= {
    name: make() for name, make in TABULAR_AGENTS.items() if name not in ("wql", "pwql")
}
EVERY_AGENT |= {"cooling_ql": wq.QLearning(exploration="cooling"), "td": wq.WassersteinTD()}
KINDS = sorted({type(agent) for agent in EVERY_AGENT.values()}, key=str)


@pytest.mark.parametrize("name", EVERY_AGENT)
def test_it_keeps_the_contract(name):
    assert wq.testing.check_agent(EVERY_AGENT[name]) is None


def test_no_agent_is_left_out_of_this_suite_or_the_help():
    exported = [getattr(wq, name) for name in wq.__all__]
    classes = [kind for kind in exported if isinstance(kind, type)]
    assert {kind for kind in classes if issubclass(kind, BuiltInAgent)} == set(KINDS)
    assert set(TABULAR_AGENTS) <= set(main._AGENT_HELP.replace(",", "").split())


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("value", ["many", float("nan"), [1, 2]])
def test_a_bad_value_of_any_setting_is_refused_by_name(kind, value):
    for field in dataclasses.fields(kind):
        with pytest.raises((ValueError, TypeError), match=field.name):
            kind(**{field.name: value}).validate(wq.mdps.chain().spec)


@pytest.mark.parametrize(
    ("kind", "settings"),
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
def test_a_setting_of_another_form_is_refused_by_name(kind, settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} does not belong"):
        kind(**settings)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_setting_of_another_agent_is_refused_by_name(kind):
    foreign = "m" if kind is wq.WQL else "estimator"
    with pytest.raises(TypeError, match=f"'{foreign}'"):
        kind(**{foreign: 1})
    with pytest.raises(ValueError, match=f"unknown {kind.__name__} setting '{foreign}'"):
        wq.sweep(kind(), wq.mdps.chain(), steps=1_000, grid={foreign: [1]})
