import dataclasses

import jax
import numpy as np
import pytest

import wqljax as wq
from tests.deep.atari.toy import Toy, table_agent
from wqljax.deep import host_loop, host_run
from wqljax.deep.envs import make_task
from wqljax.deep.envs.atari import EMULATORS


def always_paid(stacks, masks):
    return np.ones(len(stacks), int)


@pytest.mark.parametrize("episodes", [1, 10, 33, 100])
def test_it_plays_as_many_whole_games_as_asked(toy, episodes):
    scores = host_loop.play(make_task(toy), always_paid, np.random.default_rng(0), episodes)
    assert scores.tolist() == [30] * episodes


def test_short_games_are_not_favoured_and_a_number_of_steps_ends_on_whole_games(toy, monkeypatch):
    class Uneven(Toy):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.max_steps = np.array([1, 5])

    monkeypatch.setitem(EMULATORS, "toy", Uneven)
    random = np.random.default_rng(0)
    assert host_loop.play(make_task(toy), always_paid, random, 2).tolist() == [5, 25]
    # 14 steps are 7 for each: seven short games, and two long ones.
    assert (
        sorted(host_loop.play(make_task(toy), always_paid, random, 2, steps=14))
        == [5] * 7 + [25] * 2
    )


def test_epsilon_and_seed_and_a_broken_or_foreign_policy(toy):
    agent = table_agent()
    state = host_run.initial_state(agent, toy.spec, np.uint32(0))

    def scores(bias, game=toy, **how):
        params = {"output": state.params["output"] | {"bias": np.float32([[0, bias]])}}
        policy = wq.deep.Policy(agent=agent, state=dataclasses.replace(state, params=params))
        return wq.deep.atari.evaluate(jax.device_put(policy), game, **how)

    assert scores(100, epsilon=0).tolist() == [30] * 10
    # One action in 40 goes unpaid.
    assert scores(100, episodes=640).mean() == pytest.approx(29.25, abs=0.25)
    assert scores(100, epsilon=1).tolist() == scores(100, epsilon=1).tolist()
    assert scores(100, epsilon=1).tolist() != scores(100, epsilon=1, seed=1).tolist()
    assert np.isnan(scores(np.nan)).all()
    with pytest.raises(ValueError, match=r"2 actions, and Pong-v5 has .* and 6"):
        scores(100, wq.deep.atari.Game("Pong", emulator="ale"))
