"""A last word for a process that jax.distributed ends.

When its coordinator is gone, JAX calls abort() from a C++ thread within milliseconds, and has no
setting that prevents it. A handler from the `signal` module would never get its turn, since it
waits for the main thread. This one runs on the thread that aborts, which so waits for it.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

_ONE_LINE = threading.Lock()


@contextlib.contextmanager
def before_abort(callback: Callable[[], None]) -> Iterator[None]:
    """The abort goes ahead if `callback` returns."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    set_handler = signature(("PyOS_setsig", ctypes.pythonapi))
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: callback())
    previous = set_handler(signal.SIGABRT, handler)
    try:
        yield
    finally:
        set_handler(signal.SIGABRT, previous)


def end_process(reason: str) -> NoReturn:
    """Not an exception, since an orderly exit would wait in JAX for the process that is gone."""
    with _ONE_LINE:
        try:
            print(f"wqljax: error: {reason}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        finally:
            os._exit(2)
