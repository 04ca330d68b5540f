"""Running one experiment in several processes of jax.distributed.

Runs are independent, so each process computes on its own devices and only finished arrays travel.
They go through the coordinator's key-value store and not through collectives, because a wait for
a key can be given up when another process fails.

jax.distributed detects a dead process by its heartbeats, and then aborts the others. This module
adds two things: an exception in one process reaches the others, and a process that is being
aborted first saves its checkpoint.
"""

import atexit
import contextlib
import ctypes
import itertools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from wqljax.experiments.archives import Arrays, from_bytes, to_bytes
from wqljax.experiments.experiment import Experiment
from wqljax.experiments.identity import differences, in_brief

MESSAGE_BYTES = 2**23
# For `--distributed`. JAX's default is 100.
HEARTBEAT_TIMEOUT_SECONDS = 20
# How long an aborted process may take to reach the end of an epoch and save.
_SAVING_SECONDS = 30.0
_POLL_SECONDS, _PATIENCE_SECONDS = 0.1, 20.0

_ADDRESS, _COUNT, _RANK = "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"
_ADVICE = "With a checkpoint or --out, the same command resumes"
_NO_CONTACT = (
    f"lost contact with the other processes: one has died, or cannot be reached. {_ADVICE}"
)
_NOT_JOINED = (
    "could not join the other processes. Check that all of them were started, and can reach the "
    "coordinator"
)

# Every process makes the same calls in the same order, so their numbers agree.
_CALL_NUMBERS = itertools.count()
_current_group: list["ProcessGroup"] = []
_exit_lock = threading.Lock()


class ProcessGroup:
    """The processes of one call. All must call the same methods in the same order, but `check`."""

    def __init__(self, channel: "_Channel | None" = None) -> None:
        self._channel, self._round = channel, 0
        self.rank: int = channel.rank if channel else 0
        self.size: int = channel.size if channel else 1
        self.is_leader = self.rank == 0

    def check(self) -> None:
        """Raises ConnectionError if another process has failed or died."""
        if self._channel:
            self._channel.check()

    def gather(self, value: Any = None) -> list[Any]:
        """Each process's JSON data, by rank. It returns only once all have called it."""
        return list(map(json.loads, self.gather_bytes(json.dumps(value).encode())))

    def gather_bytes(self, message: bytes) -> list[bytes]:
        if (channel := self._channel) is None:
            return [message]
        self._round += 1
        channel.send(f"{self._round}/{self.rank}", message)
        messages = [
            message if rank == self.rank else channel.receive(self._round, rank)
            for rank in range(self.size)
        ]
        # All have begun this round, so none still reads the last one.
        channel.delete(f"{self._round - 1}/{self.rank}")
        return messages

    def exchange(self, own: Iterable[Arrays]) -> Iterator[Arrays]:
        """Send `own`, and yield what the other processes send, one message at a time."""
        packed = map(to_bytes, own)
        while self.size > 1 and any(messages := self.gather_bytes(next(packed, b""))):
            del messages[self.rank]
            yield from map(from_bytes, filter(None, messages))

    def check_same_call(self, experiment: Experiment, **options: Any) -> None:
        if self.size == 1:
            return
        first, *others = self.gather(experiment.description() | options)
        for rank, other in enumerate(others, 1):
            if changes := differences(first, other):
                raise ValueError(
                    f"process {rank} was given another experiment than process 0 (from 0 to "
                    f"{rank}: {in_brief(changes)}). Every process must make the same call"
                )

    def divide(self, progress: list[np.ndarray]) -> list[np.ndarray]:
        """This process's runs of each job, given how far each is in its own checkpoint."""
        if self.size == 1:
            return [np.arange(len(runs)) for runs in progress]
        messages = self.gather_bytes(to_bytes({"progress": np.concatenate(progress)}))
        is_own = assign_runs(np.stack([from_bytes(x)["progress"] for x in messages])) == self.rank
        return list(map(np.flatnonzero, np.split(is_own, np.cumsum(list(map(len, progress)))[:-1])))


