import jax
import pytest
from jax._src import compiler

_QUICK_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


@pytest.fixture
def quick_xla(monkeypatch):
    """Make XLA compile about three times as fast. Do not use it to test XLA's own rounding.

    JAX has no public way to give these options to eager calls, or to a jit inside the package.
    """
    # An unknown option is an error, and these were tried only with JAX 0.10.
    if jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 11):
        return
    original = compiler.get_compile_options

    def with_quick_options(*arguments, env_options_overrides=None, **keywords):
        overrides = _QUICK_OPTIONS | dict(env_options_overrides or {})
        return original(*arguments, env_options_overrides=overrides, **keywords)

    monkeypatch.setattr(compiler, "get_compile_options", with_quick_options)
