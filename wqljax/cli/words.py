"""Words from the command line, and words for the terminal. It imports no JAX."""

import re
from collections.abc import Sequence

# Control characters, line separators, and those that reverse the direction of what follows.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def count(text: str) -> int:
    """A whole number, also as 1e5 or 100,000. argparse names this function in its message."""
    number = float(text.replace(",", "_"))
    if not number.is_integer() or any(len(group) != 3 for group in text.split(",")[1:]):
        raise ValueError(text)
    return int(number)


def state_meant(word: str, names: Sequence[str]) -> int | str:
    """The name that `word` spells, in any letter case; else its number; else itself, unknown."""
    if word in names:
        return word
    alike = [name for name in names if name.casefold() == word.strip().casefold()]
    if len(alike) == 1:
        return alike[0]
    # Among states that are called 1 to 9, a 0 is a mistake and not the first of them.
    if any(name.isdecimal() for name in names):
        return word
    try:
        return count(word)
    except ValueError:
        return word


def plain(text: str) -> str:
    r"""With what a terminal would act on spelt out.

    >>> print(plain("\x1b[31mréd\n"))
    \x1b[31mréd\n
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
