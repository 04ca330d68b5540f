"""A fixture for test files that compile many programs and run each briefly.

Importing `unoptimized` turns it on for the whole file.
"""

import jax
import pytest

_FLAG = "jax_disable_most_optimizations"


@pytest.fixture(autouse=True)
def unoptimized():
    """Skip LLVM's optimisation passes, which take most of the time of a compilation."""
    before = jax.config.values[_FLAG]
    jax.config.update(_FLAG, True)
    yield
    jax.config.update(_FLAG, before)
