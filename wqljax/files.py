"""Files that appear whole or not at all."""

import contextlib
import glob
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

_DRAFT_TOKEN_BYTES = 4


def write_whole(file: Path, content: bytes | memoryview, *, sync: bool = True) -> None:
    """After a kill at any moment, `file` is as it was or has all of `content`.

    With `sync` that holds after a power cut too, at the cost of a wait for the disk.
    """
    with drafted(file, content, sync=sync) as draft:
        draft.replace(file)


def drafts_of(file: Path) -> list[Path]:
    """What kills have left of attempts to write `file`. A * in its name matches any."""
    name = "*".join(map(glob.escape, file.name.split("*")))
    return list(file.parent.glob(f".{name}.{'[0-9a-f]' * 2 * _DRAFT_TOKEN_BYTES}"))


@contextlib.contextmanager
def drafted(file: Path, content: bytes | memoryview, *, sync: bool = True) -> Iterator[Path]:
    """A hidden file beside `file` that has `content`."""
    draft = file.with_name(f".{file.name}.{secrets.token_hex(_DRAFT_TOKEN_BYTES)}")
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            if sync:
                stream.flush()
                os.fsync(stream.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def cache_folder() -> Path:
    """Where the user's compiled code is kept. Raises RuntimeError if there is no home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wqljax"
