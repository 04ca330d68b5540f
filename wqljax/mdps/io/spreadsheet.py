"""Find a table's columns in a CSV file, as a spreadsheet saves it."""

import array
import collections
import contextlib
import csv
import difflib
import io
import itertools
import math
import operator
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

# As many as a spreadsheet holds.
MOST_ROWS = 1_048_576
_HEADER_WITHIN, _HEADER_WITHIN_CHARACTERS = 100, 500_000
# Read after the last row. A quote that is never closed swallows it.
_END = "\0end"

# Each column's name, and the other headings that it may have.
Headings = Mapping[str, Sequence[str]]


class Column(NamedTuple):
    # Each distinct cell once, as they first appear, and each row's place among them.
    cells: list[str]
    places: np.ndarray


class Sheet(NamedTuple):
    # Numbered as a spreadsheet does: from 1, with titles and blank rows counted.
    rows: np.ndarray
    columns: dict[str, Column]
    separator: str


class _Header(NamedTuple):
    row: int
    cells: list[str]
    separator: str
    places: dict[str, list[int]]


def read_sheet(text: str, required: Headings, optional: Headings, lookalikes: Headings) -> Sheet:
    """The cells under these headings, less the rows in which all of them are blank.

    `lookalikes` are headings that may or may not mean an optional column, and get a warning.
    """
    lines = text.count("\n") + text.count("\r") - text.count("\r\n")
    lines += not text.endswith(("\n", "\r"))
    if lines > MOST_ROWS:
        raise ValueError(f"the file has {lines:,} lines; the limit is {MOST_ROWS:,}")
    header = _find_header(text[:_HEADER_WITHIN_CHARACTERS], {**required, **optional})
    _check_header(header, required)
    _warn_of_unread_columns(header, optional, lookalikes)
    places = [place for (place,) in header.places.values()]
    width = max(places) + 1
    seen = [collections.defaultdict[str, int](itertools.count().__next__) for _ in places]
    rows, numbered = array.array("i"), array.array("i")
    for row, cells in itertools.islice(_rows(text, header.separator), header.row, None):
        if len(cells) > len(header.cells) and "".join(cells[width:]).strip():
            raise ValueError(
                f"row {row} has {len(cells)} cells, but the header has {len(header.cells)}; "
                f"a name or number with {header.separator!r} in it needs double quotes"
            )
        cells += [""] * (width - len(cells))
        wanted = [cells[place].strip() for place in places]
        if any(wanted):
            rows.append(row)
            numbered.extend(map(operator.getitem, seen, wanted))
    if not rows:
        raise ValueError(f"there are no rows below the header, in row {header.row}")
    columns = map(Column, map(list, seen), np.array(numbered).reshape(len(rows), -1).T)
    return Sheet(np.array(rows), dict(zip(header.places, columns, strict=True)), header.separator)


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.chain(io.StringIO(text, newline=""), [_END])
    row = 0
    with contextlib.suppress(csv.Error):
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                break
            row += 1
            yield row, cells
    raise ValueError(f"row {row + 1} has a quote that is never closed, or a cell that is too long")


def _find_header(text: str, headings: Headings) -> _Header:
    """The row and separator that give the most headings. Of equals, the first."""
    best = _Header(0, [], ",", {})
    for separator in ",;\t":
        # Under the wrong separator a row may not parse. The right one is read again later.
        with contextlib.suppress(ValueError):
            for row, cells in itertools.islice(_rows(text, separator), _HEADER_WITHIN):
                places = _places(cells, headings)
                if len(places) > len(best.places):
                    best = _Header(row, cells, separator, places)
    return best


def _places(cells: list[str], headings: Headings) -> dict[str, list[int]]:
    """Where each column is. Its own name wins over its other headings."""
    keys, found = [cell and _key(cell) for cell in cells], {}
    for name, others in headings.items():
        for accepted in ({_key(name)}, set(map(_key, others))):
            if name not in found and not accepted.isdisjoint(keys):
                found[name] = [place for place, key in enumerate(keys) if key in accepted]
    return found


def _key(heading: str) -> str:
    """Without letter case, spacing, and a unit in brackets."""
    words = re.split(r"[(\[]", heading, maxsplit=1)[0]
    return re.sub(r"[\W_]", "", words).casefold()


def _check_header(header: _Header, required: Headings) -> None:
    if len(header.places) < 2:
        raise ValueError(
            f"found no header: one of the first {_HEADER_WITHIN} rows must name the columns "
            f"{', '.join(required)}, with commas, semicolons or tabs between them"
        )
    missing = [name for name in required if name not in header.places]
    if missing:
        present = ", ".join(shown(cell.strip()) for cell in header.cells[:12] if cell.strip())
        raise ValueError(
            f"the header, in row {header.row}, has no column {' or '.join(map(repr, missing))}; "
            f"it has {present}"
        )
    for name, places in header.places.items():
        if len(places) > 1:
            raise ValueError(f"the header, in row {header.row}, has {len(places)} {name} columns")


def _warn_of_unread_columns(header: _Header, optional: Headings, lookalikes: Headings) -> None:
    used = {place for (place,) in header.places.values()}
    absent = {
        _key(heading): name
        for name, others in optional.items()
        if name not in header.places
        for heading in (name, *others, *lookalikes[name])
    }
    for place, cell in enumerate(header.cells):
        if place not in used and (near := difflib.get_close_matches(_key(cell), absent, 1, 0.85)):
            message = f"the column {shown(cell)} is not read; did you mean {absent[near[0]]!r}?"
            warnings.warn(message, stacklevel=6)


# MERGED: Names and numbers, as people and spreadsheets write them.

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
