import gc
import os
import tempfile

import jax
import pytest
from jax._src import compiler

import wqljax as wq
from tests.support import UNOPTIMISED
from wqljax.engines.kernel import build
from wqljax.engines.recent import Recent

# Two on any machine, so that every sweep in the tests is split across devices.
wq.use_cpu_devices(2)

# Tracing makes millions of objects that stay, and the default passes over them far too often.
gc.set_threshold(50_000, 20, 20)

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
def quick_xla(monkeypatch):
    """Make XLA compile about three times as fast. Do not use it to test XLA's own rounding.

    JAX has no public way to give options to eager calls, or to a jit inside the package.
    """
    # An unknown option is an error, and these were tried only with JAX 0.10.
    if jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 11):
        return
    original = compiler.get_compile_options
    quick = UNOPTIMISED | {"xla_cpu_parallel_codegen_split_count": 1}

    def with_quick_options(*arguments, env_options_overrides=None, **keywords):
        overrides = quick | dict(env_options_overrides or {})
        return original(*arguments, env_options_overrides=overrides, **keywords)

    monkeypatch.setattr(compiler, "get_compile_options", with_quick_options)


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
