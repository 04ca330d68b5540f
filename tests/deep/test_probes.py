"""Every registered agent must learn the known values of the probe environment."""

import numpy as np
import pytest

import wqljax as wq
from tests.deep.probes import CELLS, PROBE, TABLE, NumberedProbe, true_values
from wqljax.registry import DEEP_AGENTS

deep = wq.deep
DISCOUNTS = [0.5, 0.9]
# Hyperparameters that make the built-in agents cover the encodings and the estimators.
VARIED = {
    "pdqn": {"num_particles": 3},
    "gdqn": {"estimator": "mean"},
    "bdqn": {"num_heads": 3, "prior_scale": 1, "encoding": "one_hot"},
}
AGENTS = {name: make(**TABLE | VARIED.get(name, {})) for name, make in DEEP_AGENTS.items()}
AGENTS["pdqn-posterior"] = deep.PDQN(
    num_particles=3, exploration="posterior", estimator="posterior", encoding="binary", **TABLE
)


@pytest.mark.parametrize("name", AGENTS)
def test_values_discount_termination_and_truncation(name):
    env, cells = (NumberedProbe(), np.arange(7)) if name == "ddqn" else (PROBE, CELLS)
    _, results = deep.train(
        AGENTS[name],
        env,
        steps=8_000,
        epoch_steps=4_000,
        grid={"discount": DISCOUNTS},
        num_envs=2 if name == "gdqn" else 1,
        eval_episodes=400,
        track_observations=cells,
        batch_width=2,
    )
    last = results.isel(seed=0, epoch=-1)
    np.testing.assert_allclose(last.tracked_mean, list(map(true_values, DISCOUNTS)), atol=0.01)
    assert last.tracked_std.max() < 0.01
    # The four starts pay 1, 1, 0.5 and 0.5 at best, and 0, 0.5, 0.5 and 0.5 at random.
    np.testing.assert_allclose(last.greedy_return, 0.75, atol=4 * 0.25 / 400**0.5)
    assert results.online_return.mean() == pytest.approx(0.375, abs=0.04)
    assert results.uniform_return == pytest.approx(0.375, abs=0.2)
    # One episode in four takes one step, and the others two.
    np.testing.assert_allclose(results.episodes.sum("epoch"), 8_000 / 1.75, rtol=0.02)
