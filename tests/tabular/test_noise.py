"""Runs draw Gaussian noise on their rewards, and nothing else changes."""

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import wqljax as wq
from tests.mdps.reference import dense_task


def test_each_reward_is_an_independent_gaussian_draw_with_its_own_std():
    # An epoch is an episode of one step, from either state.
    mdp = wq.FiniteMDP.from_arrays(
        np.eye(2)[:, None], [3, 100], reward_std=[2, 0], initial=[0.8, 0.2], horizon=1
    )
    results = wq.sweep(wq.WQL(), mdp, steps=200, epoch_steps=1, seeds=32)
    rewards = results.online_return.values
    noise = np.where(rewards == 100, np.nan, (rewards - 3) / 2)
    assert abs(np.isnan(noise).mean() - 0.2) < 0.02
    assert scipy.stats.kstest(noise[~np.isnan(noise)], "norm").pvalue > 1e-3
    assert 0.5 < np.nanstd(noise[:, 0]) < 1.5
    for axis in (0, 1):
        assert abs(np.nanmean(noise * np.roll(noise, 1, axis))) < 0.06
    assert not results.regret.any()
    assert results.best_return == 0.8 * 3 + 0.2 * 100


def test_the_noise_of_an_episodes_steps_adds_up_in_variance():
    mdp = wq.FiniteMDP.from_arrays([[[1]]], [1], reward_std=0.5, horizon=400)
    returns = wq.sweep(wq.WQL(), mdp, steps=20_000, epoch_steps=400, seeds=32).online_return
    assert scipy.stats.kstest(returns.values.ravel(), "norm", (400, 10)).pvalue > 1e-3


@pytest.mark.usefixtures("quick_kernels")
def test_noise_leaves_the_other_random_streams_alone():
    arrays = vars(dense_task(0))
    quiet, noisy = (
        wq.sweep(wq.WassersteinTD(), wq.FiniteMDP.from_arrays(**arrays, reward_std=x), steps=2_000)
        for x in (0, 1)
    )
    xr.testing.assert_equal(quiet[["regret", "episodes"]], noisy[["regret", "episodes"]])
    assert (quiet.online_return != noisy.online_return).all()
