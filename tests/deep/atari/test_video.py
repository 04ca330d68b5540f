"""On the real emulators."""

import av
import jax
import numpy as np
import pytest

import wqljax as wq
from tests.deep.atari.toy import Clock
from wqljax.deep import host_run
from wqljax.deep.atari import video
from wqljax.deep.envs.atari import open_emulators

atari = wq.deep.atari


def untrained(agent, game):
    return wq.deep.Policy(agent=agent, state=host_run.initial_state(agent, game.spec, np.uint32(0)))


@pytest.mark.parametrize("emulator", ["envpool", "ale"])
def test_the_colour_screens_show_the_game_that_the_agent_played(emulator):
    game = atari.Game("Asterix", emulator=emulator, sticky=0.25)
    actions = np.random.default_rng(0).integers(9, size=150)
    *_, screen = video.replay_in_colour(game, actions, np.random.default_rng(1))
    grey = jax.image.resize(screen @ np.array([0.299, 0.587, 0.114]), (84, 84), "linear")

    def likeness(seed):
        with open_emulators(game, 1, np.random.default_rng(seed)) as emulators:
            emulators.reset()
            for action in actions[:-1]:
                emulators.send(action[None])
                frame = emulators.receive().observation[0, -1]
        return np.corrcoef(frame.ravel(), np.ravel(grey))[0, 1]

    assert likeness(1) > 0.98 > likeness(2)


@pytest.mark.parametrize(
    ("agent", "name"), [(wq.deep.PDQN, "a: b.MP4"), (wq.deep.GaussianDQN, "new/a.gif")]
)
def test_a_video_has_fifteen_pictures_a_second_until_the_game_ends(agent, name, tmp_path):
    game = atari.Game("Asterix", emulator="ale", max_steps=20)
    policy = untrained(agent(torso=Clock()), game)
    for seconds, expected in ((1, range(15, 16)), (60, range(16, 21))):
        atari.record_video(policy, game, tmp_path / name, seconds=seconds)
        with (tmp_path / name).open("rb") as file, av.open(file) as container:
            pictures = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        assert len(pictures) in expected
    red, _, blue = np.moveaxis(pictures[-1][60:420, 480:].astype(int), -1, 0)
    # One action's dots are orange, and eight actions' are blue.
    assert (blue - red > 100).sum() / (red - blue > 100).sum() == pytest.approx(8, rel=0.3)
    assert pictures[-1][40:460, 20:340].mean() < 100
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]
    with pytest.raises(ValueError, match=r"video format '\.avi'.*\.mp4"):
        atari.record_video(policy, game, tmp_path / "a.avi")
