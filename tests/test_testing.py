import random

import jax.numpy as jnp
import pytest

import wqljax as wq
from examples.q_learning import QLearning


def test_an_agent_from_outside_the_package_keeps_the_contract():
    assert wq.testing.check_agent(QLearning()) is None


class IgnoresTheMask(QLearning):
    def act(self, key, state, observation, mask=None):
        return super().act(key, state, observation)


class BootstrapsPastTheEnd(QLearning):
    def update(self, key, state, transition):
        return super().update(key, state, transition._replace(terminated=False))


class StopsAtTheTimeLimit(QLearning):
    def update(self, key, state, transition):
        ended = transition.terminated | transition.truncated
        return super().update(key, state, transition._replace(terminated=ended))


class UsesPythonsRandom(QLearning):
    def update(self, key, state, transition):
        return super().update(key, state, transition._replace(reward=random.random()))


class Diverges(QLearning):
    def q_values(self, state):
        return state.q * jnp.inf


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (object(), "it lacks init, act, update, q_values"),
        (IgnoresTheMask(), "it ignored the mask"),
        (BootstrapsPastTheEnd(), "bootstrap from a terminal state"),
        (StopsAtTheTimeLimit(), "treats truncated as terminated"),
        (wq.WQL(q_min=1e6), "hyperparameters fit the task; pass mdp="),
        (UsesPythonsRandom(), "the methods are pure"),
        (Diverges(), "q_values are finite"),
    ],
)
def test_a_broken_rule_is_named(agent, message):
    with pytest.raises(AssertionError, match=message):
        wq.testing.check_agent(agent)
