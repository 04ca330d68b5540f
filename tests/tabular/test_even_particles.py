"""Two numbers a pair hold particle WQL exactly, for any number of particles."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import wqljax as wq

SPEC = wq.TaskSpec(num_states=4, num_actions=3, discount=0.9, reward_range=(-1, 2))
KEY = jax.random.key(0)


def transitions(count=150):
    random = np.random.default_rng(0)
    state, reached = random.integers(0, 4, (2, count))
    ends = random.random(count) < 0.1
    reward = np.float32(random.uniform(-1, 2, count))
    return wq.Transition(state, random.integers(0, 3, count), reward, reached, ends, ends & False)


def learned(agent):
    def learn(state, transition):
        return agent.update(KEY, state, transition), None

    return jax.lax.scan(learn, agent.init(KEY, SPEC), transitions())[0]


@pytest.mark.parametrize(
    ("estimator", "count"),
    [("optimistic", 3), ("optimistic", 20), ("optimistic", 1_000), ("mean", 20), ("posterior", 20)],
)
def test_two_ends_learn_and_act_as_every_particle_does(estimator, count):
    settings = {"family": "particles", "estimator": estimator, "num_particles": count}
    packed = wq.WQL(q_min=-3, q_max=16, **settings)
    # An explicit prior may have any shape, so all of its particles are stored.
    listed = wq.WQL(prior=wq.Particles(np.linspace(-3, 16, count)), **settings)
    ends, particles = learned(packed), learned(listed)
    assert (ends.table.numbers.shape[-1], particles.table.numbers.shape[-1]) == (2, count)

    assert type(packed.posteriors(ends)) is wq.Particles
    assert_allclose(packed.posteriors(ends).values, listed.posteriors(particles).values, atol=2e-5)
    assert_allclose(packed.q_values(ends), listed.q_values(particles), atol=2e-5)
    for at in range(4):
        assert packed.act(KEY, ends, at) == listed.act(KEY, particles, at)
