"""The exact evaluator of Blackjack, against a value on paper and against played hands."""

import gymnasium
import jax
import numpy as np
import pytest

from benchmarks.blackjack import Blackjack, dealer_scores, policy_value


def hits_below_17(observation):
    return observation[0] < 17


def test_the_optimum_and_a_dealers_hand():
    assert policy_value(None) == pytest.approx(-0.043, abs=5e-4)
    # From a hard 16, the cards 1 to 5 give 17 to 21, and the other 8 of 13 bust.
    np.testing.assert_allclose(13 * dealer_scores(16, False)[[0, *range(17, 22)]], [8, *[1] * 5])


def test_gymnasiums_hands_earn_the_exact_value():
    with gymnasium.make("Blackjack-v1") as env:
        observation, rewards = env.reset(seed=0)[0], []
        while len(rewards) < 2_500:
            observation, reward, terminated, *_ = env.step(int(hits_below_17(observation)))
            if terminated:
                observation, rewards = env.reset()[0], [*rewards, reward]
    # Three standard errors.
    assert np.mean(rewards) == pytest.approx(policy_value(hits_below_17), abs=0.06)


def test_the_simulators_hands_earn_the_exact_value():
    def play(key):
        def step(carry):
            key, state, observation, *_ = carry
            key, own = jax.random.split(key)
            return key, *game.step(own, state, 1 * hits_below_17(observation))

        first, key = jax.random.split(key)
        return jax.lax.while_loop(lambda x: ~x[-1], step, (key, *game.reset(first), 0, False))[-2]

    game = Blackjack()
    rewards = jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(0), 40_000))
    assert rewards.mean() == pytest.approx(policy_value(hits_below_17), abs=0.015)
