"""Action masks, n-step discounts, importance weights and TD errors, on cases worked on paper."""

import jax
import numpy as np
import pytest

import wqljax as wq
from tests.deep.test_agents import KEYS, ZERO, linear, with_outputs

deep = wq.deep
# The first action is the best by every estimator. Of the others, the second has the higher upper
# bound, the third has the higher mean, and each has the higher draw half of the time.
NEXT = np.array([[20, 30], [0, 8], [4, 6]], np.float32)
MASK = np.array([False, True, True])


def transitions(count=1, **fields):
    """From and to one state, by action 0, for a reward of 1."""
    seen = np.zeros((count, 2), np.float32)
    return deep.Batch(
        seen, np.zeros(count, int), np.ones(count), seen, np.zeros(count, bool), **fields
    )


@pytest.mark.parametrize(
    ("estimator", "v_next"), [("optimistic", [0, 8]), ("mean", [4, 6]), ("posterior", [2, 7])]
)
def test_particle_targets_use_only_legal_actions(estimator, v_next):
    def loss(mask):
        options = {"estimator": estimator, "next_action_mask": mask}
        return deep.particle_dqn_loss(0 * NEXT, 0, 0.0, 1.0, NEXT, **options)

    masked, all_legal, none_legal = jax.jit(jax.vmap(loss))(
        np.array([MASK, [1] * 3, [0] * 3], bool)
    )
    assert masked == pytest.approx(np.mean(np.square(v_next)))
    assert all_legal == none_legal == (20**2 + 30**2) / 2


@pytest.mark.parametrize(
    ("estimator", "expected"), [("optimistic", 4**2 + 3**2), ("mean", 17), ("posterior", 20)]
)
def test_gaussian_targets_use_only_legal_actions(estimator, expected):
    means = [25, 4, 4.001] if estimator == "mean" else [25, 4, 4]
    q, q_next = wq.Gaussian(np.zeros(3), np.zeros(3)), wq.Gaussian(means, [5, 3, 1])
    loss = jax.jit(deep.gaussian_dqn_loss, static_argnames="estimator")
    found = loss(q, 0, 0.0, 1.0, q_next, estimator=estimator, next_action_mask=MASK)
    assert found == pytest.approx(expected, rel=2e-3)


def test_each_head_selects_a_legal_action():
    target = np.array([[50, 50], [1, 2], [3, 5]], np.float32)
    loss = jax.jit(deep.bootstrapped_dqn_loss)
    assert loss(0 * NEXT, 0, 0.0, 1.0, target, NEXT, next_action_mask=MASK) == 3**2 + 2**2


def test_each_head_votes_for_a_legal_action():
    agent = linear(deep.BootstrappedDQN, num_heads=3)
    # Two heads prefer the illegal action, and then action 2. Their votes must not be lost.
    state = with_outputs(agent, [[9, 9, 0], [0, 0, 1], [1, 1, 0]])
    assert jax.jit(agent.greedy_action)(KEYS[0], state, ZERO, mask=MASK) == 2


@pytest.mark.parametrize(
    ("agent", "outputs", "expected"),
    [
        # The targets are 1 + 0.25 × the outputs of action 1, as action 0 is illegal.
        (linear(deep.DoubleDQN, huber=0.1), [[9], [8]], 6),
        (linear(deep.BootstrappedDQN, num_heads=2, huber=0.1), [[9, 10], [4, 32]], 5),
        (linear(deep.GaussianDQN, huber=0.1), [[6, 5], [4, 8]], 5),
        (
            linear(deep.PDQN, num_particles=2, huber=0.1, regularizer=deep.PriorPull(weight=9)),
            [[10, 3], [4, 8]],
            5,
        ),
    ],
)
def test_a_td_error_is_the_distance_to_the_target_alone(agent, outputs, expected):
    batch = transitions(
        discount=np.array([0.25]), weight=np.array([0.5]), next_action_mask=np.array([[0, 1]], bool)
    )
    errors = jax.jit(agent.td_errors)(KEYS[0], with_outputs(agent, outputs), batch)
    np.testing.assert_allclose(errors, [expected], rtol=1e-6)


def test_importance_weights_scale_the_td_losses_and_not_the_prior_regularization():
    regularizer = deep.PriorPull(weight=0.5)
    agent = linear(deep.PDQN, num_particles=2, q_max=4, discount=0, regularizer=regularizer)
    batch = transitions(2, weight=np.array([0.5, 0.25]))._replace(reward=np.array([1.0, 2.0]))
    _, loss = jax.jit(agent.update)(KEYS[0], with_outputs(agent, [[0, 2], [4, 0]]), batch)
    # The TD losses are 1 and 2. Of the four particles one is 2 below the prior's, which costs 1.
    assert loss == pytest.approx((0.5 * 1 + 0.25 * 2) / 2 + 0.5 * 1)
