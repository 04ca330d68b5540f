import dataclasses
import os
import tempfile

import jax
import pytest

import wqljax as wq
from tests.support import COMPILES_QUICKLY, UNOPTIMISED, xla_defaults
from wqljax.engines.kernel import build, cpu
from wqljax.engines.recent import Recent

# Most of the tests' time is XLA's compiling, so they and their subprocesses use its quick options.
if COMPILES_QUICKLY and "PYTEST_XDIST_WORKER" not in os.environ:
    _FLAGS = [f"--{name}={value}".lower() for name, value in UNOPTIMISED.items()]
    os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, *os.environ.get("XLA_FLAGS", "").split()])

# Two on any machine, so that every sweep in the tests is split across devices.
wq.use_cpu_devices(2)

# For workers and commands. An idle OpenBLAS thread spins, on a core that another worker needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Compiled code is kept here and not in the home folder. Workers and commands inherit the folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _COMPILED = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["WQLJAX_CACHE_DIR"] = os.path.join(_COMPILED.name, "kernels")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _COMPILED.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_modifyitems(items):
    """Run the files with the longest tests first, so that no worker waits for one at the end."""
    slowest = ("test_docs.py", "test_notebooks.py", "test_packaging.py")
    items.sort(key=lambda item: item.path.name not in slowest)


@pytest.fixture
def default_xla():
    """Compile with XLA's default options, for a test whose subject is how XLA rounds."""
    with xla_defaults():
        yield


@pytest.fixture
def quick_kernels(monkeypatch):
    """Compile the step loop without lanes or optimisation, for a short run. No bit changes."""
    compile = cpu.compile
    monkeypatch.setattr(cpu, "compile", lambda traced, is_hot: compile(traced, is_hot=False))


@pytest.fixture
def kernels_without_lanes(monkeypatch):
    """Compile only the optimised code for one run, for a test of long runs in narrow batches."""
    compile, target = cpu.compile, dataclasses.replace(cpu.host(), width=1)

    def without_lanes(traced, is_hot):
        return cpu.CpuKernel(traced, target) if is_hot else compile(traced, is_hot=False)

    monkeypatch.setattr(cpu, "compile", without_lanes)


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one whenever XLA or the kernel generator compiles something."""
    seen, scheduled = [], build.scheduled

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    def generate(traced, module):
        seen.append(traced)
        return scheduled(traced, module)

    monkeypatch.setattr(build, "scheduled", generate)
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def own_caches(monkeypatch, tmp_path):
    """Empty caches. Call it to forget what is in memory, as a new process would."""

    def forget():
        monkeypatch.setattr(build, "_BY_PROGRAM", Recent())
        monkeypatch.setattr(build, "_BY_DIGEST", Recent())

    monkeypatch.setenv("WQLJAX_CACHE_DIR", str(tmp_path / "kernels"))
    forget()
    return forget
