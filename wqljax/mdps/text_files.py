"""The text of a task's file."""

from pathlib import Path

MOST_BYTES = 64 * 10**6


def read_text(file: Path, save_as: str) -> str:
    """`save_as` is what the program that wrote it would call the right format."""
    with file.open("rb") as stream:
        content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"the file is larger than the limit of {MOST_BYTES // 10**6} MB")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ValueError(f"row {line} is not UTF-8 text; save the file as {save_as}") from None
