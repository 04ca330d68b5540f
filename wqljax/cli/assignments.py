"""Read the NAME=VALUE words of --set and --grid."""

import contextlib
from typing import Any

_KEYWORDS = {"none": None, "true": True, "false": False}


def parse_grid(words: list[str], flag: str = "--grid") -> dict[str, list[Any]]:
    axes = {}
    for word in words:
        name, equals, values = word.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name:
            raise ValueError(f"{flag} expects NAME=VALUE, with no spaces, got {word!r}")
        if name in axes:
            raise ValueError(f"{flag} names {name!r} twice")
        axes[name] = [_parse_value(text.strip()) for text in values.split(",") if text.strip()]
    return axes


def parse_settings(words: list[str]) -> dict[str, Any]:
    axes = parse_grid(words, "--set")
    for name, values in axes.items():
        if len(values) != 1:
            raise ValueError(f"--set {name} needs one value; to try several use --grid")
    return {name: values[0] for name, values in axes.items()}


def _parse_value(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _KEYWORDS.get(text.lower(), text)
