"""The processes of jax.distributed, or a lone one: who does which runs, and what they exchange.

Runs are independent, so each process computes on its own devices, and only finished arrays travel.
They go through the coordinator's key-value store. Unlike a collective, a wait for that can be
given up when a process dies.
"""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from wqljax.experiments.archives import Arrays, pack, unpack
from wqljax.experiments.identity import differences, in_brief
from wqljax.experiments.lifeline import Lifeline

MESSAGE_BYTES = 2**23
_LONGEST_PAUSE = 0.1


class Team:
    """Every process must call the same methods in the same order, `check` apart."""

    def __init__(self, line: Lifeline | None = None) -> None:
        self._line, self._round = line, 0
        self.rank, self.size = (line.rank, line.size) if line else (0, 1)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def check(self) -> None:
        """Raises ConnectionError if another process has failed or died."""
        if self._line:
            self._line.check()

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Each process's message, by rank."""
        line = self._line
        if line is None:
            return [message]
        self._round += 1
        starts = range(0, len(message), MESSAGE_BYTES)
        for number, start in enumerate(starts):
            line.write(
                f"{self._round}/{self.rank}/{number}", message[start : start + MESSAGE_BYTES]
            )
        line.write(f"{self._round}/{self.rank}/count", b"%d" % len(starts))
        messages = [
            message if rank == self.rank else _receive(line, f"{self._round}/{rank}")
            for rank in range(self.size)
        ]
        # All have begun this round, so none still reads the last.
        line.erase(f"{self._round - 1}/{self.rank}")
        return messages

    def gather(self, value: Any = None) -> list[Any]:
        """Each process's JSON data, by rank. It returns only once all have called it."""
        return list(map(json.loads, self.gather_bytes(json.dumps(value).encode())))

    def exchange(self, own: Iterable[Arrays]) -> Iterator[Arrays]:
        """What the other processes have to give, a little at a time."""
        packed = map(pack, own)
        while self.size > 1 and any(messages := self.gather_bytes(next(packed, b""))):
            del messages[self.rank]
            yield from map(unpack, filter(None, messages))

    def agree(self, experiment: str, **options: Any) -> None:
        """Raises unless every process was given this experiment and these options."""
        first, *others = self.gather(json.loads(experiment) | options)
        for rank, other in enumerate(others, 1):
            if changes := differences(first, other):
                raise ValueError(
                    f"process {rank} was given another experiment than process 0 (from 0 to "
                    f"{rank}: {in_brief(changes)}). Every process must make the same call"
                )

    def divide(self, done: np.ndarray) -> np.ndarray:
        """Which of some runs fall to this process, given the epochs that it has of each."""
        if self.size == 1:
            return np.ones(len(done), bool)
        messages = self.gather_bytes(pack({"done": done}))
        return owners(np.stack([unpack(message)["done"] for message in messages])) == self.rank


def owners(done: np.ndarray) -> np.ndarray:
    """The process for each run, from the epochs [process, run] that each has on its disk.

    A run stays with a process that has the most of it. Those that several have are dealt out in
    turn, the furthest on first, so that all get about as much work.
    """
    most = done.max(axis=0)
    has_most = done == most
    turn = np.argsort(np.argsort(-most, kind="stable")) % has_most.sum(axis=0)
    return (has_most.cumsum(axis=0, dtype=np.int32) > turn).argmax(axis=0)


_at_work: list[Team] = []


@contextlib.contextmanager
def teamwork() -> Iterator[Team]:
    """What fails in one process inside this block fails in all. An inner block joins the outer."""
    if _at_work:
        yield _at_work[0]
    elif not is_one_of_several():
        yield Team()
    else:
        # JAX has no public name for its key-value store.
        from jax._src.distributed import global_state

        line = Lifeline(global_state.client, jax.process_index(), jax.process_count())
        with line.held():
            _at_work.append(Team(line))
            try:
                yield _at_work[0]
                _at_work[0].gather()
            finally:
                _at_work.clear()


def is_one_of_several() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def _receive(line: Lifeline, key: str) -> bytes:
    pause = 0.001
    while (count := line.read(f"{key}/count")) is None:
        line.check()
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return b"".join(line.read(f"{key}/{number}") or b"" for number in range(int(count)))
