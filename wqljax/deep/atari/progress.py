"""What a person watching an Atari run sees: a live line on a terminal, or plain lines in a log."""

import collections
import datetime
import math
import time
from typing import Any, Self

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.text import Text

from wqljax.deep.atari.run import Run
from wqljax.deep.envs.atari import FRAMES_PER_STEP

_SECONDS_ON_A_TERMINAL, _SECONDS_IN_A_LOG = 3, 60
_RECENT_GAMES = 20
_RECENT_SECONDS = 120


class Progress:
    """It writes to stderr. With `show` None, it does so only if that is a terminal."""

    def __init__(self, label: str, run: Run, steps: int, show: bool | None) -> None:
        self._label, self._run, self._steps = label, run, steps
        self._console = Console(stderr=True, soft_wrap=True)
        is_terminal = self._console.is_terminal
        self._console.quiet = not (is_terminal if show is None else show)
        self._period = _SECONDS_ON_A_TERMINAL if is_terminal else _SECONDS_IN_A_LOG
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._scores = collections.deque[float](maxlen=_RECENT_GAMES)
        # Times and steps, with the clock stopped during evaluations.
        self._marks = collections.deque([(time.monotonic(), run.counts.steps)])
        self._evaluation_seconds = 0.0

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._live.stop()

    def say(self, line: str) -> None:
        self._console.print(Text(f"{self._label}: {line}"))

    def stepped(self, scores: np.ndarray) -> None:
        self._scores.extend(scores)
        now, steps = time.monotonic(), self._run.counts.steps
        if self._marks[0][1] <= self._run.agent.learning_starts < steps:
            # Filling the replay is many times quicker than learning, and says nothing of its pace.
            self._marks = collections.deque([(now, steps)])
        if now - self._marks[-1][0] < self._period or self._console.quiet:
            return
        self._marks.append((now, steps))
        while len(self._marks) > 2 and now - self._marks[0][0] > _RECENT_SECONDS:
            self._marks.popleft()
        self._show(self._status())

    def evaluating(self) -> None:
        self._show(f"{self.frames()} frames, evaluating")

    def evaluated(self, seconds: float) -> None:
        self._evaluation_seconds = seconds
        self._marks = collections.deque((when + seconds, steps) for when, steps in self._marks)

    def frames(self) -> str:
        return f"{FRAMES_PER_STEP * self._run.counts.steps:,}"

    def _show(self, line: str) -> None:
        if self._console.is_terminal:
            self._live.update(Text(line), refresh=True)
        else:
            self.say(line)

    def _status(self) -> str:
        run, ((then, before), (now, steps)) = self._run, (self._marks[0], self._marks[-1])
        rate = (steps - before) / (now - then)
        if steps <= run.agent.learning_starts:
            left = "filling the replay"
        else:
            evaluations = len(run.reports["loss"]) - run.counts.epochs
            seconds = max(0, self._steps - steps) / rate + evaluations * self._evaluation_seconds
            left = f"{datetime.timedelta(seconds=round(seconds))} left"
        return (
            f"{self.frames()} of {FRAMES_PER_STEP * self._steps:,} frames, "
            f"{FRAMES_PER_STEP * rate:,.0f} frames/s, {left}, "
            f"score {number(np.mean(self._scores) if self._scores else math.nan)}, "
            f"spread {run.spread():.3g}"
        )


def number(score: Any) -> str:
    return "n/a" if math.isnan(score) else f"{score:,.1f}"
