"""A quicker `jax.jit` for tests whose time would all go to compiling."""

import functools

import jax

_OPTIONS = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False

# XLA still simplifies and fuses the program, but does not optimise the machine code. Fused
# multiply-adds are then rarer, so a test of rounding must use the plain `jax.jit`.
quick_jit = functools.partial(jax.jit, compiler_options=_OPTIONS)
