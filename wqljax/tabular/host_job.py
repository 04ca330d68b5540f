"""Runs on a Gymnasium environment: Python steps every run's copy, and one compiled call follows.

That call is `Loop.step` up to the agent's action. Python then writes the action's outcome into the
run's state. A batch is saved as it was at its last epoch's end.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wqljax.engines import processors
from wqljax.engines.repeated import Repeated
from wqljax.engines.tracing import Compiled, Traced, raw_shape, trace
from wqljax.engines.vmap import Vmapped
from wqljax.environments.faults import FaultyEnvironmentError
from wqljax.experiments.archives import Arrays, flatten, part, prefixed, unflatten
from wqljax.experiments.compiled_job import CompiledJob, Phases
from wqljax.experiments.experiment import BatchPlan, RunBatch, Snapshot
from wqljax.mdps.simulated_task import SimulatedTask
from wqljax.tabular.loop import Task, epoch_keys, zero_sums
from wqljax.tabular.protocol import Transition
from wqljax.tabular.simulated_job import UNIFORM_EPISODES, error_of
from wqljax.tabular.simulated_loop import (
    LONGEST_EVALUATION,
    Cause,
    Environment,
    SimulatedLoop,
    with_action,
    with_reward,
)

# More environments at once take more memory, and hardly less time.
_MOST_RUNS = 64
_STEPS_BETWEEN_CHECKS = 128
_SCORES = "greedy scores"
# The purposes for which a run seeds its environment.
_TRAINING, _EVALUATION = 0, 1
_UNIFORM_COPIES = 20


class Upcoming(NamedTuple):
    """`Environment.inner`: what the agent acts on next, which may begin a new episode."""

    observation: Any
    mask: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostLoop(SimulatedLoop):
    def _observe(
        self, task: Task, environment: Any, bits: Any, taken: Transition | None, ended: Any
    ) -> tuple[Array, Environment]:
        environment = environment if taken is None else with_reward(environment, taken)
        return environment.inner.observation, environment._replace(mask=environment.inner.mask)

    def _take(
        self,
        task: Task,
        environment: Any,
        noise: Any,
        observation: Array,
        action: Array,
        length: Any,
    ) -> tuple[Transition, Environment]:
        """A transition with blanks for its outcome. An illegal action becomes -1."""
        actions, never = self.simulated.num_actions, jnp.zeros((), bool)
        environment, is_illegal = with_action(environment, observation, action, actions)
        action = jnp.where(is_illegal, -1, action)
        return Transition(
            observation, action, jnp.float32(0), observation, never, never
        ), environment


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostJob(CompiledJob):
    """The phase `advance` is a single step here."""

    program: HostLoop
    warn_once: Callable[[str, str], None]

    @functools.cached_property
    def traced(self) -> Phases[Traced]:
        loop, fill, (numbers, seed) = self.program, self.skeleton.fill, self.inputs(np.intp(0))

        def start(context: Any, run: Any, _: Any) -> Any:
            numbers, seed, first = run
            environment = loop.first_environment(first, first.mask)
            return loop.start(context, fill(numbers), seed, environment)

        def step(shared: Any, numbers: Any, state: Any) -> Any:
            (task, (epoch, step, forces_reset)), ((streams, run), sums) = shared, state
            keys = epoch_keys(task, streams, epoch)
            run, sums = loop.step(task, fill(numbers), keys, step, forces_reset != 0, run, sums)
            return (streams, run), sums

        def finish(_: Any, run: Any, __: Any) -> Any:
            return loop.finish(fill(run[0]), run[1])

        simulated = loop.simulated
        mask = np.zeros(simulated.num_actions, bool) if simulated._is_masked else None
        first = trace(start, self.start_context, (numbers, seed, Upcoming(np.int32(0), mask)), ())
        shared, state = (self.context, np.zeros(3, np.int32)), (first.results, self.zero_sums)
        last = trace(finish, (), (numbers, first.results), ())
        return Phases(first, trace(step, shared, numbers, state), last)

    @functools.cached_property
    def zero_sums(self) -> Any:
        return jax.eval_shape(zero_sums, self.context)

    @property
    def is_hot(self) -> bool:
        """A call on a GPU would take far longer than its one step, so the kernel stays here."""
        return processors.on_cpu()

    @functools.cached_property
    def end_epoch(self) -> Compiled:
        loop, fill = self.program, self.skeleton.fill

        def end_epoch(task: Task, numbers: Any, state: Any) -> Any:
            (streams, run), sums = state
            run, report = loop.end_epoch(task, fill(numbers), run, sums)
            scores = {_SCORES: loop.scores(fill(numbers), run)} if loop.evaluates else {}
            return (streams, run), report | scores

        state = self.traced.start.results, self.zero_sums
        traced = trace(end_epoch, self.context, self.inputs(np.intp(0))[0], state)
        if self.compiled.advance.engine == "vmap":
            return Vmapped(traced)
        return self.selector.compile(traced, self.subject, is_hot=False)

    def engines_in_use(self) -> set[str]:
        return super().engines_in_use() | ({self.end_epoch.engine} & {"vmap"})

    def batch_size(self, runs: int, width: int) -> int:
        return min(super().batch_size(runs, width), _MOST_RUNS)

    def start(self, plan: BatchPlan) -> RunBatch:
        return _HostBatch(self, plan)


class _HostBatch(RunBatch):
    # As they were at the last epoch's end.
    _states: Any

    def __init__(self, job: HostJob, plan: BatchPlan) -> None:
        self._job, self._task = job, job.program.simulated
        self._count, self._epochs = len(plan.runs), plan.epochs
        # XLA compiles for one batch size, so under vmap a short batch is padded.
        rows = plan.padded_rows if "vmap" in job.engines_in_use() else np.arange(self._count)
        self._numbers, seeds = job.inputs(plan.runs[rows])
        self._seeds, self._is_cut = seeds[: self._count].tolist(), False
        with contextlib.ExitStack() as stack:
            with self._locating_faults(lambda: f"step {self._epochs * job.epoch_steps:,}"):
                self._envs = stack.enter_context(self._task._source.open(self._seeds))
                if job.program.evaluates:
                    self._eval_envs = stack.enter_context(self._task._source.open(self._seeds))
                first = self._reset(self._epochs)
            with self._locating_faults(lambda: f"step {self._epochs * job.epoch_steps + 1:,}"):
                if plan.saved is None:
                    self._begin(seeds, jax.tree.map(lambda x: x[rows], first))
                else:
                    saved = {name: x[rows] for name, x in part("state", plan.saved.arrays).items()}
                    like = jax.tree.map(raw_shape, job.traced.start.results)
                    self._resume(unflatten(saved, like, rows.shape), first)
            self._resources = stack.pop_all()

    def advance(self, seconds: float, check_stop: Callable[[], None]) -> Arrays:
        job, steps, step = self._job, self._job.epoch_steps, 0
        sums = jax.tree.map(
            lambda x: np.zeros((len(self._states[0]), *x.shape), x.dtype), job.zero_sums
        )
        shared = job.context, np.array([self._epochs, 0, 0], np.int32)
        call = Repeated(job.compiled.advance, shared, self._numbers, (self._states, sums))
        control, run = call.shared[1], self._own_rows(call.state[0][1])
        last = steps - 1 if job.program.reset_each_epoch else -1
        # The run's first step was taken before its first epoch.
        with self._locating_faults(lambda: f"step {self._epochs * steps + step + 2:,}"):
            for step in range(steps):
                if step % _STEPS_BETWEEN_CHECKS == 0:
                    check_stop()
                if step == last:
                    _assign(run.environment.inner, self._reset(self._epochs + 1))
                control[1], control[2] = step, step == last or self._is_cut
                self._is_cut = False
                call()
                self._step(run)
        states, report = job.end_epoch(job.context, self._numbers, call.state)
        job.engines_so_far.update(job.engines_in_use())
        report = self._own_rows(report)
        if job.program.evaluates:
            seeds = [_seed(x, self._epochs, _EVALUATION) for x in self._seeds]
            arguments = self._task, self._eval_envs, seeds, self._task.eval_episodes
            end = (self._epochs + 1) * steps
            with self._locating_faults(lambda: f"in the evaluation after step {end:,}"):
                report["greedy_return"] = mean_returns(*arguments, report.pop(_SCORES))
        self._states, self._epochs = states, self._epochs + 1
        return job.postprocess({name: x[:, None] for name, x in report.items()})

    def snapshot(self, write_chunk: Any) -> Snapshot:
        return Snapshot(prefixed("state", self.states()), self._epochs * self._job.epoch_steps)

    def states(self) -> Arrays:
        return self._own_rows(flatten(self._states))

    def final_values(self) -> Arrays:
        return self._own_rows(self._job.compiled.finish((), (self._numbers, self._states), ()))

    def close(self, saved_early: bool) -> None:
        self._resources.close()

    def _begin(self, seeds: np.ndarray, first: Upcoming) -> None:
        made = self._job.compiled.start(self._job.start_context, (self._numbers, seeds, first), ())
        self._states = jax.tree.map(np.array, made)
        self._step(self._own_rows(self._states[1]))

    def _resume(self, states: Any, first: Upcoming) -> None:
        """A saved run is one step into an epoch. If that began with a reset, repeat the step."""
        self._states, run = states, self._own_rows(states[1])
        is_reset = self._job.program.reset_each_epoch or not self._epochs
        if is_reset and np.array_equal(first.observation, run.pending.observation):
            outcome = run.pending, run.environment.inner, run.environment.mask
            again = jax.tree.map(np.array, run)
            self._step(again)
            repeated = again.pending, again.environment.inner, again.environment.mask
            if jax.tree.all(jax.tree.map(np.array_equal, outcome, repeated)):
                return
            first = self._reset(self._epochs)
        why = "the same seed and action gave another outcome" if is_reset else "it cannot be saved"
        self._job.warn_once(
            "resume",
            f"the runs resume with a new episode of {self._task.name}, since {why}. They are "
            "valid, but differ from uninterrupted runs",
        )
        _assign(run.environment.inner, first)
        # The cut episode is not counted, so its rewards must not pass to the next one.
        is_open = ~(run.pending.terminated | run.pending.truncated)
        run.episode_return[is_open] = -run.pending.reward[is_open]
        run.episode_return_error[is_open] = 0
        self._is_cut = True

    def _reset(self, epoch: int) -> Upcoming:
        self._envs.reseed([_seed(x, epoch, _TRAINING) for x in self._seeds])
        observations, masks = self._envs.reset()
        return Upcoming(np.array(_indices(self._task, observations), np.int32), masks)

    def _step(self, run: Any) -> None:
        """Take the pending actions, and write their outcomes into the arrays of `run`."""
        pending, environment, task = run.pending, run.environment, self._task
        if -1 in (actions := pending.action.tolist()):
            where = f"seed {self._seeds[actions.index(-1)]}"
            raise error_of(task, where, Cause.ILLEGAL_ACTION, [])
        step = self._envs.step(pending.action)
        pending.next_observation[:] = indices = _indices(task, step.final_observations)
        for copy in step.ended.nonzero()[0].tolist():
            indices[copy] = _index(task, step.observations, copy)
        environment.inner.observation[:], pending.reward[:] = indices, step.rewards
        pending.terminated[:], pending.truncated[:] = step.terminated, step.ended > step.terminated
        if step.masks is not None:
            environment.mask[:], environment.inner.mask[:] = step.final_masks, step.masks

    def _own_rows(self, arrays: Any) -> Any:
        """Views without the rows that only pad the batch."""
        return jax.tree.map(lambda x: np.asarray(x)[: self._count], arrays)

    @contextlib.contextmanager
    def _locating_faults(self, when: Callable[[], str]) -> Iterator[None]:
        try:
            yield
        except FaultyEnvironmentError as fault:
            fault.locate(f"seed {self._seeds[fault.copy or 0]}, {when()}")
            raise


def mean_returns(
    task: SimulatedTask, envs: Any, seeds: Sequence[int], episodes: int, scores: np.ndarray | None
) -> np.ndarray:
    """For each environment, over episodes of its greedy policy, or else of the uniform one.

    `scores` is [envs, S, A] or [envs, horizon, S, A].
    """
    envs.reseed(seeds)
    (observations, masks), copies = envs.reset(), np.arange(len(seeds))
    generators = [np.random.default_rng([seed, _EVALUATION + 1]) for seed in seeds]
    totals, (ended, times) = np.zeros(len(seeds)), np.zeros((2, len(seeds)), int)
    shape = _STEPS_BETWEEN_CHECKS, task.num_actions
    blocks = (np.stack([x.random(shape) for x in generators], 1) for _ in itertools.count())
    for noise in itertools.chain.from_iterable(blocks):
        is_best = np.ones(noise.shape, bool) if masks is None else masks
        if scores is not None:
            place = (copies, times)[: scores.ndim - 2]
            rows = np.where(is_best, scores[*place, _indices(task, observations)], -np.inf)
            is_best = is_best & ~(rows < rows.max(axis=1, keepdims=True))
        step = envs.step(np.where(is_best, noise, -1).argmax(axis=1))
        observations, masks, is_playing = step.observations, step.masks, ended < episodes
        totals += np.where(is_playing, step.rewards, 0)
        ended, times = ended + step.ended, np.where(step.ended, 0, times + 1)
        if task.horizon is None:
            is_stuck = is_playing & (times >= LONGEST_EVALUATION)
            totals[is_stuck], ended[is_stuck] = np.nan, episodes
        if ended.min() >= episodes:
            break
    return totals / episodes


def uniform_return(task: SimulatedTask) -> float:
    """An estimate."""
    seeds = range(_UNIFORM_COPIES)
    with task._source.open(seeds) as envs:
        return float(mean_returns(task, envs, seeds, UNIFORM_EPISODES // len(seeds), None).mean())


def _seed(seed: int, epoch: int, purpose: int) -> int:
    """Each epoch has its own, so that a resumed run can put its environment where it was."""
    return int(np.random.SeedSequence([seed, epoch, purpose]).generate_state(1)[0])


def _indices(task: SimulatedTask, observations: Sequence[Any]) -> list[int]:
    return [_index(task, observations, copy) for copy in range(len(observations))]


def _index(task: SimulatedTask, observations: Sequence[Any], copy: int) -> int:
    try:
        return task._index(observations[copy])
    except Exception as error:
        fault = FaultyEnvironmentError(
            f"on {task.name}, the observation {observations[copy]!r:.80} has no state index: "
            f"{type(error).__name__}: {error}"
        )
        fault.copy = copy
        raise fault from error


def _assign(target: Upcoming, values: Upcoming) -> None:
    target.observation[:] = values.observation
    if values.mask is not None:
        target.mask[:] = values.mask
