import dataclasses

import jax
import numpy as np
import pytest

import wqljax as wq
from tests.deep.atari.toy import Toy, stacks_at, table_agent
from wqljax.deep import status
from wqljax.experiments import resources

atari = wq.deep.atari


def values(agent, state, times):
    policy = wq.deep.Policy(agent=agent, state=jax.tree.map(lambda x: x[0], state))
    return np.array([policy.posteriors(np.moveaxis(x, 0, -1)).mean for x in stacks_at(times)])


def test_rewards_are_clipped_a_lost_life_is_terminal_and_scores_are_raw(toy):
    agent = table_agent()
    state, results = atari.train(
        agent, toy, steps=2_400, epoch_steps=1_200, num_envs=4, eval_epsilon=0
    )
    # With discount 1/2, counted back from the lost life and from the game's end.
    best = np.array([1.5, 1, 1.875, 1.75, 1.5, 1])
    np.testing.assert_allclose(values(agent, state, range(6)), np.c_[best - 1, best], atol=0.01)
    assert results.greedy_return.values.tolist() == [[30, 30]]
    assert results.episodes.values.tolist() == [[200, 200]]
    # Random play makes 15 ± 6.1 a game.
    np.testing.assert_allclose(results.online_return, 15, atol=1.5)
    assert results.uniform_return == pytest.approx(15, abs=6)
    assert results.step.values.tolist() == [1_200, 2_400]
    assert results.frame.values.tolist() == [4_800, 9_600]
    axes = wq.plot_curves(results).axes[0]
    assert (axes.get_xlabel(), axes.lines[0].get_xdata().tolist()) == ("frames", [4_800, 9_600])


def test_a_game_that_is_cut_off_bootstraps_from_its_true_last_frame(toy):
    """No step leaves time 3, so its value stays 7. The next game's first frame is worth 1.5."""

    @wq.frozen
    class Knowing(wq.deep.DoubleDQN):
        def outputs(self, params, state, observations):
            is_last = observations[:, 0, 0, -1, None, None] == 3
            return 7 * is_last + ~is_last * super().outputs(params, state, observations)

    agent = Knowing(**vars(table_agent()))
    short = dataclasses.replace(toy, max_steps=3)
    state, _ = atari.train(agent, short, steps=1_200, num_envs=4, eval_episodes=0)
    np.testing.assert_allclose(values(agent, state, range(3))[:, 1], [1.5, 1, 4.5], atol=0.01)


@pytest.mark.parametrize("num_envs", [1, 3, 4, 20])
def test_updates_follow_steps_however_many_emulators_there_are(toy, num_envs):
    agent = table_agent(steps_per_update=4, learning_starts=20)
    state, _ = atari.train(
        agent, toy, steps=120, epoch_steps=40, num_envs=num_envs, eval_episodes=0
    )
    assert state.updates == (120 - 20) / 4


def test_a_run_depends_on_its_seed_and_settings_and_not_on_saves_or_neighbours(toy, tmp_path):
    options = {"steps": 48, "num_envs": 4, "eval_episodes": 3}
    grid = {"learning_rate": [0.1, 0.5]}
    state, many = atari.train(table_agent(), toy, seeds=2, grid=grid, **options)
    _, one = atari.train(
        table_agent(), toy, seeds=[1], checkpoint=tmp_path, checkpoint_seconds=0, **options
    )
    assert many.loss.dims == ("learning_rate", "seed", "epoch")
    assert state.updates.shape == (2, 2)
    assert len(np.unique(many.loss)) == 4
    for name in ("loss", "online_return", "greedy_return"):
        assert many[name][1, 1] == one[name][0]


def test_epsilon_falls_with_the_steps_of_all_emulators(toy):
    agent = table_agent(epsilon=wq.schedules.Linear(start=1, end=0, steps=1_200))
    _, results = atari.train(agent, toy, steps=2_400, epoch_steps=1_200, num_envs=4)
    # Half of the first epoch's actions are random, and half of those go unpaid.
    assert results.online_return[0, 0] == pytest.approx(22.5, abs=1.5)
    assert results.online_return[0, 1] == 30


