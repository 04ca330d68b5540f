"""The average loss and the tracked posteriors."""

import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from tests.support import random_task

CONTINUING = {"reset_each_epoch": False, "average_loss": True}


@pytest.mark.parametrize("ends", [False, True], ids=["a ring", "episodes"])
@pytest.mark.usefixtures("quick_kernels")
def test_average_loss_is_its_definition_summed_step_by_step(ends):
    """Action 0 walks 0, 1, 2 and then to 0 or the end. Action 1 stays, and is better in 1."""
    transitions = np.zeros((4, 2, 4))
    transitions[[0, 1, 2], 0, [1, 2, 3 if ends else 0]] = transitions[[0, 1, 2], 1, [0, 1, 2]] = 1
    rewards, terminal = [[1, 0], [-2, 3], [4, 0], [0, 0]], np.arange(4) == 3
    mdp = wq.FiniteMDP.from_arrays(
        transitions, rewards, terminal=terminal, discount=0.9, horizon=None
    )
    results = wq.sweep(
        wq.WassersteinTD(policy=[0] * 4), mdp, steps=900, epoch_steps=100, **CONTINUING
    )

    v, expected = wq.solve(mdp).v, []
    for steps in range(100, 1_000, 100):
        paid, losses = np.resize([1, -2, 4], steps), []
        for t in range(steps):
            ahead = paid[t : t + 3 - t % 3] if ends else paid[t:]
            losses.append(v[t % 3] - ahead @ 0.9 ** np.arange(len(ahead)))
        expected.append(np.mean(losses))
    np.testing.assert_allclose(results.average_loss.sel(seed=0), expected, rtol=1e-5)


@pytest.mark.usefixtures("quick_kernels")
def test_recording_changes_no_run_and_survives_a_save(tmp_path):
    mdp = random_task(horizon=None)
    options = {"steps": 600, "epoch_steps": 200, "seeds": 2, "reset_each_epoch": False}
    plain = wq.sweep(wq.WQL(), mdp, posteriors=True, **options)
    full = wq.sweep(wq.WQL(), mdp, average_loss=True, track_states=[2, 0], **options)

    xr.testing.assert_equal(full.regret, plain.regret)
    np.testing.assert_array_equal(full.tracked_mean[:, -1], plain.q_mean[:, [2, 0]])
    np.testing.assert_array_equal(full.tracked_std[:, -1], plain.q_std[:, [2, 0]])
    np.testing.assert_array_equal(full.tracked_q_star, wq.solve(mdp).q[[2, 0]])
    xr.testing.assert_identical(wq.load_results(wq.save_results(full, tmp_path)), full)


@pytest.mark.usefixtures("quick_kernels")
def test_tracking_pads_smaller_tasks_and_agents_without_posteriors():
    agents = {"wql": wq.MWQL(), "delayed": wq.DelayedQ()}
    tasks = {"two actions": wq.mdps.chain(), "three": random_task()}
    results = wq.sweep(agents, tasks, steps=10, epoch_steps=10, track_states=[1])
    known = results.notnull().squeeze()
    assert known.tracked_q_star.values.tolist() == [[True, True, False], [True] * 3]
    assert (known.tracked_mean == known.tracked_q_star).all()
    assert known.tracked_std.any(["task", "action"]).values.tolist() == [True, False]


@pytest.mark.parametrize(
    ("horizon", "options", "message"),
    [
        (None, {"average_loss": True}, "never cut: pass reset_each_epoch=False$"),
        (7, CONTINUING, r"never cut: pass mdp.replace\(horizon=None\)$"),
        (7, {"track_states": [4]}, "a tracked state must be at most 3, got 4"),
        (7, {"track_states": 0}, "must be a list of states"),
        (7, {"track_states": [0], "seeds": 500_000}, "Track fewer states"),
    ],
)
def test_what_cannot_be_recorded_is_refused(horizon, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wq.sweep(wq.WQL(), random_task(horizon=horizon), steps=1_000, epoch_steps=1, **options)
