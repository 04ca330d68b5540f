import collections

import numpy as np
import pytest
from scipy import stats

from wqljax.deep.envs.base import FrameStack
from wqljax.deep.replay import FrameReplay, ring_length, slot_dtype
from wqljax.experiments.archives import from_bytes, to_bytes

SCREENS = FrameStack((84, 84), "u1", 4)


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
        self.replay = FrameReplay(capacity, num_envs, SCREENS._replace(pads_with_zeros=zeros), 2)
        self.zeros, self.ending = zeros, ending
        self.random, self.drawn = np.random.default_rng(capacity), 0
        self.stacks, self.history = [None] * num_envs, [[] for _ in range(num_envs)]
        self.begin(np.arange(num_envs))

    def fresh(self, count):
        self.drawn += count
        return list(range(self.drawn - count + 1, self.drawn + 1))

    def begin(self, envs):
        firsts = self.fresh(len(envs))
        self.replay.begin_episodes(envs, pictures(firsts))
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
    return list(map(tuple, np.column_stack([numbers_of(transitions.frames), *transitions[1:4]])))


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
    slots = num_envs * ring_length(10**6, num_envs, 4)
    assert 84 * 84 * 10**6 < slots * slot_dtype(SCREENS, 18).itemsize < 7.5e9


def test_chunks_restore_the_replay_after_any_number_of_steps():
    feeder, saved, views = Feeder(30, 3, False, 0.2), 0, []
    # Some gaps are longer than a ring.
    for gap in [1, 4, 0, 7, 40, 3, 3, 3, 3, 3, 3, 16, 2]:
        for _ in range(gap):
            feeder.step()
        views += from_bytes(to_bytes(feeder.replay.slots_since(saved))).items()
        saved, restored = feeder.replay.written.copy(), FrameReplay(30, 3, SCREENS, 2)
        restored.restore(views, saved)
        assert restored.slots.tobytes() == feeder.replay.slots.tobytes()
        assert restored.written.tolist() == feeder.replay.written.tolist()
