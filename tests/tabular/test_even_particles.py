"""Particle WQL needs to store only the lowest and the highest of evenly spaced particles."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wqljax as wq
from tests.tabular.experience import KEY, SPEC


def transitions(count=150):
    random = np.random.default_rng(0)
    state, reached = random.integers(0, 4, (2, count))
    ends = random.random(count) < 0.1
    reward = np.float32(random.uniform(-1, 2, count))
    return wq.Transition(state, random.integers(0, 3, count), reward, reached, ends, ends & False)


@jax.jit
def learned(agent):
    """The agent's last state, its posteriors and their means, and its action in each state."""

    def learn(state, transition):
        return agent.update(KEY, state, transition), None

    state = jax.lax.scan(learn, agent.init(KEY, SPEC), transitions())[0]
    actions = jax.lax.map(lambda at: agent.act(KEY, state, at), np.arange(4))
    return state, agent.posteriors(state), agent.q_values(state), actions


@pytest.mark.parametrize(
    ("estimator", "count"),
    [("optimistic", 3), ("optimistic", 20), ("optimistic", 1_000), ("mean", 20), ("posterior", 20)],
)
def test_two_ends_learn_and_act_as_every_particle_does(estimator, count):
    shared = {"family": "particles", "estimator": estimator, "num_particles": count}
    packed = wq.WQL(q_min=-3, q_max=16, **shared)
    # An explicit prior may have any shape, so all of its particles are stored.
    listed = wq.WQL(prior=wq.Particles(np.linspace(-3, 16, count)), **shared)
    ends, q, means, actions = learned(packed)
    particles, expected_q, expected_means, expected_actions = learned(listed)
    assert (ends.table.numbers.shape[-1], particles.table.numbers.shape[-1]) == (2, count)

    assert type(q) is wq.Particles
    assert_allclose(q.values, expected_q.values, atol=2e-5)
    assert_allclose(means, expected_means, atol=2e-5)
    assert_array_equal(actions, expected_actions)
