import collections

import jax
import numpy as np
import pytest

import wqljax as wq
from wqljax.deep.replay import Replay
from wqljax.deep.spec import as_array, decode, encode

SPEC = wq.deep.Spec(observation_shape=(3, 5), num_actions=2)


def numbered(first, count):
    n = np.arange(first, first + count, dtype=np.int32)
    return wq.deep.Batch(n[:, None] * np.ones(2, np.int32), n, -n, n[:, None] + 1, n % 2 == 0)


def test_samples_are_whole_recent_transitions_drawn_evenly():
    add, sample = jax.jit(Replay.add), jax.jit(lambda x: x.sample(jax.random.key(0), 7_000))
    replay, kept = Replay.empty(numbered(0, 3), 7), collections.deque(maxlen=7)
    for first in range(1, 16, 3):
        replay = add(replay, numbered(first, 3))
        kept.extend(range(first, first + 3))
        batch = jax.device_get(sample(replay))
        np.testing.assert_equal(
            batch, jax.tree.map(lambda x, at=batch.action: x[at], numbered(0, 20))
        )
        actions, counts = np.unique(batch.action, return_counts=True)
        assert actions.tolist() == list(kept)
        np.testing.assert_allclose(counts, 7_000 / len(kept), rtol=0.12)


@pytest.mark.parametrize("encoding", ["raw", "binary", "one_hot"])
def test_an_encoding_is_exact_or_says_that_it_is_not(encoding):
    one_hot = np.eye(16, 15)
    binary = np.random.default_rng(0).integers(2, size=(5, 15))
    observations = np.vstack([one_hot, binary, 0.5 * one_hot[:2]]).reshape(-1, 3, 5)

    def round_trip(observation):
        encoded, fits = encode(observation, SPEC, encoding)
        return decode(encoded), fits

    decoded, fits = jax.device_get(jax.jit(jax.vmap(round_trip))(observations))
    fitting = {"one_hot": 16, "binary": 21, "raw": 23}[encoding]
    assert fits.tolist() == [True] * fitting + [False] * (23 - fitting)
    np.testing.assert_array_equal(decoded[fits], observations[fits])


def test_a_dicts_parts_line_up_whatever_their_order():
    parts = [("b", (np.eye(2), 7)), ("a", 5)]
    for kind in (dict, collections.OrderedDict):
        assert as_array(kind(parts)).tolist() == [5, 1, 0, 0, 1, 7]
