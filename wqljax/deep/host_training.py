"""A training on environments that run on the host: its checks, epochs and checkpoints.

Runs take turns, since each may need a large replay buffer in host memory.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from wqljax.checks import check_count
from wqljax.deep import trainer
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.envs.base import HostTask
from wqljax.deep.experiment import Training, TrainingJob
from wqljax.deep.host_loop import Stepper, greedy_player, play
from wqljax.deep.host_run import Counts, HostRun, HostStream, Sums, generator, initial_state
from wqljax.deep.replay import FrameReplay, ring_length, slot_dtype
from wqljax.deep.status import StatusLine
from wqljax.experiments.archives import Arrays, flatten, part, prefixed, read_archive, unflatten
from wqljax.experiments.experiment import BatchPlan, Job, RunBatch, RunOptions, Snapshot
from wqljax.experiments.metrics import Metrics
from wqljax.experiments.resources import Requirements, bytes_of
from wqljax.memory import size_text

MOST_ENVS, MOST_EPOCHS, MOST_STEPS = 1_024, 10_000, 2_000_000_000
_DEFAULT_EPOCH_STEPS = 250_000
# For compiled code, activations and emulators.
_WORKING_BYTES = 10**9
# The agent's state, its gradients, and a copy that is being saved.
_STATE_COPIES = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostJob(TrainingJob):
    # Its snapshot has only counters, and the replay has an option of its own.
    always_keeps_state = True

    shows_progress: bool | None = None

    @property
    def state_bytes(self) -> int:
        # The runs share the working memory, and that of the run under way is counted already.
        others = (self.training.runs - 1) / self.training.runs
        return math.ceil(others * (self.training.requirements.per_run - _WORKING_BYTES))

    @property
    def steps_at_once(self) -> int:
        return self.training.num_envs

    def start(self, plan: BatchPlan) -> "HostBatch":
        return HostBatch(self, int(plan.runs[0]), plan.saved)


class HostBatch(RunBatch):
    """A batch of one run. Each `advance` is one step, or the evaluation that ends an epoch."""

    def __init__(self, job: HostJob, number: int, saved: Snapshot | None) -> None:
        training, task = job.training, job.task
        agent, seed = job.agent(number), int(job.identify(number)[1])
        sizes = (training.capacity(agent), training.num_envs)
        replay = FrameReplay(*sizes, task.frames, task.spec.num_actions, task.spec.masked)
        state = initial_state(agent, task.spec, np.uint32(seed))
        run = HostRun(task=task, agent=agent, seed=seed, state=state, replay=replay)
        self._training, self._run = training, run
        # The replay's saved chunks, and how far each ring had been written at the end of each.
        self._chunks: list[tuple[Path, np.ndarray]] = []
        if saved is not None:
            self._restore(saved)
        self._saved_steps = run.counts.steps
        with contextlib.ExitStack() as stack:
            self._status = StatusLine(job.label(number), run, training, job.shows_progress)
            stack.callback(self._status.close)
            if run.counts.steps:
                self._status.say(f"resuming at {self._status.frames()} frames, with new games")
            random = generator(seed, HostStream.TRAINING, run.counts.steps)
            self._stepper = Stepper(run, stack.enter_context(task.open(training.num_envs, random)))
            self._resources = stack.pop_all()

    def advance(self, seconds: float, check_stop: Callable[[], None]) -> Arrays:
        counts = self._run.counts
        if counts.steps < (counts.epochs + 1) * self._training.epoch_steps and not counts.nan_step:
            self._status.stepped(self._stepper.step())
            unsaved = counts.steps - self._saved_steps
            self.needs_save = unsaved >= most_unsaved_steps(self._run.replay.slots.size)
            return {}
        self._stepper.learner.finish_updates()
        if not trainer.is_finite(self._run.state.params):
            counts.nan_step = counts.nan_step or counts.steps
        self.needs_save = True
        return self._give_up() if counts.nan_step else self._end_epoch(check_stop)

    def snapshot(self, write_chunk: Callable[[Arrays], Path]) -> Snapshot:
        """It writes only the replay's new slots. A finished run keeps them only on request."""
        self._stepper.learner.wait()
        run, replay = self._run, self._run.replay
        if run.counts.epochs == self._training.epochs and not self._training.keep_replay:
            self._chunks = []
        elif new_slots := replay.slots_since(self._chunks[-1][1] if self._chunks else 0):
            still_held = [
                (file, ends) for file, ends in self._chunks if (ends > replay.oldest).any()
            ]
            self._chunks = [*still_held, (write_chunk(new_slots), replay.written.copy())]
        self._saved_steps, self.needs_save = run.counts.steps, False
        state = prefixed("counts", vars(run.counts)) | prefixed("sums", vars(run.sums))
        state["chunk_ends"] = np.array([ends for _, ends in self._chunks], np.int64)
        arrays = prefixed("state", {name: np.asarray(x)[None] for name, x in state.items()})
        return Snapshot(arrays, run.counts.steps, tuple(file for file, _ in self._chunks))

    def final_values(self) -> Arrays:
        return {name: values[None] for name, values in flatten(self._run.state).items()}

    def close(self, saved_early: bool) -> None:
        if saved_early:
            self._status.say(f"saved at {self._status.frames()} frames")
        self._resources.close()

    def _restore(self, saved: Snapshot) -> None:
        run, arrays = self._run, {name: rows[0] for name, rows in saved.arrays.items()}
        run.state = jax.device_put(unflatten(part("agent", arrays), run.state))
        run.counts = Counts(**{name: x.item() for name, x in part("state.counts", arrays).items()})
        run.sums = Sums(**{name: x.item() for name, x in part("state.sums", arrays).items()})
        if not saved.chunks:
            run.counts.refilled_at = run.counts.steps + run.agent.learning_starts
            if not run.counts.nan_step:
                warnings.warn(
                    "a finished run keeps its replay only with keep_replay=True. This one goes on "
                    "from its last network, and fills a new replay for "
                    f"{run.agent.learning_starts:,} steps before it learns again",
                    stacklevel=2,
                )
            return
        self._chunks = list(zip(saved.chunks, arrays["state.chunk_ends"], strict=True))
        slots = itertools.chain.from_iterable(map(read_archive, saved.chunks))
        run.replay.restore(slots, written=self._chunks[-1][1])

    def _end_epoch(self, check_stop: Callable[[], None]) -> Arrays:
        training, run, sums = self._training, self._run, self._run.sums
        metrics = {
            "online_return": sums.score / sums.games if sums.games else math.nan,
            "episodes": sums.games,
            "loss": sums.loss / sums.updates if sums.updates else math.nan,
            "spread": run.posterior_std(),
        }
        if training.eval_episodes:
            self._status.evaluating()
            began = time.monotonic()
            random = generator(run.seed, HostStream.EVALUATION, run.counts.epochs)
            player = greedy_player(run.agent, run.state, training.eval_epsilon, random)
            length = (training.eval_episodes, training.eval_steps)
            metrics["greedy_return"] = play(run.task, player, random, *length, check_stop).mean()
            self._status.evaluated(time.monotonic() - began)
        run.counts.epochs, run.sums = run.counts.epochs + 1, Sums()
        self._status.epoch_ended(metrics)
        curves = training.blank_curves(1, 1)
        curves |= {name: np.full_like(curves[name], x) for name, x in metrics.items()}
        own = _own_metrics(training.metrics, run.agent, run.state)
        return curves | {name: np.asarray(x)[None, None] for name, x in own.items()}

    def _give_up(self) -> Arrays:
        """After a NaN, more steps would teach the agent nothing, and might take days."""
        counts, epochs = self._run.counts, self._training.epochs
        self._status.say(f"stopped, as the loss was not finite by step {counts.nan_step:,}")
        curves, counts.epochs = self._training.blank_curves(1, epochs - counts.epochs), epochs
        curves["nan_step"][:] = counts.nan_step
        return curves


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostTraining(Training):
    job_class = HostJob
    most_runs = 1_000
    writes_results_so_far, has_progress_bar = True, False

    def checked(self) -> Self:
        task, steps = (
            next(iter(self.tasks.values())),
            check_count("steps", self.steps, 1, MOST_STEPS),
        )
        check_count("num_envs", self.num_envs, 1, MOST_ENVS)
        if self.eval_steps and not self.eval_episodes:
            raise ValueError("eval_steps needs eval_episodes of at least 1")
        if self.tracked is not None:
            raise ValueError(f"track_observations does not work on {task.name}, which is not JAX")
        for encoding in {variant.encoding for variant in self.variants} - {"raw"}:
            raise ValueError(f"on {task.name} the encoding must be 'raw', got {encoding!r}")
        epoch_steps = _epoch_steps(task, steps, self.epoch_steps, self.num_envs)
        return dataclasses.replace(self, steps=steps, epoch_steps=epoch_steps)

    def describe_tasks(self) -> dict[str, Any]:
        records = super().describe_tasks()
        # Leave out a None, so that Atari checkpoints from before this entry still match.
        for record in (record for record in records.values() if record["best_return"] is None):
            del record["best_return"]
        return records

    def describe_options(self) -> dict[str, Any]:
        names = ("num_envs", "eval_episodes", "eval_steps", "eval_epsilon")
        return {name: getattr(self, name) for name in names}

    def capacity(self, agent: DeepAgent) -> int:
        """The replay need not outgrow the run. Resets take slots too, hence the margin."""
        return min(agent.replay_capacity, 2 * (self.steps + self.num_envs))

    @functools.cached_property
    def requirements(self) -> Requirements:
        tasks, capacity = self.tasks.values(), max(map(self.capacity, self.variants))
        slot = max(slot_dtype(x.frames, x.spec.num_actions, x.spec.masked).itemsize for x in tasks)
        depth = max(task.frames.depth for task in tasks)
        slots = self.num_envs * ring_length(capacity, self.num_envs, depth)
        # Slots that are never written take no memory. The extra tenth allows for resets.
        ever_written = math.ceil(1.1 * self.steps)
        held = min(slots, ever_written)
        # At the peak, the disk has two extra chunks: one partly overwritten, and one being written.
        on_disk = min(held + 2 * min(held, most_unsaved_steps(slots)), ever_written)
        state = max(bytes_of(job.agent_shapes) for job in self.training_jobs)
        needs = self.final_state_needs()
        requirements = Requirements(
            **needs,
            per_run=held * slot + _STATE_COPIES * state + _WORKING_BYTES,
            run_text=f"a replay of {held:,} frames takes {size_text(held * slot)}",
            run_advice="Lower replay_capacity, or free that much",
            job_runs=[self.runs],
            is_on_host=True,
            disk=(on_disk + held * (self.runs - 1) * self.keep_replay) * slot
            + needs["results"] // 2
            + state,
        )
        return self.with_outputs(requirements)

    def jobs(self, options: RunOptions) -> list[Job]:
        return [dataclasses.replace(x, shows_progress=options.progress) for x in self.training_jobs]

    def default_width(self, jobs: list[HostJob], most: int, processes: int) -> int:
        return 1

    def run(self, options: RunOptions) -> tuple[Any, Any]:
        if options.batch_width not in (None, 1):
            raise ValueError("runs on the host take turns, so batch_width can only be 1")
        return super().run(options)

    def frames(self, task_number: int, steps: Any) -> dict[str, Any]:
        return {"frames": list(self.tasks.values())[task_number].frames_per_step * steps}

    @property
    def uniform_episodes(self) -> int:
        return self.eval_episodes

    def uniform_return(self, task: HostTask) -> float:
        if not self.eval_episodes:
            return math.nan
        random = generator(0, HostStream.UNIFORM, 0)

        def player(stacks: np.ndarray) -> np.ndarray:
            return random.integers(task.spec.num_actions, size=len(stacks))

        return play(task, player, random, self.eval_episodes).mean()


def most_unsaved_steps(capacity: int) -> int:
    """A save is also due after this many steps, which bounds the size of a chunk."""
    return max(capacity // 10, 50_000)


def length_text(task: HostTask, steps: int) -> str:
    return f"{task.frames_per_step * steps:,} frames ({steps:,} steps)"


@functools.partial(jax.jit, static_argnums=0)
def _own_metrics(metrics: Metrics, agent: DeepAgent, state: AgentState) -> dict[str, Array]:
    return metrics(agent, state)


def _epoch_steps(task: HostTask, steps: int, given: int | None, num_envs: int) -> int:
    length = (
        min(steps, _DEFAULT_EPOCH_STEPS) if given is None else check_count("epoch_steps", given)
    )
    if steps % length:
        raise ValueError(
            f"{length_text(task, steps)} do not fill whole epochs of "
            f"{length_text(task, length)}; change the length of the run or of an epoch"
        )
    if length < num_envs:
        raise ValueError(f"an epoch of {length:,} steps is shorter than num_envs ({num_envs:,})")
    if steps // length > MOST_EPOCHS:
        raise ValueError(
            f"this would be {steps // length:,} epochs; the limit is {MOST_EPOCHS:,}. "
            "Raise epoch_steps"
        )
    return length
