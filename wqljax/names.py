"""Help with mistyped names. It imports no JAX, so the command line can answer at once."""

import difflib
from collections.abc import Iterable


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a mistyped name: the nearest known one, then all of them."""
    known = list(known)
    lowered = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), lowered, n=1)
    hint = f"; did you mean {lowered[nearest[0]]!r}?" if nearest else "."
    return f"unknown {kind} {name!r}{hint} Choose from: {', '.join(known) or 'nothing'}"
