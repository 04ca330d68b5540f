import os
import tempfile

import jax
import pytest

import wqljax as wq

# Two on any machine, so that every sweep in the tests is split across devices.
wq.use_cpu_devices(2)

# Commands keep compiled code here and not in the home folder, and later tests reuse it.
_COMPILED = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["JAX_COMPILATION_CACHE_DIR"] = _COMPILED.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", _COMPILED.name)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles something."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
