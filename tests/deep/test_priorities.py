import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import wqljax as wq
from wqljax.deep.envs.base import FrameStack
from wqljax.deep.priorities import SumTree, importance_weights
from wqljax.deep.replay import FramePriorities, FrameReplay

deep = wq.deep
PROPORTIONAL = deep.PrioritizedReplay(alpha=1, epsilon=1e-30)
LAST_BELOW_1 = np.nextafter(np.float32(1), np.float32(0))


@pytest.fixture(params=["numpy", "jax"])
def tree_of(request):
    """Makes an empty tree, its `with_errors` and its `draw`."""
    xp, wrap = (np, lambda x: x) if request.param == "numpy" else (jnp, jax.jit)
    return lambda slots: (SumTree.empty(slots, xp), wrap(SumTree.with_errors), wrap(SumTree.draw))


def test_priorities_probabilities_and_weights_on_paper(tree_of):
    beta = wq.schedules.Linear(start=0, end=1, steps=100)
    prioritized, places = deep.PrioritizedReplay(alpha=0.5, beta=beta, epsilon=1), np.arange(4)
    tree, with_errors, draw = tree_of(4)
    # √(|δ| + 1) is 1, 2, 3 and 4, so the probabilities are 0.1, 0.2, 0.3 and 0.4.
    tree = with_errors(tree, prioritized, places, np.float32([0, -3, 8, 15]))
    np.testing.assert_allclose(priorities := tree.at(places), [1, 2, 3, 4], rtol=1e-6)
    assert tree.highest == priorities[3]
    evenly = np.float32([np.arange(0.05, 1, 0.1)])
    assert draw(tree, evenly).tolist() == [0, 1, 1, 2, 2, 2, 3, 3, 3, 3]
    # 1 / (4 P) is 2.5, 1.25, 0.833 and 0.625, before the power β and the division by the largest.
    for step, weights in [
        (0, [1] * 4),
        (50, [1, 0.7071, 0.5774, 0.5]),
        (900, [1, 0.5, 1 / 3, 0.25]),
    ]:
        np.testing.assert_allclose(importance_weights(prioritized, priorities, step), weights, 1e-4)
    # The highest priority so far outlasts its transition.
    tree = with_errors(tree, prioritized, places, np.float32([0, 0, 0, np.nan]))
    np.testing.assert_allclose(tree.at(places), [1, 1, 1, 4], rtol=1e-6)


def test_the_tree_follows_a_plain_loop_and_never_draws_an_empty_slot(tree_of):
    tree, with_errors, draw = tree_of(1_100)
    random, expected, highest = np.random.default_rng(0), np.zeros(1_100), 1.0
    used = random.choice(np.arange(1, 1_099), 40, replace=False)
    # Errors of every size, and then small ones, in which any rounding left over would show.
    for scale in [*10.0 ** random.integers(-40, 38, 200), *[1e-9] * 40]:
        places, errors = random.choice(used, 16), np.float32(scale * (0.2 + random.random(16)))
        if scale != 1e-9:
            errors[:2] = np.nan, np.inf
        tree = with_errors(tree, PROPORTIONAL, places, errors)
        priorities = np.where(np.isfinite(errors), errors.clip(1e-18, 1e18), highest)
        for place in places:
            expected[place] = priorities[places == place].max()
        highest = max(highest, priorities.max())
        uniforms = random.choice(np.float32([0, 0.5, LAST_BELOW_1]), (3, 50))
        assert expected[np.asarray(draw(tree, uniforms))].all()
    np.testing.assert_allclose(tree.at(np.arange(1_100)), expected, rtol=1e-6)
    np.testing.assert_allclose(np.sum(tree.levels[-1]), expected.sum(), rtol=1e-6)
    counts = np.bincount(draw(tree, random.random((3, 20_000), np.float32)), minlength=1_100)
    assert stats.chisquare(counts[used], 20_000 * expected[used] / expected.sum()).pvalue > 0.01


def test_the_hosts_priorities_follow_a_plain_loop_while_slots_are_overwritten():
    """A transition is known by its newest frame. Its error arrives some steps after its draw."""
    frames, random, envs = FrameStack((), "i4", 3), np.random.default_rng(0), np.arange(2)
    replay = FrameReplay(10, 2, frames, 2)
    priorities, expected, highest, drawn = FramePriorities(replay, PROPORTIONAL), {}, 1.0, None
    replay.begin_episodes(envs, 0)
    for step in range(120):
        replay.add(2 * step + envs, 0, 0, False)
        replay.begin_episodes(envs[random.random(2) < 0.3], 0)
        held = set(replay.sample(random, (500,)).frames[:, -1].tolist())
        expected = {name: expected.get(name, highest) for name in held}
        if drawn and random.random() < 0.25:
            (slots, names), drawn = drawn, None
            errors = np.float32(1 + (names + step) % 7 + step // 40)
            priorities.update(*slots, errors)
            updated = {x: y for x, y in zip(names.tolist(), errors, strict=True) if x in held}
            expected, highest = expected | updated, max([highest, *updated.values()])
        if step % 10 == 0:
            saved, priorities = priorities.saved(), FramePriorities(replay, PROPORTIONAL)
            priorities.restore(saved)
        if not drawn or random.random() < 0.5:
            slots, values = priorities.draw(random, (2_000,))
            names = replay.read(*slots).frames[:, -1]
            assert replay.holds_transition(*slots).all()
            assert dict(zip(names.tolist(), values.tolist(), strict=True)) == expected
            drawn = drawn or ([x[:8] for x in slots], names[:8])


@pytest.mark.parametrize(
    ("name", "value"),
    [("alpha", -1), ("beta", 1.5), ("beta", wq.schedules.Linear(end=2)), ("epsilon", 0)],
)
def test_a_bad_hyperparameter_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must lie in"):
        deep.PrioritizedReplay(**{name: value})
