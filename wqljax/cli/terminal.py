"""Read single arguments, and print text and warnings safely. It imports no JAX."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

# Control characters, line separators, marks that change the text's direction, and surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def count(text: str) -> int:
    """A whole number, also as 1e5 or 100,000. argparse names this function in its message."""
    number = float(text.replace(",", "_"))
    if not number.is_integer() or any(len(group) != 3 for group in text.split(",")[1:]):
        raise ValueError(text)
    return int(number)


def parse_state(word: str, names: Sequence[str]) -> int | str:
    """The state name that `word` matches in any letter case, or else `word` as a state number.

    A word that is neither is returned unchanged, for the caller to refuse.
    """
    if word in names:
        return word
    alike = [name for name in names if name.casefold() == word.strip().casefold()]
    if len(alike) == 1:
        return alike[0]
    # If the states are named 1 to 9, then 0 is a mistake and must not select the first state.
    if any(name.isdecimal() for name in names):
        return word
    try:
        return count(word)
    except ValueError:
        return word


def escape(text: str) -> str:
    r"""Escape the characters that a terminal would interpret instead of printing.

    >>> print(escape("\x1b[31mréd\n"))
    \x1b[31mréd\n
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


@contextlib.contextmanager
def checking_input() -> Iterator[list[str]]:
    """Yields a list that ends up with a line for each distinct warning."""
    lines: list[str] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield lines
    except TypeError as error:
        # An agent that breaks the protocol is a user's mistake like any other.
        raise ValueError(error) from error
    lines += dict.fromkeys(f"Warning: {warning.message}" for warning in caught)


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print("Warning:", *map(escape, str(message).split()), file=sys.stderr)


@contextlib.contextmanager
def printing_warnings() -> Iterator[None]:
    """Print each warning as one line, with no file name or source."""
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        yield
