import re

import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from benchmarks import mwql


def test_the_theorys_bounds_hold_and_only_a_smaller_bonus_learns(tmp_path, capsys):
    mwql.main(["--quick", "--out", str(tmp_path)])
    rows = re.findall(r"^\| (\S+) \| (\d+)% \| (\S+) \| (\S+)", capsys.readouterr().out, re.M)
    held, slope = ({row[0]: float(row[column]) for row in rows} for column in (1, 3))

    assert held["1"] >= 100 * (1 - wq.MWQL().delta)
    # So the watch does see a bound fail.
    assert held["1e-05"] < 100
    assert abs(slope["1"]) < 0.05
    assert slope["0.0001"] < -0.5
    assert (tmp_path / "average_loss.png").exists()


def test_the_slope_is_the_exponent_of_the_last_decade():
    steps = 100 * np.arange(1, 1_001)
    losses = np.outer([1, 2, 5], np.minimum(steps**-0.5, 0.01))
    curves = xr.DataArray(losses, {"step": ("epoch", steps)}, ("seed", "epoch"))
    assert mwql.last_decade_slope(curves) == pytest.approx((-0.5,) * 3)
