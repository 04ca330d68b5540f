"""bfloat16 and float16. A node holds one as a float32, which is rounded after every operation."""

import math

from wqljax.engines.kernel.scalars import Node, where

# The bits of the exponent, and of the mantissa.
TYPES = {"bf16": (8, 7), "f16": (5, 10)}
_LEAST_F16, _LEAST_NORMAL_F16 = 2.0**-24, 2.0**-14
# float32's exponent bias less float16's, in place in a float16.
_REBIAS = (127 - 15) << 10


def node_type(dtype: str) -> str:
    return "f32" if dtype in TYPES else dtype


def reduce_precision(x: Node, exponent_bits: int, mantissa_bits: int) -> Node:
    """A float32, rounded to the nearest of a narrower type that has no subnormal numbers."""
    rounded = x
    if (dropped := 23 - mantissa_bits) > 0:
        bits = x.view("u32")
        half = (bits >> dropped & 1) + ((1 << dropped - 1) - 1)
        rounded = ((bits + half) & -(1 << dropped)).view("f32")
    if exponent_bits < 8:
        bias, size = 2 ** (exponent_bits - 1) - 1, abs(rounded)
        size = where(size < 2.0 ** (1 - bias), 0, where(size >= 2.0 ** (1 + bias), math.inf, size))
        rounded = with_sign_of(x, size)
    return where(x.ne(x), x, rounded)


def rounded_to(x: Node, dtype: str) -> Node:
    if dtype not in TYPES:
        return x
    rounded = reduce_precision(x, *TYPES[dtype])
    if dtype == "bf16":
        return rounded
    # Just above a half, float32's spacing is that of float16's subnormal numbers.
    return where(abs(x) < _LEAST_NORMAL_F16, with_sign_of(x, (abs(x) + 0.5) - 0.5), rounded)


def encode(x: Node, dtype: str) -> Node:
    """What memory holds of a rounded number."""
    if dtype not in TYPES:
        return x
    top, size = x.view("u32") >> 16, abs(x)
    if dtype == "bf16":
        return where(x.ne(x), top | 0x40, top).to("u16")
    subnormal = (size + 0.5).view("u32") & 0x3FF
    bits = where(size < _LEAST_NORMAL_F16, subnormal, (size.view("u32") >> 13) - _REBIAS)
    return (where(x.ne(x), 0x7E00, bits.min(0x7C00)) | top & 0x8000).to("u16")


def decode(bits: Node, dtype: str) -> Node:
    if dtype not in TYPES:
        return bits
    wide = (bits.to("u32") << 16).view("f32")
    if dtype == "bf16":
        return wide
    size = bits.to("u32") & 0x7FFF
    normal = (size + _REBIAS << 13 | where(size >= 0x7C00, size.like(0xFF << 23), 0)).view("f32")
    return with_sign_of(wide, where(size < 0x400, size.to("f32") * _LEAST_F16, normal))


def with_sign_of(signed: Node, size: Node) -> Node:
    return size.code.apply("copysign", size, signed)
