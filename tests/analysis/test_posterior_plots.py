import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import wqljax as wq
from tests.support import made_up_results

DIMS = ("seed", "epoch", "tracked_state", "action")
# Each digit of a mean is one index, in the order of the dims.
MEANS = np.tensordot([1_000, 100, 10, 1], np.indices((2, 2, 2, 2)), 1)
TRACKED = (
    made_up_results(np.ones((2, 2)), seed=[7, 9])
    .assign(
        tracked_mean=(DIMS, MEANS),
        tracked_std=(DIMS, np.broadcast_to(np.reshape([4, 2], (2, 1, 1)), MEANS.shape)),
        tracked_q_star=(DIMS[2:], [[50, 60], [70, 80]]),
    )
    .assign_coords(tracked_state=[3, 0], action=[0, 1])
)
PADDED = xr.concat([TRACKED, TRACKED.sel(action=[0])], "task", join="outer").assign_coords(
    task=["large", "small"]
)


def heights(axes):
    """Of each action's mean, and then of its truth."""
    return [list(line.get_ydata()) for line in axes.lines]


def test_it_shows_the_first_run_and_state_against_q_star(tmp_path):
    figure = wq.plot_posteriors(TRACKED, tmp_path / "a.svg")
    (axes,) = figure.axes
    assert heights(axes) == [[0, 100], [50, 50], [1, 101], [60, 60]]
    band = axes.collections[0].get_paths()[0].vertices
    assert set(map(tuple, band)) == {(1_000, -4), (1_000, 4), (2_000, 98), (2_000, 102)}
    assert axes.get_title().endswith("state 3, seed 7: mean ± 1 std")
    legend = [text.get_text() for text in figure.legends[0].get_texts()]
    assert legend == ["action 0", "action 1", "true q*"]
    assert b"mathdefault" not in (tmp_path / "a.svg").read_bytes()


def test_a_state_and_a_seed_are_chosen_by_their_labels():
    chosen = wq.plot_posteriors(TRACKED, state=0, seed=9).axes[0]
    selected = Figure().subplots()
    wq.plot_posteriors(TRACKED.sel(tracked_state=0, seed=9), ax=selected)
    assert heights(chosen) == heights(selected)
    assert heights(chosen)[:2] == [[1_010, 1_110], [70, 70]]


def test_a_given_truth_is_read_at_the_states_number():
    axes = wq.plot_posteriors(TRACKED, truth=np.arange(8).reshape(4, 2)).axes[0]
    assert heights(axes)[1::2] == [[6, 6], [7, 7]]


def test_a_smaller_task_shows_only_its_own_actions():
    assert [len(axes.lines) for axes in wq.plot_posteriors(PADDED).axes] == [4, 2]
    small = wq.plot_posteriors(PADDED.sel(task="small"), truth=[[1], [2], [3], [4]])
    assert heights(small.axes[0]) == [[0, 100], [4, 4]]


def test_an_agent_without_posteriors_has_no_band():
    axes = wq.plot_posteriors(TRACKED.drop_vars("tracked_std")).axes[0]
    assert heights(axes)[0] == [0, 100]
    assert not any(band.get_paths() for band in axes.collections)
    assert axes.get_title().endswith("point estimates")


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [
        (made_up_results([[1]]), {}, "pass track_states"),
        (TRACKED, {"state": 1}, "no tracked state 1; they have 3, 0"),
        (TRACKED, {"seed": 0}, "no seed 0; they have 7, 9"),
        (TRACKED.isel(epoch=0), {}, "needs the epoch"),
        (TRACKED.isel(seed=0, drop=True), {}, "which seed"),
        (TRACKED, {"truth": np.ones((3, 2))}, "covers state 3"),
        (PADDED, {"truth": np.ones((4, 2))}, "belongs to one task"),
        (PADDED, {"ax": Figure().subplots()}, r"use .sel\(task="),
        (TRACKED.reindex(action=range(25), fill_value=0), {}, "25 actions"),
    ],
)
def test_what_cannot_be_drawn_is_refused(results, options, message):
    with pytest.raises(ValueError, match=message):
        wq.plot_posteriors(results, **options)


def test_illegal_actions_count_toward_no_limit():
    sparse = TRACKED.assign_coords(action=[7, 29]).reindex(action=range(30))
    (legend,) = wq.plot_posteriors(sparse).legends
    assert [text.get_text() for text in legend.texts] == ["action 7", "action 29", "true q*"]
