"""What several test files share. Importing it makes JAX quicker, in a test's subprocess too."""

import contextlib
import functools
import gc
import importlib.util
import itertools
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from jax._src import compiler
from jax._src.interpreters import mlir

import wqljax as wq
from tests import threefry
from wqljax.engines import vmap
from wqljax.engines.recent import Recent

ROOT = Path(__file__).parent.parent
STORED_V1 = ROOT / "tests" / "data" / "results_v1.nc"
STORED_V1_RECORDS = STORED_V1.with_name("results_v1_records.nc")

# Options with which XLA compiles about three times as fast for a CPU, and their defaults. The code
# runs more slowly and rounds differently. An unknown option is an error, and the last two were
# tried only with JAX 0.10.
UNOPTIMISED = {"xla_backend_optimization_level": 0}
XLA_DEFAULTS = {"xla_backend_optimization_level": 3}
if jax.__version_info__ < (0, 11):
    UNOPTIMISED |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
    XLA_DEFAULTS |= {
        "xla_cpu_use_fusion_emitters": True,
        "xla_cpu_parallel_codegen_split_count": 32,
    }
quick_jit = functools.partial(jax.jit, compiler_options=UNOPTIMISED)

# XLA reads its flags when it starts, so a plug-in is the only sign of an accelerator until then.
_HAS_PLUGIN = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
_ON_CPU = os.environ.get("JAX_PLATFORMS") == "cpu" or not _HAS_PLUGIN
COMPILES_QUICKLY = _ON_CPU and jax.__version_info__ < (0, 11)


class _ThreadContext(threading.local):
    """One MLIR context for each thread. JAX would spend 6 ms on a new one for each program."""

    def __init__(self, make_context):
        self._context = make_context()

    def __call__(self):
        return self._context


if COMPILES_QUICKLY:
    threefry.install()
    mlir.make_ir_context = _ThreadContext(mlir.make_ir_context)
    jax.config.update("jax_traceback_in_locations_limit", 0)

# Tracing makes millions of objects that stay, and the default passes over them far too often.
gc.set_threshold(50_000, 20, 20)

# Neither JAX's caches in memory nor the vmap engine's notice a change of XLA's options.
_USES_XLA_DEFAULTS = jax.make_user_context(False)
_COMPILED_WITH_XLA_DEFAULTS = Recent()

VARIANTS = [
    {"family": family, "exploration": exploration, "estimator": estimator}
    for family, exploration, estimator in itertools.product(
        ("gaussian", "particles"), ("optimistic", "posterior"), ("mean", "optimistic", "posterior")
    )
]


@contextlib.contextmanager
def xla_defaults():
    """Compile with a user's options, whatever XLA_FLAGS says. Subprocesses are not affected.

    JAX has no public way to give options to eager calls, or to a jit inside the package.
    """
    original, before = compiler.get_compile_options, _USES_XLA_DEFAULTS.get_global()

    def with_defaults(*arguments, env_options_overrides=None, **keywords):
        overrides = XLA_DEFAULTS | dict(env_options_overrides or {})
        return original(*arguments, env_options_overrides=overrides, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", with_defaults)
        patch.setattr(vmap, "_COMPILED", _COMPILED_WITH_XLA_DEFAULTS)
        # A `with` block would set it for this thread only, and each device has its own thread.
        _USES_XLA_DEFAULTS.set_global(True)
        try:
            yield
        finally:
            _USES_XLA_DEFAULTS.set_global(before)


def each_of(variants):
    return pytest.mark.parametrize("variant", variants, ids=lambda x: "-".join(x.values()))


def random_task(seed=0, horizon=7):
    """Four states, the last terminal, three actions, and rewards of both signs."""
    random = np.random.default_rng(seed)
    return wq.FiniteMDP.from_arrays(
        random.dirichlet([3, 3, 3, 1], (4, 3)),
        random.uniform(-1, 2, (4, 3, 4)),
        initial=[0.25, 0.75, 0, 0],
        terminal=[False, False, False, True],
        discount=0.9,
        horizon=horizon,
    )


def made_up_results(returns, dims=("seed", "epoch"), uniform=10.0, best=30.0, **labels):
    """Results laid out as a sweep's are, whose regret is 100 less the return."""
    returns = np.asarray(returns, np.float32)
    coords = {dim: np.arange(size) for dim, size in zip(dims, returns.shape, strict=True)} | labels
    per_task = ["task"] * np.ndim(best)
    return xr.Dataset(
        {
            "online_return": (dims, returns),
            "regret": (dims, 100 - np.nan_to_num(returns)),
            "uniform_return": (per_task, uniform),
            "best_return": (per_task, best),
        },
        coords | {"step": ("epoch", 1_000 * (coords["epoch"] + 1))},
        {"format_version": 1, "wqljax_version": "0.1.0", "experiment": "{}"},
    )


def start_python(*arguments, cwd=None):
    """A new interpreter with as many devices as this one, so that they share compiled code."""
    devices = str(len(jax.local_devices(backend="cpu")))
    variables = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": devices}
    return subprocess.Popen([sys.executable, *arguments], cwd=cwd, env=variables)


def start_command(*words):
    """The command line in a new interpreter that compiles as this one does."""
    return start_python("-c", "import tests.support, wqljax.cli.main as m; exit(m.main())", *words)


def run_python(*arguments, cwd=ROOT, import_from=ROOT):
    """What a new interpreter prints. It must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(import_from)},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_processes(*arguments, cwd):
    """Two interpreters that the environment sets up as a cluster on loopback.

    Returns each one's exit status, output and errors.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}

    def run(rank):
        own = {"PYTHONPATH": str(ROOT), "JAX_PROCESS_ID": str(rank), "JAX_NUM_CPU_DEVICES": "1"}
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | cluster | own,
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))
