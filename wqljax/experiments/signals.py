"""Hold Ctrl-C, SIGTERM and SIGHUP back until the run is in a state that can be saved."""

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
    """On the way out, Ctrl-C becomes KeyboardInterrupt and another signal an exit with 128 + it."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        # Schedulers repeat SIGTERM, but a second Ctrl-C is a person who will not wait.
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def stop_if_asked() -> None:
        if received:
            raise Stopped

    # Only the main thread hears signals.
    heard = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    with contextlib.ExitStack() as stack:
        for number in heard:
            # As under nohup.
            if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:
                continue
            stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        stack.enter_context(contextlib.suppress(Stopped))
        yield stop_if_asked
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