def assign_runs(progress: np.ndarray) -> np.ndarray:
    """The process for each run, from the progress [process, run] that each has on its disk.

    A run goes to the process that has its latest save. Runs that several processes could take are
    dealt out in turn, the furthest first, so that all get about as much work.
    """
    most = progress.max(axis=0)
    has_most = progress == most
    turn = np.argsort(np.argsort(-most, kind="stable")) % has_most.sum(axis=0)
    return (has_most.cumsum(axis=0, dtype=np.int32) > turn).argmax(axis=0)


@contextlib.contextmanager
def process_group() -> Iterator[ProcessGroup]:
    """An exception inside this block stops every process. A nested block joins the outer one."""
    if _current_group:
        yield _current_group[0]
    elif not jax.distributed.is_initialized() or jax.process_count() == 1:
        yield ProcessGroup()
    else:
        with _Channel().watching() as channel:
            _current_group.append(ProcessGroup(channel))
            try:
                yield _current_group[0]
                _current_group[0].gather()
            finally:
                _current_group.clear()


def join_cluster() -> None:
    """`jax.distributed.initialize` for the command line. Call it before JAX starts."""
    given = _cluster_from_environment()
    # The service would swallow SIGTERM, on which a run saves and stops.
    jax.config.update("jax_enable_preemption_service", False)
    # No computation spans processes, so they need to reach only the coordinator.
    jax.config.update("jax_cpu_collectives_implementation", None)
    with _before_abort(lambda: _exit_now(_NOT_JOINED)), contextlib.ExitStack() as stack:
        # JAX waits minutes for a missing process, and runs no Python signal handler meanwhile.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
        try:
            jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS, **given)
            # Every process must take part in this, so it comes before anything that can fail.
            jax.local_devices()
        except ValueError as error:
            raise ValueError(
                f"--distributed found no SLURM, Open MPI, Kubernetes or TPU job ({error}). "
                f"Elsewhere, set {_ADDRESS}, {_COUNT} and {_RANK}"
            ) from error
        except jax.errors.JaxRuntimeError as error:
            raise ConnectionError(f"{_NOT_JOINED} ({error!s:.200})") from error


