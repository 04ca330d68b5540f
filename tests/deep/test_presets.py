"""Presets for environments that are not gymnax ids. Nothing is compiled."""

import gymnasium
import gymnax
import pytest

import wqljax as wq
from examples.rnd import RND
from tests.deep.probes import PROBE
from wqljax.deep.preset_agents import agent_like
from wqljax.deep.training import plan_training

deep = wq.deep


@pytest.mark.parametrize(
    ("env", "params", "name"),
    [
        ("Taxi-v4", None, "Taxi-v4"),
        ("gymnasium:FrozenLake-v1", {"map_name": "8x8"}, "FrozenLake-v1"),
        (gymnasium.make("Blackjack-v1"), None, "Blackjack-v1"),
        (lambda: gymnasium.make_vec("Taxi-v4", 4), None, "Taxi-v4"),
        (PROBE, None, "Probe"),
        (lambda key: PROBE, None, "Probe"),
        (gymnax.make("Catch-bsuite"), None, "Catch-bsuite"),
    ],
)
def test_any_environment_gets_the_untuned_hyperparameters_and_a_note(env, params, name):
    chosen = deep.preset(env, params)
    assert chosen.agents == deep.preset("Catch").agents
    assert chosen.note.startswith(f"{name} has no preset")
    training = plan_training(chosen.agents, chosen.env, chosen.env_params, **chosen.options)
    assert (list(training.tasks), training.steps) == ([name], 100_000)
    assert not params or training.tasks[name].spec.observation_shape == (64,)


def test_an_id_of_both_libraries_is_gymnaxs_unless_it_says_otherwise():
    assert type(deep.preset("CartPole-v1").env).__module__.startswith("gymnax")
    chosen = deep.preset("gymnasium:MountainCar-v0")
    assert chosen.env == "gymnasium:MountainCar-v0"
    assert chosen.agents == deep.preset("MountainCar").agents
    assert "tuned on gymnax's MountainCar-v0" in chosen.note


def test_a_finite_task_gives_its_discount_and_the_range_of_its_values():
    # Rewards from 0 to 10, for ever: 10 / (1 - 0.9).
    agents = deep.preset(wq.mdps.chain(discount=0.9)).agents
    assert {agent.discount for agent in agents.values()} == {0.9}
    assert (agents["pdqn"].q_min, agents["gdqn"].q_max) == (0, pytest.approx(100))


def test_a_users_class_inherits_the_presets_hyperparameters_but_keeps_its_own_defaults():
    @wq.frozen
    class Patient(RND):
        target_period: int = 7

    @wq.frozen
    class Plain(deep.DeepAgent):
        pass

    agents = deep.preset("CartPole").agents
    patient, plain = agent_like(agents, Patient), agent_like(agents, Plain)
    assert (patient.q_max, patient.epsilon, patient.target_period) == (100, 0, 7)
    assert (plain.epsilon, plain.target_period) == (agents["ddqn"].epsilon, 50)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Taxi-v4", {"sticky": 0.1}, "sticky is only for a gymnax id"),
        ("Taxy-v4", {}, "did you mean 'Taxi-v4'"),
        ("gymnax:Taxi-v4", {}, "unknown gymnax environment"),
        ("gymnasium:Pendulum-v1", {}, "need discrete actions"),
    ],
)
def test_a_mistake_is_named(env, options, message):
    with pytest.raises(ValueError, match=message):
        deep.preset(env, **options)
