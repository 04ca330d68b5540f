"""The copy of the frames that an accelerator keeps. On a CPU, the tests turn it on."""

import weakref

import jax
import numpy as np
import pytest

import wqljax as wq
from tests.deep.atari.test_frame_replay import Feeder, rows
from tests.deep.atari.toy import table_agent
from wqljax.deep import device_frames
from wqljax.deep.device_frames import DeviceFrames


@pytest.mark.backend
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("steps_between_reads", [1, 3, 20])
def test_it_gives_the_frames_that_were_played(zeros, steps_between_reads, monkeypatch):
    """After 20 steps every ring has wrapped around, and its frames take several copies."""
    monkeypatch.setattr(device_frames, "_MOST_FRAMES_PER_COPY", 8)
    feeder, random = Feeder(12, 3, zeros, ending=0.3), np.random.default_rng(0)
    replay, copy = feeder.replay, DeviceFrames(feeder.replay)
    for _ in range(12):
        for _ in range(steps_between_reads):
            feeder.step()
        slots = replay.draw(random, (400,))
        sampled = set(rows(jax.device_get(replay.read(*slots, frames_at=copy.frames_at))))
        assert feeder.newest(5) <= sampled <= feeder.newest(9)
        longer = replay.read(*slots, 3, frames_at=copy.frames_at).frames
        np.testing.assert_array_equal(longer, replay.read(*slots, 3).frames)


def test_a_training_and_its_resume_are_the_same_wherever_the_frames_are(toy, tmp_path, monkeypatch):
    reads, frames_at = [], DeviceFrames.frames_at
    monkeypatch.setattr(DeviceFrames, "frames_at", lambda *x: reads.append(x) or frames_at(*x))

    def losses(name, free_bytes):
        monkeypatch.setattr(device_frames, "on_cpu", lambda: free_bytes is None)
        monkeypatch.setattr(device_frames, "free_device_memory", lambda: free_bytes)
        options = {"num_envs": 4, "eval_episodes": 0, "epoch_steps": 48, "keep_replay": True}
        for steps in (48, 96):
            _, results = wq.deep.atari.train(
                table_agent(n_step=3), toy, steps=steps, checkpoint=tmp_path / name, **options
            )
        return results.loss.values.tolist()

    # Four rings of 10 + 5 frames of 84 × 84 bytes, in three quarters of the free memory.
    on_host, enough = losses("cpu", None), 4 * 15 * 84 * 84 * 4 // 3
    with pytest.warns(UserWarning, match="frames take 0.4 MB.* They stay on the host"):
        assert losses("too little", enough - 4) == on_host
    assert not reads
    assert losses("enough", enough) == on_host
    assert reads


def test_a_run_frees_its_frames_before_the_next_one_needs_the_memory(toy, monkeypatch):
    copies, others_alive, construct = weakref.WeakSet(), [], DeviceFrames.__init__

    def watched(self, replay):
        others_alive.append(len(copies))
        copies.add(self)
        construct(self, replay)

    monkeypatch.setattr(DeviceFrames, "__init__", watched)
    monkeypatch.setattr(device_frames, "on_cpu", lambda: False)
    options = {"steps": 48, "num_envs": 4, "eval_episodes": 0}
    wq.deep.atari.train(table_agent(n_step=3), toy, seeds=3, **options)
    assert others_alive == [0, 0, 0]
