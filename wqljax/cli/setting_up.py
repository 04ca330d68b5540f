"""What subcommands do before they start."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator

import jax

from wqljax.cli.words import plain
from wqljax.experiments.resources import use_cpu_devices
from wqljax.files import cache_folder


def use_every_core() -> None:
    # JAX_NUM_CPU_DEVICES is how a user leaves cores free.
    if jax.config.values["jax_num_cpu_devices"] < 1:
        use_cpu_devices()


def keep_compiled_code() -> None:
    """So that the same command again compiles nothing."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    with contextlib.suppress(OSError, RuntimeError):
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))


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
    """Each as one line, with no file name or source."""
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        yield
