"""Machine code on disk, under a digest of all that it was made from.

An entry is the SHA-256 of its content, and then the content. Processes need no lock: an entry
appears whole, and one that is damaged or gone is made again.
"""

import contextlib
import functools
import hashlib
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from wqljax.files import cache_folder, drafts_of, write_atomically

MOST_BYTES = 2**28
_SUFFIX, _DIGEST_BYTES = ".kernel", 32
# No process takes this long to write an entry, so an older draft was left by a kill.
_DRAFT_SECONDS = 3_600


def folder() -> Path:
    chosen = os.environ.get("WQLJAX_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else cache_folder() / "kernels"


def cached(digest: str, make: Callable[[], bytes]) -> bytes:
    with contextlib.suppress(OSError, RuntimeError):
        file = folder() / f"{digest}{_SUFFIX}"
        stored = file.read_bytes()
        if stored[:_DIGEST_BYTES] == _seal(digest, stored[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                # `touch` would leave an empty entry if another process has just removed this one.
                os.utime(file)
            return stored[_DIGEST_BYTES:]
    content = make()
    try:
        # What is there gets executed, so it is the user's alone.
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(
            folder() / f"{digest}{_SUFFIX}", _seal(digest, content) + content, sync=False
        )
        _trim()
    except (OSError, RuntimeError) as error:
        _warn_once(getattr(error, "strerror", None) or str(error))
    return content


def _seal(digest: str, content: bytes) -> bytes:
    """With the name, so that an entry that is copied over another counts as damaged."""
    return hashlib.sha256(digest.encode() + content).digest()


def _trim() -> None:
    """Remove the entries that were used longest ago."""
    pattern, found = folder() / f"*{_SUFFIX}", []
    drafts = drafts_of(pattern)
    for file in (*folder().glob(pattern.name), *drafts):
        # Another process may be trimming too.
        with contextlib.suppress(FileNotFoundError):
            status = file.stat()
            found.append((status.st_mtime, status.st_size, file))
    total = 0
    for used, size, file in sorted(found, reverse=True):
        total += size
        if used < time.time() - _DRAFT_SECONDS if file in drafts else total > MOST_BYTES:
            file.unlink(missing_ok=True)


@functools.cache
def _warn_once(cause: str) -> None:
    warnings.warn(
        f"compiled kernels cannot be kept on disk ({cause}), so each process compiles its own. "
        "Set WQLJAX_CACHE_DIR to a folder that you can write to",
        stacklevel=2,
    )
