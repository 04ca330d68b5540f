import numpy as np
import pytest
import scipy.stats
import xarray as xr

import wqljax as wq
from tests.support import made_up_results


def test_a_score_runs_from_the_uniform_policy_to_the_best():
    results = made_up_results([[10, 10], [20, 40], [10, 20], [0, 0]])
    assert wq.score(results).values.tolist() == [0, 1, 0.25, -0.5]


def test_an_epoch_without_an_episode_is_never_skipped():
    results = made_up_results([[30, np.nan], [30, 30]])
    np.testing.assert_array_equal(wq.score(results), [np.nan, 1])
    row = wq.summarize(results).iloc[0]
    assert np.isnan([row.score, row.mean_return]).all()
    assert row.regret == (170 + 140) / 2


@pytest.mark.parametrize(("uniform", "best"), [(0, 0), (5, 5 + 1e-13), (5, 4), (np.nan, 4)])
def test_there_is_no_score_if_the_best_is_not_above_the_uniform_policy(uniform, best):
    assert wq.score(made_up_results([[5]], uniform=uniform, best=best)).isnull().all()


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
@pytest.mark.parametrize("seeds", [2, 30])
def test_intervals_are_scipys(seeds, confidence):
    returns = np.random.default_rng(seeds).normal(20, 5, (3, seeds, 4)).astype(np.float32)
    results = made_up_results(returns, ("delta", "seed", "epoch"), delta=[0.3, 0.1, 0.2])
    table = wq.summarize(results, confidence)

    assert table.index.tolist() == [0.3, 0.1, 0.2]
    assert (table.seeds == seeds).all()
    assert (table.best_return == 30).all()
    means = returns.astype(float).mean(axis=2)
    samples = {"mean_return": means, "score": (means - 10) / 20, "regret": 4 * (100 - means)}
    for name, sample in samples.items():
        low, high = scipy.stats.ttest_1samp(sample, 0, axis=1).confidence_interval(confidence)
        expected = np.transpose([sample.mean(axis=1), low, high])
        np.testing.assert_allclose(table[[name, f"{name}_low", f"{name}_high"]], expected, 1e-5)


def test_one_seed_has_no_interval():
    results = made_up_results([[10, 20], [30, 30]])
    for one in (results.sel(seed=0), results.sel(seed=[0])):
        row = wq.summarize(one).iloc[0]
        assert (row.seeds, row.score) == (1, 0.25)
        assert np.isnan([row.score_low, row.score_high]).all()


def test_a_single_epoch_can_be_summarized():
    row = wq.summarize(made_up_results([[0, 20], [0, 30]]).isel(epoch=-1)).iloc[0]
    assert (row.score, row.mean_return, row.regret) == (0.75, 25, 75)


def test_each_task_is_scored_on_its_own_scale():
    dims, tasks = ("task", "seed", "epoch"), ["b", "a"]
    results = made_up_results(np.full((2, 3, 1), 20), dims, [10, 0], [30, 80], task=tasks)
    assert wq.summarize(results).score.to_dict() == {"b": 0.5, "a": 0.25}


@pytest.mark.parametrize("confidence", [0, 1, 95])
def test_a_confidence_outside_0_to_1_is_refused(confidence):
    with pytest.raises(ValueError, match=r"confidence must lie in \(0, 1\)"):
        wq.summarize(made_up_results([[1], [2]]), confidence)


def test_seeds_that_were_run_later_can_be_joined_on():
    whole = made_up_results([[10, 20], [20, 30], [30, 30]])
    joined = xr.concat([whole.sel(seed=[0]), whole.sel(seed=[1, 2])], "seed", data_vars="all")
    assert wq.summarize(joined).equals(wq.summarize(whole))
    assert list(wq.plot_curves(joined).axes[0].lines[1].get_ydata()) == [30, 30]