class _Channel:
    """One call's keys in the coordinator's key-value store."""

    def __init__(self) -> None:
        # JAX has no public name for its key-value store.
        from jax._src.distributed import global_state

        self._client: Any = global_state.client
        self._prefix = f"wqljax/{next(_CALL_NUMBERS)}"
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._failure: str | None = None
        self._is_disconnected = False
        self._has_ended, self._has_saved = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch_for_failures, daemon=True)

    @contextlib.contextmanager
    def watching(self) -> Iterator["_Channel"]:
        """Tell the other processes of an exception in this block, and listen for theirs."""
        atexit.unregister(_announce_exit)
        atexit.register(_announce_exit)
        with _before_abort(self._exit_once_saved):
            self._watcher.start()
            try:
                yield self
            except Exception as error:
                self.announce(f"failed with {type(error).__name__}: {' '.join(str(error).split())}")
                raise
            except BaseException:
                self.announce("was interrupted")
                raise
            finally:
                self._has_ended.set()
                self._has_saved.set()
                if self._is_disconnected:
                    _exit_now(_NO_CONTACT)
                self._watcher.join()

    def check(self) -> None:
        if self._is_disconnected:
            raise ConnectionError(_NO_CONTACT)
        if self._failure:
            raise ConnectionError(f"{self._failure}. {_ADVICE}")

    def announce(self, failure: str) -> None:
        if not (self._is_disconnected or self._failure):
            with contextlib.suppress(ConnectionError):
                self._set("failure", f"process {self.rank} of {self.size} {failure:.500}".encode())

    def send(self, key: str, message: bytes) -> None:
        starts = range(0, len(message), MESSAGE_BYTES)
        for number, start in enumerate(starts):
            self._set(f"{key}/{number}", message[start : start + MESSAGE_BYTES])
        self._set(f"{key}/count", b"%d" % len(starts))

    def receive(self, round_number: int, rank: int) -> bytes:
        key, pause = f"{round_number}/{rank}", 0.001
        notice_at = time.monotonic() + (_PATIENCE_SECONDS if round_number == 1 else np.inf)
        while (count := self._get(f"{key}/count")) is None:
            self.check()
            time.sleep(pause := min(2 * pause, _POLL_SECONDS))
            if time.monotonic() > notice_at:
                who, notice_at = f"process {rank} of {self.size}", np.inf
                print(f"wqljax: waiting for {who} to make the same call", file=sys.stderr)
        return b"".join(self._get(f"{key}/{number}") or b"" for number in range(int(count)))

    def delete(self, key: str) -> None:
        """Also deletes every key under it."""
        self._request(self._client.key_value_delete, key)

    def _get(self, key: str) -> bytes | None:
        return self._request(self._client.key_value_try_get_bytes, key)

    def _set(self, key: str, value: bytes) -> None:
        self._request(self._client.key_value_set_bytes, key, value, allow_overwrite=True)

    def _request(self, method: Callable[..., Any], key: str, *values: Any, **options: Any) -> Any:
        # During an abort a request never returns. Only the watcher makes one while work is unsaved.
        is_saved = threading.current_thread() is not self._watcher
        try:
            if is_saved:
                self._has_saved.set()
            return method(f"{self._prefix}/{key}", *values, **options)
        except jax.errors.JaxRuntimeError as error:
            if str(error).startswith("NOT_FOUND"):
                return None
            self._is_disconnected = True
            raise ConnectionError(_NO_CONTACT) from error
        finally:
            if is_saved:
                self._has_saved.clear()

    def _watch_for_failures(self) -> None:
        try:
            while not (self._failure or self._has_ended.wait(_POLL_SECONDS)):
                self._failure = (self._get("failure") or b"").decode()
        except ConnectionError:
            self._exit_once_saved()

    def _exit_once_saved(self) -> None:
        # An abort on the main thread is a real crash, and nothing is left to do the saving.
        if threading.current_thread() is not threading.main_thread():
            self._is_disconnected = True
            self._has_saved.wait(_SAVING_SECONDS)
            _exit_now(_NO_CONTACT)


def _announce_exit() -> None:
    """Another process may go on to a call that this one will never make."""
    if jax.distributed.is_initialized():
        _Channel().announce("has ended without making this call")


@contextlib.contextmanager
def _before_abort(callback: Callable[[], None]) -> Iterator[None]:
    """Run `callback` if jax.distributed aborts the process, which it does from a C++ thread.

    A handler from the `signal` module would wait for the main thread, and come too late. This one
    runs on the aborting thread, and so delays the abort until it returns.
    """
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    set_handler = signature(("PyOS_setsig", ctypes.pythonapi))
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: callback())
    previous = set_handler(signal.SIGABRT, handler)
    try:
        yield
    finally:
        set_handler(signal.SIGABRT, previous)


def _exit_now(reason: str) -> NoReturn:
    """An orderly exit would wait in JAX for the process that is gone."""
    with _exit_lock:
        try:
            print(f"wqljax: error: {reason}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        finally:
            os._exit(2)


def _cluster_from_environment() -> dict[str, Any]:
    """Empty if JAX is to detect the cluster. Of the three variables, JAX reads only the address."""
    address, count, rank = (os.environ.get(name, "") for name in (_ADDRESS, _COUNT, _RANK))
    if not (count or rank):
        return {}
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"{_ADDRESS} must be the HOST:PORT of process 0, got {address!r}")
    if not (count.isdecimal() and rank.isdecimal() and int(rank) < int(count)):
        raise ValueError(
            f"{_RANK} must be a whole number from 0 to {_COUNT} - 1; got {rank!r} of {count!r}"
        )
    is_local = host in ("localhost", "127.0.0.1", "[::1]")
    return {
        "coordinator_address": address,
        "num_processes": int(count),
        "process_id": int(rank),
        "cluster_detection_method": "deactivate",
        # JAX would listen on every interface, and its service has no password.
        "coordinator_bind_address": address if is_local else None,
    }
