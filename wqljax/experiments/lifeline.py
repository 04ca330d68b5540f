"""How the processes of jax.distributed learn that one of them has failed or died."""

import atexit
import contextlib
import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import jax

from wqljax.experiments.aborts import before_abort, end_process

_BEAT_SECONDS = 0.25
# JAX itself notices a dead process only after 100 seconds.
SILENT_SECONDS = 20.0
# How long a process that has lost the others may take to reach an epoch's end and save.
_SAVING_SECONDS = 30.0
_ADVICE = "With a checkpoint or --out, the same command resumes"
_NO_CONTACT = "lost contact with the other processes: one has died, or cannot be reached"

# Every process makes the same calls in the same order, so their numbers agree.
_CALLS = itertools.count()


class Lifeline:
    """One call's part of the coordinator's key-value store, and a watch over the others."""

    def __init__(self, client: Any, rank: int, size: int) -> None:
        self.client, self.rank, self.size = client, rank, size
        self.prefix = _next_prefix()
        self._failure: str | None = None
        self._loss: str | None = None
        self._has_left, self._has_saved = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def check(self) -> None:
        """Raises if another process has failed or died."""
        if reason := self._loss or self._failure:
            raise ConnectionError(f"{reason}. {_ADVICE}")

    def read(self, key: str) -> bytes | None:
        return self._ask(self.client.key_value_try_get_bytes, key)

    def write(self, key: str, value: bytes) -> None:
        self._ask(self.client.key_value_set_bytes, key, value, allow_overwrite=True)

    def erase(self, key: str) -> None:
        """And every key under it."""
        self._ask(self.client.key_value_delete, key)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """An exception inside reaches the other processes. If one has died, this one ends."""
        atexit.unregister(_say_goodbye)
        atexit.register(_say_goodbye, self.client, self.rank, self.size)
        with before_abort(self._hold_abort_back):
            self._watcher.start()
            try:
                yield
            except BaseException as error:
                if not (self._loss or self._failure):
                    with contextlib.suppress(ConnectionError):
                        self.write("failure", self._describe(error).encode())
                raise
            finally:
                self._has_left.set()
                self._has_saved.set()
                if not self._loss:
                    self._watcher.join()
                self._end_if_lost()

    def _describe(self, error: BaseException) -> str:
        who = f"process {self.rank} of {self.size}"
        if not isinstance(error, Exception):
            return f"{who} was interrupted"
        return f"{who} failed with {type(error).__name__}: {' '.join(str(error).split()):.500}"

    def _ask(self, method: Callable[..., Any], key: str, *arguments: Any, **options: Any) -> Any:
        # During an abort no answer ever comes. Work is saved before any request but the watcher's.
        is_working_thread = threading.current_thread() is not self._watcher
        try:
            if is_working_thread:
                self._has_saved.set()
            return method(f"{self.prefix}/{key}", *arguments, **options)
        except jax.errors.JaxRuntimeError as error:
            if str(error).startswith("NOT_FOUND"):
                return None
            self._loss = self._loss or _NO_CONTACT
            raise ConnectionError(self._loss) from error
        finally:
            if is_working_thread:
                self._has_saved.clear()

    def _hold_abort_back(self) -> None:
        # An abort on the main thread is a crash of its own.
        if threading.current_thread() is not threading.main_thread():
            self._loss = self._loss or _NO_CONTACT
            self._end_once_saved()

    def _end_once_saved(self) -> None:
        self._has_saved.wait(_SAVING_SECONDS)
        self._end_if_lost()

    def _end_if_lost(self) -> None:
        if self._loss:
            end_process(f"{self._loss}. {_ADVICE}")

    def _watch(self) -> None:
        # Silence is counted in beats, so that a pause of this process blames no other.
        heard = Counter[tuple[int, bytes | None]]()
        with contextlib.suppress(ConnectionError):
            for beat in itertools.count():
                self.write(f"beat/{self.rank}", b"%d" % beat)
                if not self._failure and (failure := self.read("failure")):
                    self._failure = failure.decode()
                if self.rank == 0 and not self._failure:
                    beats = [(other, self.read(f"beat/{other}")) for other in range(1, self.size)]
                    heard = Counter({latest: heard[latest] + 1 for latest in beats})
                    self._note_silence(heard)
                if self._loss or self._has_left.wait(_BEAT_SECONDS):
                    break
        if self._loss:
            self._end_once_saved()

    def _note_silence(self, heard: Counter[tuple[int, bytes | None]]) -> None:
        limit = round(SILENT_SECONDS / _BEAT_SECONDS)
        for (other, beat), times in heard.items():
            who = f"process {other} of {self.size}"
            if beat is None and times == limit:
                print(f"wqljax: waiting for {who} to make the same call", file=sys.stderr)
            elif beat is not None and times >= limit:
                self._loss = f"{who} has died: it gave no sign for {SILENT_SECONDS:g} seconds"


def _next_prefix() -> str:
    return f"wqljax/{next(_CALLS)}"


def _say_goodbye(client: Any, rank: int, size: int) -> None:
    """Another process may go on to a call that this one will never make."""
    if jax.distributed.is_initialized():
        with contextlib.suppress(ConnectionError):
            ending = f"process {rank} of {size} has ended without making this call"
            Lifeline(client, rank, size).write("failure", ending.encode())
