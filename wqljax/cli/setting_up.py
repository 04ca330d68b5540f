"""How the subcommands show warnings."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

from wqljax.cli.words import plain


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
    print("Warning:", *map(plain, str(message).split()), file=sys.stderr)


@contextlib.contextmanager
def printing_warnings() -> Iterator[None]:
    """Print each warning as one line, with no file name or source."""
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        yield
