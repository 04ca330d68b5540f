import os

import jax
import pytest
import xarray as xr

import wqljax as wq
from tests.support import run_python


def test_a_call_after_jax_has_started_says_what_to_do():
    assert wq.use_cpu_devices(len(jax.devices("cpu"))) == 2
    with pytest.raises(RuntimeError, match=r"already started with 2 .* call wq.use_cpu_devices"):
        wq.use_cpu_devices(3)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cores cannot be pinned here")
def test_a_pinned_job_gets_only_its_own_cores():
    script = (
        "import os, wqljax as wq; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))});"
        "print(wq.use_cpu_devices())"
    )
    assert run_python("-c", script) == "1\n"


@pytest.mark.parametrize("devices", [1, 3])
def test_the_number_of_devices_changes_no_result(devices, tmp_path):
    sweep = "wq.sweep(wq.WQL(exploration='posterior'), wq.mdps.chain(), steps=3_000, seeds=7)"
    script = f"import wqljax as wq; wq.use_cpu_devices({devices}); wq.save_results({sweep}, '.')"
    run_python("-c", script, cwd=tmp_path)
    there = wq.load_results(tmp_path)
    here = wq.sweep(wq.WQL(exploration="posterior"), wq.mdps.chain(), steps=3_000, seeds=7)
    xr.testing.assert_equal(there, here)
