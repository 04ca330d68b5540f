"""Run a function of one run's arrays through the kernel generator, and through XLA."""

import dataclasses

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np

from tests.support import UNOPTIMISED
from wqljax.engines.kernel import cpu
from wqljax.engines.tracing import trace

# Two full vectors of 8 or one of 16, and a part of another.
RUNS = 19
HOST = cpu.host()
# 16 lanes use gathers and scatters, and 8 do not. LLVM compiles either for any processor.
OTHER_WIDTH = dataclasses.replace(HOST, width=8 if HOST.width == 16 else 16)


class QuicklyCompiled(cpu.Cpu):
    """The same LLVM IR, compiled without optimising the machine code.

    LLVM takes many seconds to order the instructions that emulate a wider processor's scatters.
    """

    def machine(self):
        return dataclasses.replace(HOST, is_hot=False).machine()


EACH_WIDTH = (HOST, QuicklyCompiled(**vars(OTHER_WIDTH)))


def other_processors():
    """The other width, and older instruction sets that this machine runs too."""
    features = llvm.get_host_cpu_features()
    older = {"avx2": ("haswell", 8), "sse4.2": ("nehalem", 4)}
    return [OTHER_WIDTH] + [
        dataclasses.replace(HOST, name=name, features="", width=width)
        for feature, (name, width) in older.items()
        if features.get(feature)
    ]


def traced(function, batch, shared=()):
    """`function(*shared, *run)`, with all of a run's arrays as its state."""
    run = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)
    return trace(lambda shared, _, state: function(*shared, *state), shared, (), run)


def by_kernel(program, batch, shared=(), target=HOST, in_lanes=True):
    kernel = cpu.CpuKernel(program, target)
    kernel._suits_lanes = lambda buffers: in_lanes
    return kernel(shared, (), jax.tree.map(np.array, batch))


def by_xla(function, batch, shared=()):
    """One run at a time, so that it shares no batching rule with the code under test."""

    def each_run(batch):
        return jax.lax.map(lambda run: function(*shared, *run), batch)

    return jax.jit(each_run, compiler_options=UNOPTIMISED)(batch)


def as_numbers(x):
    """NumPy's tests do not know that a bfloat16 can be NaN."""
    x = np.asarray(x)
    return x.astype(np.float32) if x.dtype in (jnp.bfloat16, np.float16) else x


def assert_same_bits(found, expected):
    """Any NaN equals any other, but -0 is not 0."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for k, pair in enumerate(zip(*map(jax.tree.leaves, (found, expected)), strict=True)):
        assert pair[0].dtype == pair[1].dtype
        ours, theirs = map(as_numbers, pair)
        np.testing.assert_array_equal(ours, theirs, f"result {k}", strict=True)
        if ours.dtype.kind == "f":
            signs = (np.signbit(x) & ~np.isnan(x) for x in (ours, theirs))
            np.testing.assert_array_equal(*signs, f"the signs of result {k}")


def at_both_widths(function, *batch, shared=(), targets=(HOST,)):
    """The kernel's results, which must be the same in lanes and alone."""
    program = traced(function, batch, shared)
    found = by_kernel(program, batch, shared, in_lanes=False)
    for target in targets:
        assert_same_bits(by_kernel(program, batch, shared, target), found)
    return found


def assert_as_xla(function, *batch, shared=(), targets=(HOST,), **tolerances):
    """With no tolerances, to the bit."""
    found = at_both_widths(function, *batch, shared=shared, targets=targets)
    expected = by_xla(function, batch, shared)
    if not tolerances:
        return assert_same_bits(found, expected)
    for k, pair in enumerate(zip(*map(jax.tree.leaves, (found, expected)), strict=True)):
        np.testing.assert_allclose(
            *map(as_numbers, pair), err_msg=f"result {k}", strict=True, **tolerances
        )
    return None


def whole_floats(seed, *shape, bound=9):
    """[RUNS, *shape]. Their sums and products are exact, so their order cannot matter."""
    return (
        np.random.default_rng(seed).integers(-bound, bound + 1, (RUNS, *shape)).astype(np.float32)
    )


def indices(seed, length, *shape):
    """[RUNS, *shape], many of them out of range, and some at the ends of int32."""
    random = np.random.default_rng(seed)
    found = random.integers(-length - 2, length + 3, (RUNS, *shape), np.int32)
    return np.where(
        random.random(found.shape) < 0.1, random.choice([-(2**31), 2**31 - 1], found.shape), found
    ).astype(np.int32)
