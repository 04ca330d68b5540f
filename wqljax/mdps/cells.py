"""Names and numbers, as people and spreadsheets write them."""

import math
import re
import unicodedata

# Zero-width spaces, direction marks and byte-order marks come along with pasted text.
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_TYPOGRAPHY = _INVISIBLE | str.maketrans("−–‒—‐‑－＋．，％’\u00a0\u2009\u202f", "-------+.,%'   ")
# Only three digits after a point could be thousands.
_PLAIN = re.compile(r"-?\d+(?:\.(?:\d{4,}|\d\d?))?(?:[eE][-+]?\d{1,3})?")
_FRACTION = re.compile(r"(\d{1,15}) ?/ ?([1-9]\d{0,14})")
# By decimal mark. Thousands come in threes, or in India in twos before the last three.
_UNSIGNED = {
    mark: re.compile(
        rf"(?=[{mark}]?\d)"
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?P<gap>[{other}' ])(?:\d{{2,3}}(?P=gap))*\d{{3}})"
        rf"(?:[{mark}](?P<part>\d*))?(?:[eE](?P<power>[-+]?\d{{1,3}}))? ?(?P<percent>%)?"
    )
    for mark, other in (".,", ",.")
}
_LONGEST_SHOWN = 60


def shown(cell: str) -> str:
    """For a message: quoted, short, and with no control character."""
    return repr(cell if len(cell) <= _LONGEST_SHOWN else f"{cell[:_LONGEST_SHOWN]}...")


def tidy_name(cell: str) -> str:
    """Without the differences that cannot be seen."""
    visible = cell if cell.isascii() else unicodedata.normalize("NFC", cell.translate(_INVISIBLE))
    return " ".join(visible.split())


def name_key(cell: str) -> str:
    """Equal for two spellings of one name."""
    return tidy_name(cell).casefold()


def readings(cell: str) -> tuple[float, float]:
    """A number's value if the decimal mark is a point, and if it is a comma. NaN if it has none.

    >>> readings("1,234"), readings("(12,5 €)"), readings("70%")
    ((1234.0, 1.234), (nan, -12.5), (0.7, 0.7))
    """
    # Most cells, and far quicker.
    if _PLAIN.fullmatch(cell):
        value = float(cell) + 0.0
        return value, math.nan if "." in cell else value
    sign, digits = _sign_and_digits(cell.translate(_TYPOGRAPHY))
    if fraction := _FRACTION.fullmatch(digits):
        value = sign * int(fraction[1]) / int(fraction[2])
        return value, value
    return _value(sign, digits, "."), _value(sign, digits, ",")


def _sign_and_digits(text: str) -> tuple[int, str]:
    """Accountants put a loss in brackets or a minus after it, and a currency on either side."""
    text = _without_currency(text)
    if text.startswith("(") and text.endswith(")"):
        return -1, _without_currency(text[1:-1])
    if text.startswith(("-", "+")):
        return (-1 if text[0] == "-" else 1), _without_currency(text[1:])
    if text.endswith("-"):
        return -1, _without_currency(text[:-1])
    return 1, text


def _without_currency(text: str) -> str:
    text = text.strip()
    symbols = "".join(end for end in text[:1] + text[-1:] if unicodedata.category(end) == "Sc")
    return text.strip(symbols).strip()


def _value(sign: int, digits: str, mark: str) -> float:
    parts = _UNSIGNED[mark].fullmatch(digits)
    if parts is None:
        return math.nan
    whole = parts["whole"].replace(parts["gap"] or " ", "")
    # Shifted as text, so that 70% is the very number that 0.7 is.
    power = int(parts["power"] or 0) - 2 * bool(parts["percent"])
    return sign * float(f"{whole}.{parts['part'] or ''}e{power}") + 0.0
