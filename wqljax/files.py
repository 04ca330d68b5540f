"""Files that appear whole or not at all."""

import contextlib
import glob
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_DRAFT_TOKEN_BYTES = 4

# The bytes, or a function that writes them to a stream.
Content = bytes | Callable[[BinaryIO], object]


def write_atomically(file: Path, content: Content, *, sync: bool = True) -> None:
    """After a kill at any moment, `file` is either unchanged or has all of `content`.

    With `sync` that holds after a power cut too, at the cost of a wait for the disk.
    """
    with drafted(file, content, sync=sync) as draft:
        draft.replace(file)
    if sync:
        # The new name must be on disk before the caller deletes an older copy.
        folder = os.open(file.parent, os.O_RDONLY)
        # Some network file systems cannot sync a folder.
        with contextlib.suppress(OSError):
            os.fsync(folder)
        os.close(folder)


@contextlib.contextmanager
def drafted(file: Path, content: Content, *, sync: bool = True) -> Iterator[Path]:
    """Yield a draft: a hidden temporary file beside `file`, which has `content`."""
    draft = draft_name(file)
    try:
        with draft.open("xb") as stream:
            if callable(content):
                content(stream)
            else:
                stream.write(content)
            if sync:
                stream.flush()
                os.fsync(stream.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def draft_name(file: Path) -> Path:
    return file.with_name(f".{file.name}.{secrets.token_hex(_DRAFT_TOKEN_BYTES)}")


def drafts_of(file: Path) -> list[Path]:
    """The drafts of `file` that killed processes have left. A * in its name is a wildcard."""
    name = "*".join(map(glob.escape, file.name.split("*")))
    return list(file.parent.glob(f".{name}.{'[0-9a-f]' * 2 * _DRAFT_TOKEN_BYTES}"))


def cache_folder() -> Path:
    """Where the user's compiled code is kept. Raises RuntimeError if there is no home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wqljax"
