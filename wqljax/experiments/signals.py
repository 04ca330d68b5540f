"""Defer Ctrl-C, SIGTERM and SIGHUP until the runs have been saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Windows has no SIGHUP.
_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Stopped(BaseException):
    """Raised at a safe point, by the function that `deferred_signals` yields."""


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yield a function that raises `Stopped` if a signal has arrived.

    When the block ends, Ctrl-C raises KeyboardInterrupt, and signal N exits with status 128 + N.
    """
    received: list[int] = []

    def record(number: int, _: Any) -> None:
        # Schedulers repeat SIGTERM, so only a second Ctrl-C stops without saving.
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def check() -> None:
        if received:
            raise Stopped

    # Only the main thread may set a handler.
    handled = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    with contextlib.ExitStack() as stack:
        for number in handled:
            # nohup has asked to ignore it.
            if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:
                continue
            stack.callback(signal.signal, number, signal.signal(number, record) or signal.SIG_DFL)
        stack.enter_context(contextlib.suppress(Stopped))
        yield check
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
