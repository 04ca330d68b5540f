"""All the jobs of a sweep: less what a checkpoint holds, and divided among the processes."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from wqljax.experiments.archives import Arrays, part, prefixed
from wqljax.experiments.jobs import Job
from wqljax.experiments.ledger import take_stock
from wqljax.experiments.pieces import Store
from wqljax.experiments.reporting import Bar
from wqljax.experiments.runner import Share, run_job
from wqljax.experiments.signals import deferred_signals
from wqljax.experiments.team import MESSAGE_BYTES, Team, teamwork


def run_jobs(
    jobs: list[tuple[int, Job]], width: int, store: Store | None, bar: Bar
) -> list[Arrays]:
    """Each job's arrays [settings, seeds, ...], whole in every process.

    `jobs` come with their tasks' numbers. With a store, Ctrl-C and SIGTERM wait for a save.
    """
    stock = None if store is None else take_stock(store, jobs)
    done = [np.zeros(job.runs, np.int32) for _, job in jobs]
    if stock:
        done = [ledger.done for ledger in stock.ledgers]
    with teamwork() as team:
        ends = np.cumsum([job.runs for _, job in jobs])
        own = list(map(np.flatnonzero, np.split(team.divide(np.concatenate(done)), ends[:-1])))
        _remove(stock.spare_now if stock else [])
        epochs = sum(len(runs) * job.epochs for runs, (_, job) in zip(own, jobs, strict=True))
        signals = deferred_signals() if stock else contextlib.nullcontext(lambda: None)
        with signals as check_signals, bar(epochs) as on_epochs:

            def stop_if_asked() -> None:
                check_signals()
                team.check()

            outcomes = []
            for number, (runs, (_, job)) in enumerate(zip(own, jobs, strict=True)):
                share = Share(
                    runs=runs,
                    done=done[number][runs],
                    records=stock.ledgers[number] if stock else None,
                    stop_if_asked=stop_if_asked,
                )
                outcomes.append(run_job(job, width, on_epochs, share))
        _fill_in(team, [job for _, job in jobs], own, outcomes)
        _remove(stock.spare_at_end if stock else [])
    return outcomes


def _fill_in(team: Team, jobs: list[Job], own: list[np.ndarray], outcomes: list[Arrays]) -> None:
    """Give the other processes this one's runs, and take theirs."""
    messages = map(_messages, itertools.count(), jobs, own, [dict(x) for x in outcomes])
    for message in team.exchange(itertools.chain.from_iterable(messages)):
        job, arrays = jobs[message["job"]], outcomes[message["job"]]
        for name, values in part("values", message).items():
            if name not in arrays:
                shape = (len(job.group.positions), len(job.seeds), *values.shape[1:])
                arrays[name] = np.empty(shape, values.dtype)
            arrays[name][np.divmod(message["runs"], len(job.seeds))] = values


def _messages(number: int, job: Job, runs: np.ndarray, arrays: Arrays) -> Iterator[Arrays]:
    run_bytes = sum(values[0, 0].nbytes for values in arrays.values())
    at_once = 1 + MESSAGE_BYTES // 2 // max(1, run_bytes)
    for first in range(0, len(runs), at_once):
        some = runs[first : first + at_once]
        values = {name: x[np.divmod(some, len(job.seeds))] for name, x in arrays.items()}
        yield {"job": np.array(number), "runs": some} | prefixed("values", values)


def _remove(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
