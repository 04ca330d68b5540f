"""A task for each seed, made by a user's function: its checks, its identity and its warnings."""

import contextlib
import hashlib
import inspect
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from wqljax.experiments.resources import bytes_of, free_host_memory, size_text
from wqljax.mdps.model import FiniteMDP
from wqljax.mdps.simulated_task import SimulatedTask, is_environment
from wqljax.tabular.scoring import Scoring

T = TypeVar("T")
TaskFunction = Callable[..., FiniteMDP]

# Building and solving even a small task takes some milliseconds.
MOST_TASKS = 100_000
# A task is also held by its solution and by its simulator.
_TASK_COPIES = 3
# What differs between two tasks' warnings of one kind: numbers, and the names of states.
_DETAILS = re.compile(r"-?\d[\d,]*(\.\d+)?(e[-+]?\d+)?|'[^' ]*'")


class RandomTask:
    """The tasks that one function makes. Each is built once, when its seed is first asked for."""

    def __init__(self, function: TaskFunction) -> None:
        self._function, self._takes_keyword = function, _seed_argument(function) == "keyword"
        self._scorings: dict[int, Scoring] = {}
        # Seed 0 stands for the function, also in a sweep that does not run it. The function's text
        # cannot, since that of a lambda is its whole line, with the sweep's other arguments.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.first, again = self._build(0), self._build(0)
        if self.first._describe() != again._describe():
            raise ValueError(
                "the task function made two different tasks from seed 0. It must draw all its "
                "random numbers from the seed, as with np.random.default_rng(seed)"
            )

    def scorings(self, seeds: np.ndarray) -> list[Scoring]:
        if new := [seed for seed in seeds.tolist() if seed not in self._scorings]:
            self._check_size(len(new))
            with once_of_each_kind():
                self._scorings |= {seed: Scoring(self._checked(seed)) for seed in new}
        return [self._scorings[seed] for seed in seeds.tolist()]

    def describe(self, seeds: np.ndarray) -> dict[str, Any]:
        pairs = zip(seeds.tolist(), self.scorings(seeds), strict=True)
        digests = {str(seed): _digest(scoring.mdp) for seed, scoring in pairs}
        return {"seed_0": self.first._describe(), "by_seed": digests}

    def _build(self, seed: int) -> FiniteMDP:
        try:
            mdp = self._function(seed=seed) if self._takes_keyword else self._function(seed)
        except Exception as error:
            reason = ", which every sweep uses to identify it" if seed == 0 else ""
            error.add_note(f"The task function raised this for seed {seed}{reason}.")
            if "key" in inspect.signature(self._function).parameters:
                error.add_note(
                    "To make an environment from a key, use wq.mdps.simulated(function)."
                )
            raise
        if isinstance(mdp, SimulatedTask) or (is_environment(mdp) and not isinstance(mdp, str)):
            raise TypeError(
                "a function of the seed must return a FiniteMDP. The sweep seeds an environment "
                "itself, so give it a function of no arguments. For a gymnax environment that each "
                "seed makes from a key, pass wq.mdps.simulated(lambda key: env)"
            )
        if not isinstance(mdp, FiniteMDP):
            raise TypeError(
                f"the task function must return a FiniteMDP, but for seed {seed} it returned "
                f"{mdp!r:.80}"
            )
        return mdp

    def _checked(self, seed: int) -> FiniteMDP:
        if (mdp := self._build(seed)).criterion != self.first.criterion:
            raise ValueError(
                f"all the tasks of one function need the same criterion, but it is "
                f"{self.first.criterion!r} for seed 0 and {mdp.criterion!r} for seed {seed}"
            )
        return mdp

    def _check_size(self, count: int) -> None:
        if count > MOST_TASKS:
            raise ValueError(
                f"a task for each of {count:,} seeds is past the limit of {MOST_TASKS:,}"
            )
        size = _TASK_COPIES * count * task_bytes(self.first)
        if size > (free := free_host_memory()):
            raise MemoryError(
                f"the tasks of {count:,} seeds need about {size_text(size)} of memory, and "
                f"{size_text(free)} is free. Run fewer seeds at a time"
            )


def task_bytes(mdp: FiniteMDP) -> int:
    """Roughly: its outcomes, and q* in float64."""
    steps = mdp.horizon if mdp.criterion == "finite_horizon" else None
    return bytes_of(mdp._outcomes) + 8 * mdp.available.size * (steps or 1)


def is_task_function(given: Any) -> bool:
    return callable(given) and not inspect.isclass(given) and _seed_argument(given) is not None


def can_call_bare(function: Any) -> bool:
    """Whether it needs no arguments."""
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


@contextlib.contextmanager
def once_of_each_kind() -> Iterator[None]:
    """Of the warnings in this block that differ only in their details, give just the first."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for first, *_ in _by_kind(caught, lambda warning: str(warning.message)).values():
        warnings.warn(first.message, stacklevel=3)


def summarised(messages: list[list[str]]) -> Iterator[str]:
    """One message of each kind, from a list of them for each seed."""
    found = [(text, seed) for seed, own in enumerate(messages) for text in own]
    for alike in _by_kind(found, lambda pair: pair[0]).values():
        texts, seeds = zip(*alike, strict=True)
        yield f"{texts[0]} (this concerns {len(set(seeds)):,} of {len(messages):,} seeds)"


def _by_kind(items: Iterable[T], text: Callable[[T], str]) -> dict[str, list[T]]:
    kinds: dict[str, list[T]] = {}
    for item in items:
        kinds.setdefault(_DETAILS.sub("", text(item)), []).append(item)
    return kinds


def _seed_argument(function: Any) -> str | None:
    """How it takes the seed, if at all. That of `wq.mdps.garnet` must not become its size."""
    parameters = inspect.signature(function).parameters
    if "seed" in parameters and parameters["seed"].kind != inspect.Parameter.POSITIONAL_ONLY:
        return "keyword"
    required = [
        x
        for x in parameters.values()
        if x.default is x.empty and x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
    ]
    is_built_in = getattr(function, "__module__", "").startswith("wqljax.mdps")
    return "position" if len(required) == 1 and not is_built_in else None


def _digest(mdp: FiniteMDP) -> str:
    return hashlib.sha256(json.dumps(mdp._describe()).encode()).hexdigest()[:16]
