"""Elementary functions of a float32, in IEEE arithmetic alone, so every processor rounds alike.

Each is within a few units in the last place. Subnormal numbers count as 0, as they do in XLA.
"""

import functools
import math
from collections.abc import Sequence

from wqljax.engines.kernel.half_precision import with_sign_of
from wqljax.engines.kernel.scalars import Node, where

# Its product with any exponent of a float32 is exact.
_LN_2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN_2_LOW = math.log(2) - _LN_2_HIGH
# The first 256 bits of 2/π.
_TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB_DEBBC561
# For each float type: its integer type, and the bits of its mantissa and its exponent's bias.
_FORMATS = {"f32": ("i32", 23, 127), "f64": ("i64", 52, 1023)}


def exp(x: Node) -> Node:
    """Also of a float64, to 1e-11, but with the range of a float32."""
    integer, mantissa_bits, bias = _FORMATS[x.dtype]
    x = where(x < -104, -104, where(x > 89, 89, x))
    # The sum has the nearest whole number in its last bits.
    rounder = x.like(1.5 * 2**mantissa_bits)
    shifted = x * (1 / math.log(2)) + rounder
    octaves, whole = shifted.view(integer) - rounder.view(integer), shifted - rounder
    rest = (x - whole * _LN_2_HIGH) - whole * _LN_2_LOW
    # In two halves, since the power itself may overflow where the result does not.
    halves = (octaves >> 1, octaves - (octaves >> 1))
    first, second = ((half + bias << mantissa_bits).view(x.dtype) for half in halves)
    return (1 + _expm1_near_0(rest)) * first * second


def expm1(x: Node) -> Node:
    return with_sign_of(x, where(abs(x) < 0.4, _expm1_near_0(x), exp(x) - 1))


def _expm1_near_0(x: Node) -> Node:
    terms = range(2, 8 if x.dtype == "f32" else 11)
    return x + x * x * _polynomial([1 / math.factorial(k) for k in terms], x)


def log(x: Node) -> Node:
    """Also of a float64. With x = 2^octaves·(1 + f), ln(1 + f) is 2·artanh(f / (2 + f))."""
    integer, mantissa_bits, _ = _FORMATS[x.dtype]
    bits = x.view(integer)
    octaves = (bits - x.like(math.sqrt(0.5)).view(integer)) >> mantissa_bits
    f = (bits - (octaves << mantissa_bits)).view(x.dtype) - 1
    s, whole = f / (2 + f), octaves.to("i32").to(x.dtype)
    series = [2 / k for k in range(3, 11 if x.dtype == "f32" else 17, 2)]
    near_1 = f - s * (f - s * s * _polynomial(series, s * s))
    found = whole * _LN_2_HIGH + (near_1 + whole * _LN_2_LOW)
    at_most_0 = where(x.eq(0), x.like(-math.inf), math.nan)
    return where(x > 0, where(x < math.inf, found, x), at_most_0)


def log1p(x: Node) -> Node:
    total = 1 + x
    lost = (x - (total - 1)) / total
    return where(total.eq(1), x, log(total) + where(lost.eq(lost), lost, 0))


def tanh(x: Node) -> Node:
    grown = expm1(2 * where(abs(x) > 10, 10, abs(x)))
    return with_sign_of(x, grown / (grown + 2))


def cbrt(x: Node) -> Node:
    return with_sign_of(x, power(abs(x), x.code.constant("f64", 1 / 3)))


def power(x: Node, y: Node) -> Node:
    """Through float64, since the exponent magnifies the logarithm's error."""
    size = exp(y.to("f64") * log(abs(x).to("f64"))).to("f32")
    is_whole, half = y.apply("floor").eq(y), y * 0.5
    is_odd = is_whole & half.apply("floor").ne(half)
    found = where(is_odd, with_sign_of(x, size), size)
    found = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, found)
    return where(y.eq(0) | x.eq(1) | (x.eq(-1) & abs(y).eq(math.inf)), 1, found)


def sin(x: Node) -> Node:
    return _sine_and_cosine(x)[0].to("f32")


def cos(x: Node) -> Node:
    return _sine_and_cosine(x)[1].to("f32")


def tan(x: Node) -> Node:
    sine, cosine = _sine_and_cosine(x)
    return (sine / cosine).to("f32")


def _sine_and_cosine(x: Node) -> tuple[Node, Node]:
    """In float64. Quarter turns are counted in fixed point, which is exact at any size of `x`."""
    bits = abs(x).view("u32")
    mantissa = (bits & 0x7FFFFF | 0x800000).to("u64")
    # Earlier bits of 2/π add only whole turns. `first` counts from 32 places before the point.
    first = (bits >> 23).max(120) - 120
    words = [_TWO_OVER_PI >> 32 * (8 - k) & 0xFFFFFFFF for k in range(9)]

    def word(k: int) -> Node:
        pair = mantissa.like(0)
        for start in range(5):
            both = words[start + k] << 32 | words[start + k + 1]
            pair = where((first >> 5).eq(start), both, pair)
        return (pair << (first & 31).to("u64")) >> 32

    # Two bits of quarter turns, and 62 of a fraction.
    turns = (mantissa * word(0) << 32) + mantissa * word(1) + (mantissa * word(2) >> 32)
    is_small = abs(x) < 0.5
    quarters = where(is_small, 0, (turns + (1 << 61) >> 62).to("u32"))
    fraction = (turns << 2).view("i64").to("f64") * (math.pi / 2**65)
    rest = where(is_small, abs(x).to("f64"), where(abs(x) < math.inf, fraction, math.nan))

    def series(first: int) -> Node:
        terms = [(-1) ** k / math.factorial(first + 2 * k) for k in range(6)]
        return _polynomial(terms, rest * rest)

    sine, cosine, is_turned = rest * series(1), series(0), (quarters & 1).ne(0)
    sine, cosine = where(is_turned, cosine, sine), where(is_turned, -sine, cosine)
    is_opposite = quarters >= 2
    is_negative = is_opposite ^ (x.view("i32") < 0)
    return where(is_negative, -sine, sine), where(is_opposite, -cosine, cosine)


def atan2(y: Node, x: Node) -> Node:
    rise, run = abs(y).to("f64"), abs(x).to("f64")
    is_steep = rise > run
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    slope = where(rise.eq(run), rise.ne(0).to("f64"), slope)
    # Past 22.5°, measure from 45°.
    is_far = slope > math.tan(math.pi / 8)
    t = where(is_far, (slope - 1) / (slope + 1), slope)
    angle = t * _polynomial([(-1) ** k / (2 * k + 1) for k in range(11)], t * t)
    angle = where(is_far, math.pi / 4 + angle, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return with_sign_of(y, where(x.view("i32") < 0, math.pi - angle, angle).to("f32"))


def remainder(x: Node, y: Node) -> Node:
    """Exact, with the sign of `x`: long division, 24 bits of the quotient at a time."""
    rest, divisor = abs(x).to("f64"), abs(y).to("f64")
    for shift in range(240, -1, -24):
        multiple = divisor * 2.0**shift
        rest -= (rest / multiple).apply("floor") * multiple
    return where(abs(x) < abs(y), x, with_sign_of(x, rest.to("f32")))


def _polynomial(coefficients: Sequence[float], x: Node) -> Node:
    """With the constant term first."""
    *lower, highest = coefficients
    return functools.reduce(lambda total, c: total * x + c, lower[::-1], x.like(highest))
