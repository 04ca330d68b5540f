"""The command for a GPU, which has few libraries and little time. No real clock is read here."""

import subprocess
import sys

import pytest

import wqljax as wq
from benchmarks import accelerator
from tests.support import run_python

LACKING = ("gymnax", "gymnasium", "envpool", "tyro", "xdist", "psutil", "filelock", "h5netcdf")


def test_it_and_its_tests_load_without_the_libraries_that_a_bare_machine_lacks():
    script = f"""
import sys
sys.modules.update(dict.fromkeys({LACKING}))
import pytest
from jax._src import xla_bridge
from benchmarks import accelerator
assert not xla_bridge.backends_are_initialized(), "the tests would find the GPU's memory taken"
arguments = ["--collect-only", "--disable-plugin-autoload", *accelerator.pytest_arguments()]
sys.exit(pytest.main(arguments))
"""
    collected = run_python("-c", script)
    for name in (
        "test_rng",
        "test_simulator",
        "test_losses",
        "test_reference",
        "test_processors",
    ):
        assert f"{name}.py::" in collected


@pytest.mark.parametrize(("overhead", "each"), [(0, 0.001), (0.2, 0.001), (0.2, 1.5)])
@pytest.mark.parametrize("seconds", [14, 60])
def test_a_timing_fills_much_of_its_time_and_no_more(monkeypatch, overhead, each, seconds):
    spent = []

    def pretend(run, count):
        spent.append(overhead + each * count + (0 if spent else 5))
        return spent[-1]

    monkeypatch.setattr(accelerator, "seconds_of", pretend)
    count, took, compiling = accelerator.timing(None, seconds)
    assert took == overhead + each * count
    assert compiling == pytest.approx(5)
    assert 3 < took <= 8
    assert sum(spent) <= seconds


@pytest.mark.parametrize(
    ("pytest_status", "seconds", "status", "said"),
    [(0, 600, 0, "tests passed"), (1, 600, 1, "tests FAILED"), (0, 0, 1, "Out of time")],
)
def test_the_exit_status_tells_of_a_failure(
    monkeypatch, capsys, pytest_status, seconds, status, said
):
    ended = subprocess.CompletedProcess([], pytest_status)
    monkeypatch.setattr(accelerator.subprocess, "run", lambda *arguments, **options: ended)
    monkeypatch.setattr(wq, "use_cpu_devices", lambda: None)
    monkeypatch.setattr(accelerator, "sweep_rows", lambda runs: [lambda seconds: "cells"])
    monkeypatch.setattr(accelerator, "pdqn_rows", list)
    monkeypatch.setattr(sys, "argv", ["accelerator", f"--seconds={seconds}"])
    assert accelerator.main() == status
    assert said in capsys.readouterr().out


def test_a_sweeps_row_has_both_engines_and_their_ratio(monkeypatch):
    def pretend(run, seconds, most):
        run(1)
        return 1, {"kernel": 0.001, "vmap": 0.004}[run.args[0]], 0

    monkeypatch.setattr(accelerator, "timing", pretend)
    (row,) = accelerator.sweep_rows([4])
    assert row(0) == "4 | 4.00 | 1.00 | 4.00 |  | "
