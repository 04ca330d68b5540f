"""The GPU's kernel and its launcher with no GPU. Two CPU devices stand in for two GPUs."""

import re
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from benchmarks import gpu_code
from benchmarks.programs import EVERY_AGENT, job_of
from tests.engines import running
from tests.engines.fake_driver import FakeDriver
from wqljax.engines.kernel import build, cuda

# Any of these would round differently from the CPU. ptxas may fuse arithmetic that lacks `.rn`.
INEXACT = re.compile(r"\b(fma|mad)\.\S*f(32|64)|\.approx|\.full|\b(add|sub|mul)(\.ftz)?\.f(32|64)")
UNFLUSHED = re.compile(r"\b(add|sub|mul|div|sqrt)\.rn\.f32")
OTHERS = [name for name in EVERY_AGENT if name != "wql"]


@pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA has no assembler for macOS")
@pytest.mark.parametrize("names", [["wql"], OTHERS[::3], OTHERS[1::3], OTHERS[2::3]], ids=",".join)
def test_every_agents_kernel_assembles_and_rounds_exactly(names):
    traces = [job_of(EVERY_AGENT[name](), wq.mdps.six_arms()).traced.advance for name in names]
    # ptxas checks the same PTX at every level, and is six times faster at level 1 than at 3.
    optimisation = 3 if names == ["wql"] else 1
    for architecture in gpu_code.ARCHITECTURES:
        kernels = gpu_code.assembled(traces, architecture, optimisation)
        for name, kernel in zip(names, kernels, strict=True):
            assert f".target sm_{architecture}" in kernel.ptx, name
            assert "add.rn.ftz.f32" in kernel.ptx, name
            assert not INEXACT.search(kernel.ptx), name
            assert not UNFLUSHED.search(kernel.ptx), name
            assert kernel.instructions > 100, name


@pytest.fixture(scope="module")
def kernel_folder(tmp_path_factory):
    """Apart from the other tests' kernels, since the driver must have seen each PTX being made."""
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def driver(monkeypatch, own_caches, kernel_folder):
    monkeypatch.setenv("WQLJAX_CACHE_DIR", str(kernel_folder))
    return FakeDriver(monkeypatch)


def sweep(agent=None, **options):
    options = {"steps": 200, "epoch_steps": 100, "seeds": 75, "posteriors": True} | options
    return wq.sweep(agent or wq.WQL(), wq.mdps.six_arms(), **options)


@pytest.fixture(scope="module")
def on_cpu():
    return sweep()


def test_a_sweep_is_checked_once_and_then_split_among_the_gpus(on_cpu, driver):
    results = sweep()
    xr.testing.assert_equal(results, on_cpu)
    assert results.attrs["engine"] == "cuda-kernel"
    trials, epoch = [(0, 2, 0, 35), (1, 2, 0, 35)], [(0, 2, 0, 38), (1, 2, 0, 37)]
    assert (driver.launches[:2], sorted(driver.launches[2:])) == (trials, sorted(2 * epoch))

    driver.launches.clear()
    xr.testing.assert_equal(sweep(seeds=[7]), on_cpu.sel(seed=[7]))
    assert driver.launches == 2 * [(0, 1, 0, 1)]


def test_a_launch_runs_many_epochs_even_if_copies_are_slow(driver, monkeypatch):
    # Each copy seems to take a second.
    clock, copy = [0.0], driver.cuMemcpyHtoD
    monkeypatch.setattr(time, "perf_counter", lambda: clock.append(clock[-1] + 1e-3) or clock[-1])
    driver.cuMemcpyHtoD = lambda *given: clock.append(clock[-1] + 1) or copy(*given)
    sweep(seeds=1, steps=400, epoch_steps=2)
    assert len(driver.launches) < 20


@pytest.mark.parametrize("blocks_at_once", [1, 9])
def test_threads_keep_to_their_own_scratch_memory(blocks_at_once, driver, monkeypatch):
    def function(offsets, x, flags, empty):
        ordered = jnp.sort(x + offsets) * np.arange(50, dtype=np.float32)
        return ordered, ordered.astype(jnp.int16)[::-1], ~flags, empty

    random, shared = np.random.default_rng(0), (np.arange(50, dtype=np.float32) % 7,)
    x, flags = random.random((70, 50), np.float32), random.random((70, 11)) < 0.5
    batch = (x, flags, np.zeros((70, 0), np.float32))
    program = running.traced(function, batch, shared)
    block_bytes = cuda.BLOCK * build.kernel_for(program, cuda.Gpu(80)).scratch_bytes
    assert block_bytes > 0
    monkeypatch.setattr(cuda, "_MOST_SCRATCH_BYTES", blocks_at_once * block_bytes)

    on_cpu = lambda shared, _, batch: running.by_kernel(program, batch, shared)  # noqa: E731
    found = cuda.GpuKernel(program, [jnp.zeros(1).device], on_cpu)(shared, (), batch)
    ordered = np.sort(x + shared[0]) * np.arange(50, dtype=np.float32)
    running.assert_same_bits(found, (ordered, ordered.astype(np.int16)[:, ::-1], ~flags, batch[2]))
    spans = [(0, 32), (32, 64), (64, 70)] if blocks_at_once == 1 else [(0, 70)]
    assert [launch[2:] for launch in driver.launches[-len(spans) :]] == spans


@pytest.mark.parametrize(
    ("fault", "message", "engine"),
    [
        ({"corrupts": True}, "in a trial of 64 steps, its numbers differed", "cpu-kernel"),
        ({"fails_from": 1}, "cuCtxSynchronize returned 719", "cpu-kernel"),
        ({"fails_from": 5}, "cuCtxSynchronize returned 719", "cpu-kernel,cuda-kernel"),
        ({"capability": (6, 1)}, "compute capability 7.5 or later, not 6.1", "cpu-kernel"),
    ],
)
def test_after_a_fault_it_warns_once_and_the_cpu_goes_on(fault, message, engine, on_cpu, driver):
    vars(driver).update(fault)
    with pytest.warns(
        UserWarning, match=f"GPU kernel failed: .*{message}.* the CPU's kernel"
    ) as said:
        results = sweep()
    assert (len(said), results.attrs["engine"]) == (1, engine)
    xr.testing.assert_equal(results, on_cpu)
    with pytest.raises(ValueError, match=message):
        sweep(engine="kernel")


def test_missing_bindings_are_named(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.warns(UserWarning, match="install wqljax's `cuda` extra"):
        assert sweep().attrs["engine"] == "cpu-kernel"


@pytest.mark.parametrize(
    ("capability", "architecture"), [((7, 5), 75), ((8, 9), 80), ((12, 0), 90)]
)
def test_the_ptx_is_no_newer_than_the_gpu(capability, architecture, driver):
    driver.capability = capability
    assert cuda._device(jnp.zeros(1).device).target == cuda.Gpu(architecture)
