import collections

import numpy as np
import pytest
from scipy import stats

from wqljax.deep.atari import replay_files
from wqljax.deep.replay.host import SLOT, FrameReplay, ring_length


def pictures(numbers):
    """Frames that carry a number in their first four pixels."""
    frames = np.zeros((len(numbers), 84, 84), np.uint8)
    frames[:, 0, :4] = np.asarray(numbers, "<u4")[:, None].view(np.uint8)
    return frames


def numbers_of(frames):
    return frames[..., 0, :4].copy().view("<u4")[..., 0]


class Feeder:
    """Plays games of random length into a replay, and keeps each transition whole in a list."""

    def __init__(self, capacity, num_envs, zeros, ending):
        self.replay, self.zeros, self.ending = FrameReplay(capacity, num_envs, zeros), zeros, ending
        self.random, self.drawn = np.random.default_rng(capacity), 0
        self.stacks, self.history = [None] * num_envs, [[] for _ in range(num_envs)]
        self.begin(np.arange(num_envs))

    def fresh(self, count):
        self.drawn += count
        return list(range(self.drawn - count + 1, self.drawn + 1))

    def begin(self, envs):
        firsts = self.fresh(len(envs))
        self.replay.begin_games(envs, pictures(firsts))
        for env, first in zip(envs, firsts, strict=True):
            self.stacks[env] = [0 if self.zeros else first] * 3 + [first]
            self.history[env].append(None)

    def step(self):
        count = len(self.stacks)
        arrivals, (action, reward, ends) = (
            self.fresh(count),
            self.random.integers(2, size=(3, count)),
        )
        self.replay.add(pictures(arrivals), action, reward, ends)
        for env, arrival in enumerate(arrivals):
            frames = [*self.stacks[env], arrival]
            self.history[env].append((*frames, action[env], reward[env], ends[env]))
            self.stacks[env] = frames[1:]
        self.begin(np.flatnonzero(self.random.random(count) < self.ending))

    def newest(self, slots):
        return {x for history in self.history for x in history[-slots:] if x is not None}


def rows(transitions):
    return list(map(tuple, np.column_stack([numbers_of(transitions.frames), *transitions[1:]])))


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(
    ("capacity", "num_envs", "ending"), [(12, 1, 0), (12, 3, 0.3), (1, 2, 1), (1, 1, 0.5)]
)
def test_it_samples_the_newest_transitions_and_nothing_else(capacity, num_envs, ending, zeros):
    feeder, random = Feeder(capacity, num_envs, zeros, ending), np.random.default_rng(0)
    share = -(-capacity // num_envs)
    for _ in range(40):
        feeder.step()
        sampled = set(rows(feeder.replay.sample(random, (400,))))
        assert feeder.newest(share + 1) <= sampled <= feeder.newest(share + 5)


def test_sampling_is_uniform_when_the_rings_are_unevenly_filled():
    feeder = Feeder(300, 3, False, 0.4)
    for _ in range(8):
        feeder.step()
    assert len(set(feeder.replay.written)) > 1
    counts = collections.Counter(rows(feeder.replay.sample(np.random.default_rng(0), (2_400,))))
    assert len(counts) == 24
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


@pytest.mark.parametrize("num_envs", [1, 32, 1_024])
def test_a_million_transitions_take_under_seven_and_a_half_gigabytes(num_envs):
    assert 84 * 84 * 10**6 < num_envs * ring_length(10**6, num_envs) * SLOT.itemsize < 7.5e9


def test_the_files_restore_the_replay_after_any_number_of_steps(tmp_path):
    feeder, listing = Feeder(30, 3, False, 0.2), replay_files.empty_listing(3)
    # Some gaps are longer than a ring.
    for number, gap in enumerate([1, 4, 0, 7, 40, 3, 3, 3, 3, 3, 3, 16, 2]):
        for _ in range(gap):
            feeder.step()
        listing = replay_files.write_new_slots(tmp_path, feeder.replay, listing, number)
        replay_files.remove_unlisted(tmp_path, listing)
        restored = FrameReplay(30, 3, False)
        replay_files.read_slots(tmp_path, restored, listing)
        assert restored.slots.tobytes() == feeder.replay.slots.tobytes()
        assert restored.written.tolist() == feeder.replay.written.tolist()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["11.npz", "12.npz"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5_000],
        lambda data: data[:5_000] + b"?" + data[5_001:],
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    feeder = Feeder(30, 1, False, 0)
    listing = replay_files.write_new_slots(
        tmp_path, feeder.replay, replay_files.empty_listing(1), 7
    )
    (tmp_path / "7.npz").write_bytes(damage((tmp_path / "7.npz").read_bytes()))
    with pytest.raises(ValueError, match=r"7\.npz is missing or damaged"):
        replay_files.read_slots(tmp_path, feeder.replay, listing)
