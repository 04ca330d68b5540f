"""Each elementwise operation at its edges against XLA, and elementary functions against NumPy."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from tests.engines.running import as_numbers, assert_as_xla, assert_same_bits, at_both_widths

LARGEST, LEAST = np.finfo(np.float32).max, np.finfo(np.float32).tiny
SIZES = [0, LEAST, 1e-20, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 127.5, 255, 256, 65_536, 8_388_609]
SIZES += [2**31 - 128, 2**31, 2**32 - 256, 2**32, 1e20, LARGEST, np.inf]
FLOATS = np.array([*SIZES, *(-np.float64(SIZES)), np.nan], np.float32)
INTEGER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]
COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]


def integers(dtype):
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    edges = [0, 1, 2, 3, 7, bits - 1, bits, bits + 1, -1, -2, -7, low, low + 1, high - 1, high]
    return np.array(edges).astype(dtype)


def pairs(values):
    return [np.array(x, values.dtype) for x in zip(*itertools.product(values, values), strict=True)]


def test_float_arithmetic_is_exact():
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, lax.rem, *COMPARISONS]
    unary = [lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.sqrt, lax.is_finite, lax.round]
    unary += [jnp.rint, jnp.square, lambda x: lax.max(x, 0.0), lambda x: lax.min(2.0, x)]

    def function(x, y):
        return [f(x, y) for f in binary], [f(x) for f in unary], lax.clamp(-1.0, x, y)

    assert_as_xla(function, *pairs(FLOATS))


def test_a_remainder_is_exact_at_any_scale():
    random = np.random.default_rng(0)
    x, y = np.float32(random.normal(size=(2, 5_000)) * 10.0 ** random.uniform(-25, 37, (2, 5_000)))
    assert_same_bits(at_both_widths(lax.rem, x, y), np.fmod(x, y))


@pytest.mark.parametrize("dtype", INTEGER_TYPES)
def test_integers_wrap_and_survive_division_by_zero_and_long_shifts(dtype):
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, *COMPARISONS]
    binary += [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_left]
    binary += [lax.shift_right_logical, lax.shift_right_arithmetic]
    unary = [lax.neg, jnp.abs, lax.sign, lax.bitwise_not, lax.population_count, lax.clz]
    edges = integers(dtype)

    def function(x, y):
        # The generator simplifies an operation with one constant, and works out one with two.
        halves = [[f(x, c), f(c, x)] for f in binary for c in edges[[0, 1, 8]]]
        folded = [f(edges, np.roll(edges, 6)) for f in binary]
        return (
            [f(x, y) for f in binary],
            [f(x) for f in unary],
            jnp.array(halves, dtype),
            jnp.array(folded, dtype),
        )

    assert_as_xla(function, *pairs(edges))


def test_booleans():
    binary = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.max, lax.min, *COMPARISONS]

    def function(x, y):
        return [f(x, other) for f in binary for other in (y, np.True_, np.False_)], ~x

    assert_as_xla(function, *pairs(np.array([False, True])))


@pytest.mark.parametrize("source", ["bool", *INTEGER_TYPES, "float32", "bfloat16", "float16"])
def test_conversions_saturate(source):
    with np.errstate(over="ignore"):
        values = integers(source) if "int" in source else FLOATS.astype(jnp.dtype(source))
    targets = ["bool", *INTEGER_TYPES, "float32", "bfloat16", "float16"]
    assert_as_xla(lambda x: [x.astype(target) for target in targets], values)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_rounds_after_every_operation(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        # Subnormal bfloat16s are subnormal float32s too, and so count as 0.
        every = every[~(abs(as_numbers(every)) < 1e-18)]
        other = np.random.default_rng(0).permutation(every)
        expected = [
            every + other,
            every * other,
            (every - other) + other,
            every.view(np.uint16) >> 15,
        ]
    found = at_both_widths(
        lambda x, y: [x + y, x * y, (x - y) + y, x.view(jnp.uint16) >> 15], every, other
    )
    assert_same_bits(found, expected)


def test_bit_casts_and_reduced_precision():
    def function(x):
        parts = [lax.bitcast_convert_type(x, dtype) for dtype in ("int32", "uint8", "uint16")]
        rounded = [lax.reduce_precision(x, *bits) for bits in ((5, 10), (8, 7), (4, 3), (8, 23))]
        return parts, lax.bitcast_convert_type(parts[1][::-1], "uint32"), rounded

    assert_as_xla(function, FLOATS)


def spread(low, high, signed=True):
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], 20_000) if signed else 1
    return np.float32(signs * np.exp(random.uniform(np.log(low), np.log(high), 20_000)))


ELEMENTARY = {
    "exp": (lax.exp, np.exp, spread(1e-9, 87)),
    "expm1": (lax.expm1, np.expm1, spread(1e-30, 88)),
    "log": (lax.log, np.log, np.append(spread(1e-37, 1e38, False), 1 + spread(1e-7, 0.9))),
    "log1p": (lax.log1p, np.log1p, np.append(spread(1e-30, 1e38, False), spread(1e-9, 0.999))),
    "tanh": (lax.tanh, np.tanh, spread(1e-30, 100)),
    "logistic": (lax.logistic, scipy.special.expit, spread(1e-9, 80)),
    "cbrt": (lax.cbrt, np.cbrt, spread(1e-37, 1e38)),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), spread(1e-37, 1e38, False)),
    **{
        name: (
            getattr(lax, name),
            getattr(np, name),
            np.append(spread(1e-30, 1e38), spread(0.1, 99)),
        )
        for name in ("sin", "cos", "tan")
    },
}


def units_in_last_place(found, exact):
    return abs(found - exact) / np.spacing(abs(exact).astype(np.float32))


@pytest.mark.parametrize("name", ELEMENTARY)
def test_elementary_functions_are_within_three_units_in_the_last_place(name):
    function, exact, inputs = ELEMENTARY[name]
    assert (
        units_in_last_place(at_both_widths(function, inputs), exact(np.float64(inputs))).max() < 3
    )
    with np.errstate(all="ignore"):
        expected = exact(np.float64(FLOATS)).astype(np.float32)
    found = at_both_widths(function, FLOATS)
    np.testing.assert_allclose(found, expected, rtol=4e-7, atol=2 * LEAST)
    assert (np.signbit(found) == np.signbit(expected))[FLOATS == 0].all()


def test_powers_and_angles():
    base, exponent = spread(1e-3, 1e3, False), spread(1e-3, 12)[::-1]
    found = at_both_widths(lambda x, y: (lax.pow(x, y), lax.atan2(y, x - 1)), base, exponent)
    assert units_in_last_place(found[0], np.float64(base) ** exponent).max() < 0.51
    assert units_in_last_place(found[1], np.arctan2(np.float64(exponent), base - 1)).max() < 0.51
    edges = {"rtol": 2e-7, "atol": 2 * LEAST}
    assert_as_xla(
        lambda x, y: (lax.pow(x, y), lax.atan2(x, y)), *pairs(FLOATS[abs(FLOATS) != LEAST]), **edges
    )


def test_special_functions_agree_with_xla():
    functions = [lax.erf, lax.erfc, lax.erf_inv, lax.lgamma, lax.digamma, lax.sinh, lax.cosh]
    functions += [lax.asin, lax.acos, lax.atan, lax.asinh, lax.acosh, lax.atanh, lax.bessel_i1e]
    inputs = np.float32([-np.inf, -1, 0, 1, np.inf, np.nan, *spread(1e-3, 0.99)[:99], 1.7, 9, 40])
    assert_as_xla(lambda x: [f(x) for f in functions], inputs, rtol=3e-4, atol=1e-6)


def test_subnormal_numbers_count_as_zero_in_a_kernel_and_nowhere_else():
    assert not at_both_widths(lambda x: x * 0.25, np.full(19, LEAST)).any()
    assert LEAST * np.float32(0.25) > 0
