"""The speed benchmark is fair only if its peers do the same work. Nothing here checks a time."""

import argparse
import ctypes
import dataclasses
import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from benchmarks import cuda_wql, numba_posterior, numba_wql, speed, vector_wql
from benchmarks.reference import VARIANT_COLUMNS, reference_rows
from tests.support import run_python
from wqljax.mdps.tasks.paper import PAPER_TASKS
from wqljax.registry import TABULAR_AGENTS


def reference(task, family="gaussian", policy="optimistic"):
    """The mean return of that variant of WQL, and four standard errors of a gap to it.

    The slow peers run half of the seeds, and must still be within the same tolerance.
    """
    wanted = [task, family, policy, policy]
    (row,) = (
        r for r in reference_rows() if [r[name] for name in ("task", *VARIANT_COLUMNS)] == wanted
    )
    seeds = int(row["seeds"])
    return seeds, pytest.approx(
        float(row["mean_return"]), abs=4 * float(row["sd_over_seeds"]) * (2 / seeds) ** 0.5
    )


@pytest.mark.parametrize("task", PAPER_TASKS)
def test_the_numba_loop_is_wql(task):
    paper, (seeds, expected) = PAPER_TASKS[task], reference(task)
    assert numba_wql.prepare(paper)(seeds, paper.steps) == expected


@pytest.mark.parametrize("family", ["gaussian", "particles"])
@pytest.mark.parametrize("task", ["river_swim", "six_arms"])
def test_so_is_the_numba_loop_with_the_posterior_estimator(task, family):
    paper, (seeds, expected) = PAPER_TASKS[task], reference(task, family, "posterior")
    assert numba_posterior.prepare(paper, family)(seeds // 2, paper.steps) == expected


def test_plain_jax_is_wql(monkeypatch):
    # XLA then compiles the whole loop as one function, which runs three times as fast. It reads
    # this option only when it starts.
    flags = [
        os.environ.get("XLA_FLAGS", ""),
        "--xla_backend_optimization_level=2",
        "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000",
    ]
    monkeypatch.setenv("XLA_FLAGS", " ".join(flags).strip())
    seeds, expected = reference("river_swim")
    script = (
        "from benchmarks import plain_jax_wql; from wqljax.mdps.tasks.paper import PAPER_TASKS;"
        "paper = PAPER_TASKS['river_swim'];"
        f"print(plain_jax_wql.prepare(paper)({seeds // 2}, paper.steps))"
    )
    assert 100 * float(run_python("-c", script)) == expected


@pytest.mark.skipif(not shutil.which("g++") or sys.platform != "linux", reason="needs OpenMP")
@pytest.mark.parametrize(("task", "build"), [("river_swim", (2, 0)), ("six_arms", (4, 1))])
def test_the_hand_written_vector_kernel_is_wql(task, build, monkeypatch):
    monkeypatch.setattr(vector_wql, "BUILDS", [build])
    paper, (seeds, margin) = PAPER_TASKS[task], reference(task)
    # It has one start state, and the reference's RiverSwim has two. So the Numba loop stands in.
    mdp = paper.build()
    from_one = dataclasses.replace(mdp, initial=np.eye(mdp.num_states)[mdp.initial.argmax()])
    expected = numba_wql.prepare(paper._replace(build=lambda: from_one))(seeds, paper.steps)
    found = 100 * vector_wql.prepare(paper)(128, paper.steps)
    assert found == pytest.approx(expected, abs=margin.tolerance)


_CUDA_ON_A_CPU = """
#include <math.h>
#define __device__
#define __global__
#define __powf powf
struct { int x; } blockIdx, blockDim = {1}, threadIdx;
extern "C" void enter(int block) { blockIdx.x = block; }
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_so_is_the_hand_written_cuda_kernel_when_a_cpu_runs_it(tmp_path):
    paper, (runs, expected) = PAPER_TASKS["six_arms"], reference("six_arms")
    sizes, tables, start = vector_wql.padded_tables(paper)
    (tmp_path / "peer.cc").write_text(_CUDA_ON_A_CPU + cuda_wql.source(sizes))
    subprocess.run(
        ["c++", "-O2", "-shared", "-fPIC", "peer.cc", "-o", "peer.so"], cwd=tmp_path, check=True
    )
    library, earned = ctypes.CDLL(tmp_path / "peer.so"), np.zeros(runs, np.float32)
    task = (*(table.ctypes for table in tables), start, ctypes.c_float(paper.q_max), 100)
    for run in range(runs):
        library.enter(run)
        library.sweep(*task, paper.steps, runs, earned.ctypes)
    assert 100 * earned.mean() == expected


@pytest.mark.usefixtures("quick_kernels")
def test_the_speed_script_reports_every_implementation(monkeypatch, capsys):
    flags = "--runs 2 --steps 1000 --rounds 1 --task chain --cpu-devices 2"
    monkeypatch.setattr(speed, "NUMBA_STEPS", 100_000)
    # The script changes the environment.
    with mock.patch.dict(os.environ):
        speed.main(flags.split())
    printed = capsys.readouterr().out
    for name in ("sweep, WQL", "sweep, a user's Q-learning", "plain vmapped JAX", "Numba WQL"):
        assert f"| chain | {name}" in printed


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ({"particles": True}, ["Gaussian WQL", "20 particles", "1,000 particles"]),
        ({"planning": True}, ["Gaussian WQL", "Planning WQL"]),
        ({"posterior": "particles"}, ["one core", "particles, posterior"]),
    ],
)
def test_each_comparison_has_its_own_peer(mode, names):
    unset = dict.fromkeys(("vector", "agents", "particles", "planning", "posterior"))
    options = argparse.Namespace(runs=2, steps=1_000, **unset | mode)
    timed = [speed.peer(PAPER_TASKS["chain"], options), *speed.workloads("chain", options)]
    assert [one.name.split(", ", 1)[1] for one in timed] == names


def test_every_agent_is_timed():
    options = argparse.Namespace(agents=True, runs=2, steps=1_000)
    assert [one.name for one in speed.workloads("taxi", options)] == [
        *TABULAR_AGENTS,
        "prediction",
    ]
