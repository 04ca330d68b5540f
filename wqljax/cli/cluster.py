"""--distributed: join the other processes, and leave the talking to the first."""

import contextlib
import io
import os
import signal
from collections.abc import Iterator
from typing import Any

import jax

from wqljax.experiments.aborts import before_abort, end_process
from wqljax.experiments.team import Team, teamwork

_ADDRESS, _COUNT, _NUMBER = "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"
# Well above the watch in `lifeline`, which can name the process that died.
_HEARTBEAT_SECONDS = 60
_NOT_JOINED = (
    "could not join the other processes. Check that all of them were started, and can reach the "
    "coordinator"
)


@contextlib.contextmanager
def as_a_team(distributed: bool) -> Iterator[Team]:
    """Call it before JAX starts."""
    if distributed:
        _join()
    with teamwork() as team, contextlib.ExitStack() as stack:
        if not team.leads:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield team


def _join() -> None:
    given = _given_by_environment()
    # It would swallow SIGTERM, on which a sweep saves and stops.
    jax.config.update("jax_enable_preemption_service", False)
    # No computation spans processes, so they need no connections but to the coordinator.
    jax.config.update("jax_cpu_collectives_implementation", None)
    with before_abort(lambda: end_process(_NOT_JOINED)), _ended_by_ctrl_c():
        try:
            jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS, **given)
            # Every process must take part in this, so it comes before anything that can fail.
            jax.local_devices()
        except ValueError as error:
            raise ValueError(
                f"--distributed found no SLURM, Open MPI, Kubernetes or TPU job ({error}). "
                f"Elsewhere, set {_ADDRESS}, {_COUNT} and {_NUMBER}"
            ) from error
        except jax.errors.JaxRuntimeError as error:
            raise ConnectionError(f"{_NOT_JOINED} ({error!s:.200})") from error


@contextlib.contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """JAX waits minutes for a missing process, and Python's handler gets no turn meanwhile."""
    with contextlib.ExitStack() as stack:
        # A job in the background ignores Ctrl-C.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
        yield


def _given_by_environment() -> dict[str, Any]:
    """Nothing, if JAX is to detect the cluster. It reads the address alone by itself."""
    address, count, number = (os.environ.get(name, "") for name in (_ADDRESS, _COUNT, _NUMBER))
    if not (count or number):
        return {}
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"{_ADDRESS} must be the HOST:PORT of process 0, got {address!r}")
    if not (count.isdecimal() and number.isdecimal() and int(number) < int(count)):
        raise ValueError(
            f"{_NUMBER} must be a whole number from 0 to {_COUNT} - 1; got {number!r} of {count!r}"
        )
    is_local = host in ("localhost", "127.0.0.1", "[::1]")
    return {
        "coordinator_address": address,
        "num_processes": int(count),
        "process_id": int(number),
        "cluster_detection_method": "deactivate",
        # JAX would listen on every interface, and its service has no password.
        "coordinator_bind_address": address if is_local else None,
    }
