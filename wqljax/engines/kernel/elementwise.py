"""StableHLO's elementwise operations on nodes, with XLA's results where the standard is silent."""

import math
import operator
from collections.abc import Callable

import numpy as np

from wqljax.engines.kernel import UnsupportedError, elementary, half_precision
from wqljax.engines.kernel.half_precision import node_type, rounded_to, with_sign_of
from wqljax.engines.kernel.scalars import BITS, Node, where
from wqljax.engines.kernel.stablehlo import Operation

Rule = Callable[..., Node]


def rule_for(operation: Operation) -> Rule:
    """The function from the operands' entries to the result's."""
    name, attributes = operation.name, operation.attributes
    source, target = operation.operands[0].dtype, operation.results[0].dtype
    if name in _OF_FLOAT32 and source == "f64":
        raise UnsupportedError(f"the operation {name} in float64")
    if name == "compare":
        return _comparison(attributes["comparison_direction"], attributes.get("compare_type"))
    if name == "convert":
        return lambda x: convert(x, target)
    if name == "reduce_precision":
        bits = attributes["exponent_bits"], attributes["mantissa_bits"]
        return lambda x: half_precision.reduce_precision(x, *bits)
    rule = _RULES[name]
    if target in half_precision.TYPES and name not in _EXACT:
        return lambda *nodes: rounded_to(rule(*nodes), target)
    return rule


def convert(x: Node, dtype: str) -> Node:
    if not x.is_float or dtype[0] not in "iu":
        return rounded_to(x.to(node_type(dtype)), dtype)
    # It saturates, and NaN gives 0.
    limits = np.iinfo(f"{dtype[0]}{BITS[dtype] // 8}")
    is_low, is_high = x <= float(limits.min), x >= float(limits.max + 1)
    inside = where((x > float(limits.min)) & ~is_high, x, 0).to(dtype)
    return where(is_low, limits.min, where(is_high, limits.max, inside))


def add(a: Node, b: Node) -> Node:
    return a | b if a.dtype == "bool" else a + b


def _divide(a: Node, b: Node) -> Node:
    if a.is_float:
        return a / b
    quotient = a / _safe_divisor(b)
    return where(b.eq(0), -1, where(b.eq(-1), -a, quotient) if a.dtype[0] == "i" else quotient)


def _remainder(a: Node, b: Node) -> Node:
    if a.is_float:
        return elementary.remainder(a, b)
    return where(b.eq(0), a, a % _safe_divisor(b))


def _safe_divisor(b: Node) -> Node:
    return where(b.eq(0) | b.eq(-1) if b.dtype[0] == "i" else b.eq(0), 1, b)


def _extreme(name: str) -> Rule:
    """NaN wins, and -0 is below +0."""
    beats, on_bits = (operator.gt, operator.and_) if name == "max" else (operator.lt, operator.or_)

    def rule(a: Node, b: Node) -> Node:
        if not a.is_float:
            return a.code.apply(name, a, b)
        a, b = (b, a) if a.is_constant else (a, b)
        found, bits = where(beats(b, a), b, a), f"u{BITS[a.dtype]}"
        if b.is_constant and abs(b.number) > 0:
            return found
        tied = on_bits(a.view(bits), b.view(bits)).view(a.dtype)
        return where(b.ne(b), b, where(a.eq(b), tied, found))

    return rule


_maximum, _minimum = _extreme("max"), _extreme("min")


def _comparison(direction: str, kind: str | None) -> Rule:
    compare = {"EQ": Node.eq, "NE": Node.ne}.get(direction) or getattr(operator, direction.lower())
    if kind == "TOTALORDER":
        return lambda a, b: compare(_rank(a), _rank(b))
    return compare


def _rank(x: Node) -> Node:
    """An integer that orders all floats, from -NaN to NaN."""
    if not x.is_float:
        return x
    width = BITS[x.dtype]
    bits = x.view(f"i{width}")
    return bits ^ (bits >> width - 1) & (1 << width - 1) - 1


def _shift(kind: str, shift: Callable[[Node, Node], Node]) -> Rule:
    """`kind` is "i" for the shift that keeps the sign. Any shift may be longer than the type."""

    def rule(a: Node, b: Node) -> Node:
        width = BITS[a.dtype]
        dtype, count = f"{kind}{width}", b.view(f"u{width}")
        shifted = shift(a.view(dtype), count.min(width - 1).view(dtype)).view(a.dtype)
        return shifted if kind == "i" else where(count < width, shifted, 0)

    return rule


def _sign(x: Node) -> Node:
    if not x.is_float:
        return x.min(1).max(-1) if x.dtype[0] == "i" else x.min(1)
    return where(abs(x) > 0, with_sign_of(x, x.like(1)), x)


def _round_away(x: Node) -> Node:
    below = abs(x).apply("floor")
    return with_sign_of(x, where(abs(x) - below >= 0.5, below + 1, below))


def _power(x: Node, y: Node) -> Node:
    if not x.is_float:
        raise UnsupportedError("the operation power on integers")
    return elementary.power(x, y)


def _instruction(name: str) -> Rule:
    return lambda x: x.apply(name)


_OF_FLOAT32: dict[str, Rule] = {
    "atan2": elementary.atan2,
    "cbrt": elementary.cbrt,
    "cosine": elementary.cos,
    "exponential": elementary.exp,
    "exponential_minus_one": elementary.expm1,
    "log": elementary.log,
    "log_plus_one": elementary.log1p,
    "logistic": lambda x: 1 / (1 + elementary.exp(-x)),
    "power": _power,
    "remainder": _remainder,
    "sine": elementary.sin,
    "tan": elementary.tan,
    "tanh": elementary.tanh,
}
# Their results need no rounding to half precision.
_EXACT: dict[str, Rule] = {
    "abs": lambda x: x if x.dtype[0] == "u" else abs(x),
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "maximum": _maximum,
    "minimum": _minimum,
    "negate": operator.neg,
    "select": where,
    "sign": _sign,
}
_RULES: dict[str, Rule] = {
    **_OF_FLOAT32,
    **_EXACT,
    "add": add,
    "and": operator.and_,
    "ceil": _instruction("ceil"),
    "count_leading_zeros": _instruction("ctlz"),
    "divide": _divide,
    "floor": _instruction("floor"),
    "is_finite": lambda x: abs(x) < math.inf,
    "multiply": operator.mul,
    "not": operator.invert,
    "or": operator.or_,
    "popcnt": _instruction("ctpop"),
    "round_nearest_afz": _round_away,
    "round_nearest_even": _instruction("roundeven"),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "shift_left": _shift("u", operator.lshift),
    "shift_right_arithmetic": _shift("i", operator.rshift),
    "shift_right_logical": _shift("u", operator.rshift),
    "sqrt": _instruction("sqrt"),
    "subtract": operator.sub,
    "xor": operator.xor,
}
NAMES = frozenset((*_RULES, "compare", "convert", "reduce_precision"))
