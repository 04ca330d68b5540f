"""The progress of a run on an emulator: a live line on a terminal, or plain lines in a log."""

import collections
import datetime
import math
import time
from typing import Any

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.text import Text

_SECONDS_ON_A_TERMINAL, _SECONDS_IN_A_LOG = 3, 60
_RECENT_EPISODES = 20
_RECENT_SECONDS = 120


class Status:
    """It shows nothing, for a training that has one progress bar for all its runs."""

    def close(self) -> None: ...

    def say(self, line: str) -> None: ...

    def resumed(self) -> None: ...

    def saved(self) -> None: ...

    def stepped(self, scores: np.ndarray) -> None: ...

    def evaluating(self) -> None: ...

    def evaluated(self, seconds: float) -> None: ...

    def epoch_ended(self, metrics: dict[str, float]) -> None: ...


class StatusLine(Status):
    """It writes to stderr. With `show` None, it does so only if that is a terminal.

    `run` is a `HostRun`, which is only read.
    """

    def __init__(self, label: str, run: Any, training: Any, show: bool | None) -> None:
        self._label, self._run, self._training = label, run, training
        self._console = Console(stderr=True, soft_wrap=True)
        is_terminal = self._console.is_terminal
        self._console.quiet = not (is_terminal if show is None else show)
        self._period = _SECONDS_ON_A_TERMINAL if is_terminal else _SECONDS_IN_A_LOG
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._scores = collections.deque[float](maxlen=_RECENT_EPISODES)
        # Times and steps, with the clock stopped during evaluations.
        self._timings = collections.deque([(time.monotonic(), run.counts.steps)])
        self._evaluation_seconds = 0.0
        if self._console.is_terminal:
            self._live.start()

    def close(self) -> None:
        self._live.stop()

    def say(self, line: str) -> None:
        self._console.print(Text(f"{self._label}: {line}"))

    def resumed(self) -> None:
        self.say(f"resuming at {self.frames()} frames, with new games")

    def saved(self) -> None:
        self.say(f"saved at {self.frames()} frames")

    def stepped(self, scores: np.ndarray) -> None:
        self._scores.extend(scores)
        now, steps = time.monotonic(), self._run.counts.steps
        if self._timings[0][1] <= self._run.agent.learning_starts < steps:
            # Filling the replay is many times quicker than learning, and says nothing of its pace.
            self._timings = collections.deque([(now, steps)])
        if now - self._timings[-1][0] < self._period or self._console.quiet:
            return
        self._timings.append((now, steps))
        while len(self._timings) > 2 and now - self._timings[0][0] > _RECENT_SECONDS:
            self._timings.popleft()
        self._show(self._status())

    def evaluating(self) -> None:
        self._show(f"{self.frames()} frames, evaluating")

    def evaluated(self, seconds: float) -> None:
        self._evaluation_seconds = seconds
        self._timings = collections.deque((when + seconds, steps) for when, steps in self._timings)

    def epoch_ended(self, metrics: dict[str, float]) -> None:
        evaluation, epoch = metrics.get("greedy_return"), self._run.counts.epochs
        self.say(
            f"epoch {epoch} of {self._training.epochs}, {self.frames()} frames: "
            + ("" if evaluation is None else f"evaluation {_number(evaluation)}, ")
            + f"training score {_number(metrics['online_return'])}, "
            + f"posterior std {metrics['spread']:.3g}"
        )

    def frames(self) -> str:
        return f"{self._run.task.frames_per_step * self._run.counts.steps:,}"

    def _show(self, line: str) -> None:
        if self._console.is_terminal:
            self._live.update(Text(line), refresh=True)
        else:
            self.say(line)

    def _status(self) -> str:
        run, ((then, before), (now, steps)) = self._run, (self._timings[0], self._timings[-1])
        rate = (steps - before) / (now - then)
        if steps <= run.agent.learning_starts:
            left = "filling the replay"
        else:
            evaluations = self._training.epochs - run.counts.epochs
            seconds = (
                max(0, self._training.steps - steps) / rate + evaluations * self._evaluation_seconds
            )
            left = f"{datetime.timedelta(seconds=round(seconds))} left"
        return (
            f"{self.frames()} of {run.task.frames_per_step * self._training.steps:,} frames, "
            f"{run.task.frames_per_step * rate:,.0f} frames/s, {left}, "
            f"score {_number(np.mean(self._scores) if self._scores else math.nan)}, "
            f"posterior std {run.measure()['spread']:.3g}"
        )


def _number(score: Any) -> str:
    return "n/a" if math.isnan(score) else f"{score:,.1f}"
