"""The names of states and actions reach results, files and plots as plain text."""

import re

import numpy as np
import pytest
import xarray as xr
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal

import wqljax as wq
from tests.mdps.reference import dense_task

STATES, ACTIONS = ["NA", "007", "größe $\\x$", "nan"], ["$5 or $6", "_wait", "1e3"]
OPTIONS = {"steps": 400, "epoch_steps": 200, "posteriors": True}
AVAILABLE = [[1, 1, 1], [1, 1, 0], [1, 1, 1], [1, 1, 1]]


def task(states=STATES, actions=ACTIONS, name="plant"):
    arrays = vars(dense_task(0, states=4)) | {"available": AVAILABLE, "name": name}
    return wq.FiniteMDP.from_arrays(**arrays, state_names=states, action_names=actions)


def run(tasks, track_states=("007", 2), **options):
    return wq.sweep(wq.WQL(), tasks, track_states=track_states, **OPTIONS | options)


def texts(figure):
    drawn = [text for text in figure.findobj(Text) if "mathdefault" not in text.get_text()]
    assert not any(text.get_parse_math() for text in drawn if "$" in text.get_text())
    return "\n".join(text.get_text() for text in drawn)


@pytest.mark.usefixtures("quick_kernels")
def test_names_label_the_results_and_change_no_number(tmp_path):
    named, plain = run(task()), run(task(None, None), [1, 2])
    loaded = wq.load_results(wq.save_results(named, tmp_path))
    xr.testing.assert_equal(loaded, named)
    assert loaded.state.values.tolist() == STATES
    assert loaded.action.values.tolist() == ACTIONS
    assert loaded.tracked_state.values.tolist() == STATES[1:3]
    assert loaded.tracked_state_number.values.tolist() == [1, 2]
    assert_array_equal(loaded.q_mean.sel(state="007", action="_wait"), plain.q_mean[:, 1, 1])
    assert_array_equal(loaded.tracked_mean, plain.tracked_mean)
    assert set(plain.coords) == {"seed", "epoch", "step", "state", "action", "tracked_state"}
    assert wq.summarize(loaded).equals(wq.summarize(plain))


@pytest.mark.usefixtures("quick_kernels")
def test_a_named_sweep_resumes_and_takes_more_seeds(tmp_path):
    wq.save_results(run(task(), checkpoint=tmp_path / "first"), tmp_path / "second")
    more = run(task(), seeds=2, checkpoint=tmp_path / "second", batch_width=1)
    xr.testing.assert_equal(more, run(task(), seeds=2, batch_width=1))
    wq.save_results(more, tmp_path / "second")
    with pytest.raises(FileExistsError):
        run(task([*STATES[:3], "other"]), checkpoint=tmp_path / "first")


@pytest.mark.usefixtures("quick_kernels")
def test_tasks_with_other_names_or_none_keep_numbers_with_names_beside(tmp_path):
    tasks = {"a": task(), "b": task(list("wxyz"), list("lmr")), "c": wq.mdps.chain()}
    results = wq.load_results(wq.save_results(run(tasks, [1]), tmp_path))
    assert results.state.values.tolist() == [0, 1, 2, 3, 4]
    assert results.state_name.values.tolist() == [[*STATES, ""], [*"wxyz", ""], [""] * 5]
    assert results.action_name.sel(task="b").values.tolist() == list("lmr")
    assert wq.summarize(results) is not None
    shown = texts(wq.plot_posteriors(results, tmp_path / "plot.png", state="x"))
    for expected in ("state 007,", "state x,", "state 1,", "action 1: _wait / m"):
        assert expected in shown


@pytest.mark.usefixtures("quick_kernels")
def test_a_tracked_name_finds_its_state_in_each_task():
    tasks = {"a": task(list("wxyz")), "b": task(list("zyxw"))}
    results, q = run(tasks, ["w"]), wq.solve(task()).q
    assert results.tracked_state.values.tolist() == ["w"]
    assert results.tracked_state_number.values.tolist() == [[0], [3]]
    assert_allclose(results.tracked_q_star.sel(tracked_state="w"), q[[0, 3]])
    mixed = run(tasks, ["w", 2])
    assert mixed.tracked_state_name.values.tolist() == [["w", "y"], ["w", "x"]]
    assert "state x," in texts(wq.plot_posteriors(mixed.sel(task="b"), state=2, truth=q))


@pytest.mark.usefixtures("quick_kernels")
def test_a_plot_shows_the_names_of_the_legal_actions(tmp_path):
    results = run(task(name="$cost$"))
    shown = texts(wq.plot_posteriors(results, tmp_path / "plot.png"))
    assert all(x in shown for x in ("state 007,", "$5 or $6", "_wait", "$cost$"))
    assert "1e3" not in shown
    for state in (2, STATES[2]):
        figure = wq.plot_posteriors(results, tmp_path / "plot.png", state=state)
        assert f"state {STATES[2]}," in texts(figure)
    truth = np.arange(12).reshape(4, 3)
    figure = wq.plot_posteriors(results.sel(action=["1e3"]), state=2, truth=truth)
    assert_array_equal(figure.axes[0].lines[1].get_ydata(), 8)
    with pytest.raises(ValueError, match="no tracked state '7'; they have '007', "):
        wq.plot_posteriors(results, state="7")


@pytest.mark.usefixtures("quick_kernels")
def test_a_plot_fits_long_names_and_warns_once_of_letters_that_it_lacks(tmp_path):
    long = "a state with a long description, " * 4
    results = run(task([*STATES[:2], long, "x"], ["true q*", "運転", "転換"]))
    with pytest.warns(UserWarning, match="font lacks '運転換'; name a font") as caught:
        figure = wq.plot_posteriors(results, tmp_path / "plot.png", state=long)
    assert [warning.filename for warning in caught] == [__file__]
    assert len(figure.legends[0].texts) == 4
    title = figure.axes[0].title
    assert title.get_text().count("description") == 4
    assert title.get_window_extent().width < figure.bbox.width


@pytest.mark.parametrize(
    ("tasks", "states", "message"),
    [
        (task(), ["07"], "unknown state in plant: '07'; did you mean '007'?"),
        ({"a": task(), "b": wq.mdps.chain()}, ["NA"], "chain: 'NA': its states have numbers"),
        (task(), "NA", "track_states must be a list of states"),
    ],
)
def test_a_state_that_cannot_be_tracked(tasks, states, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        run(tasks, states)