def test_each_life_follows_one_head_and_draws_it_afresh(toy, monkeypatch):
    @wq.frozen
    class Split(wq.deep.BootstrappedDQN):
        def outputs(self, params, state, observations):
            """Head 0 prefers action 0, and head 1 action 1."""
            return np.eye(2) + 0 * super().outputs(params, state, observations)

    sent, send = [], Toy.send
    monkeypatch.setattr(Toy, "send", lambda self, x: (sent.append(x), send(self, x)))
    agent = Split(**vars(table_agent(epsilon=0.0)), num_heads=2)
    atari.train(agent, toy, steps=2_400, num_envs=4, eval_episodes=0)
    games = np.reshape(sent, (100, 6, 4))
    first, second = games[:, 0], games[:, 2]
    assert (games[:, :2] == first[:, None]).all()
    assert (games[:, 2:] == second[:, None]).all()
    for one, other in ((first, second), (second[:-1], first[1:]), (first[:, 1:], first[:, :-1])):
        assert (one == other).mean() == pytest.approx(0.5, abs=0.1)


def test_a_nan_is_reported_and_spoils_no_other_run(toy):
    with pytest.warns(UserWarning, match=r"learning_rate=1e\+30.*seed=0.*step"):
        _, results = atari.train(
            table_agent(),
            toy,
            steps=48,
            epoch_steps=24,
            num_envs=4,
            grid={"learning_rate": [1e30, 0.5]},
        )
    assert 8 < results.nan_step[0, 0] <= 24
    assert results.greedy_return.isnull().values.tolist() == [[[True, True]], [[False, False]]]


def test_progress_shows_the_pace_the_time_left_the_score_and_the_posterior_std(
    toy, capsys, monkeypatch
):
    monkeypatch.setattr(status, "_SECONDS_IN_A_LOG", 1e-9)
    atari.train(table_agent(), toy, steps=48, num_envs=4, progress=True)
    lines = capsys.readouterr().err.splitlines()
    assert "16 of 192 frames" in lines[0]
    assert "filling the replay, score n/a" in lines[0]
    assert all(part in lines[-3] for part in ("192 of 192 frames", "frames/s", "0:00:00 left"))
    assert lines[-1].startswith("seed=0: epoch 1 of 1, 192 frames: evaluation")


def test_a_replay_that_does_not_fit_is_refused_before_anything_is_written(
    toy, tmp_path, monkeypatch
):
    def train():
        agent = table_agent(replay_capacity=10**6)
        atari.train(agent, toy, steps=10**7, checkpoint=tmp_path / "run")

    monkeypatch.setattr(resources, "free_host_memory", lambda: 7 * 10**9)
    with pytest.raises(MemoryError, match=r"takes 7\.1 GB.*7\.0 GB is free.*replay_capacity"):
        train()
    monkeypatch.setattr(resources, "free_host_memory", lambda: 16 * 10**9)
    usage = resources.shutil.disk_usage(tmp_path)._replace(free=8 * 10**9)
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=r"need 8\.5 GB of disk.*room for 8\.0 GB"):
        train()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epoch_steps": 7}, r"192 frames \(48 steps\) do not fill whole epochs of 28 frames"),
        ({"epoch_steps": 2, "num_envs": 4}, "shorter than num_envs"),
        ({"num_envs": 5_000}, "num_envs"),
        ({"seeds": 1_001}, "the limit is 1,000"),
        ({"eval_episodes": 0, "eval_steps": 5}, "eval_steps needs eval_episodes"),
        ({"grid": {"encoding": ["binary"]}}, "must be 'raw'"),
    ],
)
def test_a_mistake_is_named(toy, changes, message):
    with pytest.raises(ValueError, match=message):
        atari.train(table_agent(), toy, steps=48, **changes)
    with pytest.raises(TypeError, match="expected a game"):
        atari.train(table_agent(), "Toy-v5", steps=48)
