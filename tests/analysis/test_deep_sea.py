import numpy as np
import pytest

import wqljax as wq
from tests.support import made_up_results

TRACKED = ("seed", "epoch", "tracked_state", "action")


@pytest.fixture
def results():
    """DeepSea 2, whose three cells' stds are 1 to 6, and a tenth of that an epoch later."""
    std = np.arange(1.0, 7).reshape(1, 1, 3, 2) * np.reshape([1, 0.1], (2, 1, 1))
    made = made_up_results([[0, 1]]).rename(regret="loss")
    return made.assign(tracked_std=(TRACKED, std), tracked_mean=(TRACKED, 10 * std))


def test_the_picture_shows_each_cells_widest_std_and_the_diagonal(results):
    _, grid, _, diagonal, _ = wq.deep.plot_deep_sea(results).axes
    assert grid.get_title() == "after 1,000 episodes"
    shown = grid.images[0].get_array().filled(np.nan)
    np.testing.assert_allclose(shown, [[0.2, np.nan], [0.4, 0.6]])
    np.testing.assert_allclose(diagonal.lines[0].get_ydata(), [1.8, 2, 2.2, 5.4, 6, 6.6])


def test_results_of_other_cells_or_several_runs_are_refused(results):
    with pytest.raises(ValueError, match="deep_sea_cells"):
        wq.deep.plot_deep_sea(results.isel(tracked_state=[0, 1]))
    with pytest.raises(ValueError, match=r"sel\(delta=...\)"):
        wq.deep.plot_deep_sea(results.expand_dims(delta=[0.1, 0.2]))
