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
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array

from wqljax.checks import check_count
from wqljax.deep import trainer
from wqljax.deep.agents.base import AgentState, DeepAgent
from wqljax.deep.device_training import default_epoch_steps
from wqljax.deep.envs.base import HostTask
from wqljax.deep.envs.encoded import encoded
from wqljax.deep.experiment import Training, TrainingJob
from wqljax.deep.host_loop import Stepper, greedy_player, play, uniform_player
from wqljax.deep.host_run import (
    Counts,
    HostRun,
    HostStream,
    Sums,
    generator,
    initial_state,
    sampling_bytes,
)
from wqljax.deep.replay import FrameReplay, ring_length, slot_dtype
from wqljax.deep.status import Status, StatusLine
from wqljax.environments.faults import FaultyEnvironmentError, located
from wqljax.experiments.archives import Arrays, flatten, part, prefixed, read_archive, unflatten
from wqljax.experiments.experiment import (
    BatchPlan,
    Job,
    RunBatch,
    RunOptions,
    Snapshot,
    check_whole_epochs,
)
from wqljax.experiments.identity import describe_for_resuming
from wqljax.experiments.metrics import Metrics
from wqljax.experiments.resources import Requirements, bytes_of
from wqljax.memory import size_text

MOST_ENVS, MOST_EPOCHS, MOST_STEPS = 1_024, 10_000, 2_000_000_000
_EMULATOR_EPOCH_STEPS = 250_000
# Returning to the runner after every step would slow a quick environment.
_SECONDS_OF_STEPS = 0.05
# The uniform policy plays rounds of this many episodes, up to the most episodes or steps.
_UNIFORM_ROUND, _MOST_UNIFORM_EPISODES, _MOST_UNIFORM_STEPS = 16, 128, 10_000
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
        return math.ceil(
            others * (self.training.requirements.per_run - self.training.working_bytes)
        )

    @property
    def steps_at_once(self) -> int:
        return self.training.num_envs

    def start(self, plan: BatchPlan) -> "HostBatch":
        return HostBatch(self, int(plan.runs[0]), plan.saved)


class HostBatch(RunBatch):
    """A batch of one run. Each `advance` is some steps, or the evaluation that ends an epoch."""

    def __init__(self, job: HostJob, number: int, saved: Snapshot | None) -> None:
        training, agent, seed = job.training, job.agent(number), int(job.identify(number)[1])
        task = encoded(job.task, agent.encoding)
        sizes = (training.capacity(agent), training.num_envs)
        replay = FrameReplay(*sizes, task.frames, task.spec.num_actions, task.spec.masked)
        state = initial_state(agent, task.spec, np.uint32(seed))
        run = HostRun(task=task, agent=agent, seed=seed, state=state, replay=replay)
        self._training, self._run, self._raw_task = training, run, job.task
        self._label = job.label(number)
        # The replay's saved chunks, and how far each ring had been written at the end of each.
        self._chunks: list[tuple[Path, np.ndarray]] = []
        if saved is not None:
            self._restore(saved)
        self._saved_steps = run.counts.steps
        with contextlib.ExitStack() as stack:
            self._status = training.status(self._label, run, job.shows_progress)
            stack.callback(self._status.close)
            if run.counts.steps:
                self._status.resumed()
            random = generator(seed, HostStream.TRAINING, run.counts.steps)
            with located(f"{self._label}, step {run.counts.steps:,}"):
                envs = stack.enter_context(task.open(training.num_envs, random))
                self._stepper = Stepper(run, envs)
            self._resources = stack.pop_all()

    def advance(self, seconds: float, check_stop: Callable[[], None]) -> Arrays:
        counts = self._run.counts
        if counts.steps < (counts.epochs + 1) * self._training.epoch_steps and not counts.nan_step:
            self._take_steps(min(seconds, _SECONDS_OF_STEPS), check_stop)
            return {}
        self._stepper.learner.finish_updates()
        if not trainer.is_finite(self._run.state.params):
            counts.nan_step = counts.nan_step or counts.steps
        self.needs_save = self._training.saves_every_epoch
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
        if run.priorities is not None and self._chunks:
            state |= prefixed("priorities", run.priorities.saved())
        arrays = prefixed("state", {name: np.asarray(x)[None] for name, x in state.items()})
        return Snapshot(arrays, run.counts.steps, tuple(file for file, _ in self._chunks))

    def final_values(self) -> Arrays:
        return {name: values[None] for name, values in flatten(self._run.state).items()}

    def close(self, saved_early: bool) -> None:
        if saved_early:
            self._status.saved()
        self._resources.close()

    def _take_steps(self, seconds: float, check_stop: Callable[[], None]) -> None:
        """At least one step, and more until the epoch ends, a save is due or the time is up."""
        counts, deadline = self._run.counts, time.monotonic() + seconds
        next_save = self._saved_steps + most_unsaved_steps(self._run.replay.slots.size)
        end = min(next_save, (counts.epochs + 1) * self._training.epoch_steps)
        try:
            self._status.stepped(self._stepper.step())
            while counts.steps < end and not counts.nan_step and time.monotonic() < deadline:
                check_stop()
                self._status.stepped(self._stepper.step())
        except FaultyEnvironmentError as fault:
            fault.locate(f"{self._label}, step {counts.steps + 1 + (fault.copy or 0):,}")
            raise
        self.needs_save = counts.steps >= next_save

    def _restore(self, saved: Snapshot) -> None:
        run, arrays = self._run, {name: rows[0] for name, rows in saved.arrays.items()}
        run.state = unflatten(part("agent", arrays), run.state)
        run.counts = Counts(**{name: x.item() for name, x in part("state.counts", arrays).items()})
        run.sums = Sums(**{name: x.item() for name, x in part("state.sums", arrays).items()})
        if not saved.chunks:
            run.counts.refilled_at = run.counts.steps + run.agent.learning_starts
            if not run.counts.nan_step:
                warnings.warn(
                    f"a finished run keeps its replay only with {self._training.replay_option}"
                    "=True. This one goes on from its last network, and fills a new replay for "
                    f"{run.agent.learning_starts:,} steps before it learns again",
                    stacklevel=2,
                )
            return
        self._chunks = list(zip(saved.chunks, arrays["state.chunk_ends"], strict=True))
        slots = itertools.chain.from_iterable(map(read_archive, saved.chunks))
        run.replay.restore(slots, written=self._chunks[-1][1])
        if run.priorities is not None:
            run.priorities.restore(part("state.priorities", arrays))

    def _end_epoch(self, check_stop: Callable[[], None]) -> Arrays:
        training, run, sums = self._training, self._run, self._run.sums
        metrics: dict[str, Any] = {
            "online_return": sums.score / sums.games if sums.games else math.nan,
            "episodes": sums.games,
            "loss": sums.loss / sums.updates if sums.updates else math.nan,
            **run.measure(training.tracked_in(self._raw_task)),
        }
        if training.eval_episodes:
            self._status.evaluating()
            began = time.monotonic()
            random = generator(run.seed, HostStream.EVALUATION, run.counts.epochs)
            player = greedy_player(run.agent, run.state, training.eval_epsilon, random)
            length = (training.eval_episodes, training.eval_steps)
            with located(f"{self._label}, after step {run.counts.steps:,}"):
                scores = play(self._raw_task, player, random, *length, check_stop)
            metrics["greedy_return"] = scores.mean()
            self._status.evaluated(time.monotonic() - began)
        run.counts.epochs, run.sums = run.counts.epochs + 1, Sums()
        self._status.epoch_ended(metrics)
        curves = training.blank_curves(1, 1)
        curves |= {
            name: np.full_like(x, metrics[name]) for name, x in curves.items() if name in metrics
        }
        metrics |= _own_metrics(training.metrics, run.agent, run.state)
        return {name: np.asarray(x)[None, None] for name, x in metrics.items()} | curves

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
    # For compiled code, activations and environments.
    working_bytes: ClassVar[int] = 10**8
    # The first observation of an episode takes a slot of its own.
    slots_per_step: ClassVar[float] = 2
    saves_every_epoch: ClassVar[bool] = False
    # The argument that keeps a finished run's replay, and the word for what a replay holds.
    replay_option: ClassVar[str] = "keep_states"
    replay_unit: ClassVar[str] = "observations"

    def checked(self) -> Self:
        steps, num_envs = check_count("steps", self.steps, 1, MOST_STEPS), self._checked_num_envs()
        if self.eval_steps and not self.eval_episodes:
            raise ValueError("eval_steps needs eval_episodes of at least 1")
        for task in (task for task in self.tasks.values() if task.has_window):
            warnings.warn(
                f"{task.name} has render_mode='human', so training draws every step and is slow",
                stacklevel=4,
            )
        epoch_steps = self._checked_epoch_steps(steps, num_envs)
        if epoch_steps < num_envs:
            raise ValueError(
                f"an epoch of {epoch_steps:,} steps is shorter than num_envs ({num_envs:,})"
            )
        if steps // epoch_steps > MOST_EPOCHS:
            raise ValueError(
                f"this would be {steps // epoch_steps:,} epochs; the limit is {MOST_EPOCHS:,}. "
                "Raise epoch_steps"
            )
        tracked = self.checked_tracked()
        lengths = {"steps": steps, "epoch_steps": epoch_steps, "num_envs": num_envs}
        return dataclasses.replace(self, **lengths, tracked=tracked)  # type: ignore[arg-type]

    def _checked_num_envs(self) -> int:
        """At its default of 1, `num_envs` follows a vector environment."""
        vectors = [task for task in self.tasks.values() if task.num_envs]
        count = vectors[0].num_envs if vectors and self.num_envs == 1 else self.num_envs
        for task in (task for task in vectors if task.num_envs != count):
            raise ValueError(
                f"{task.name} is a vector of {task.num_envs} environments, and num_envs is "
                f"{count}. Leave num_envs out, or pass a single environment to be copied"
            )
        return check_count("num_envs", count, 1, MOST_ENVS)

    def _checked_epoch_steps(self, steps: int, num_envs: int) -> int:
        if self.epoch_steps is None:
            longest = max(task.max_episode_steps or 1 for task in self.tasks.values())
            return default_epoch_steps(steps, 1, num_envs * longest)
        check_whole_epochs(steps, length := check_count("epoch_steps", self.epoch_steps))
        return length

    def describe_tasks(self) -> dict[str, Any]:
        records = super().describe_tasks()
        # Leave out a None, so that Atari checkpoints from before this entry still match.
        for record in (record for record in records.values() if record["best_return"] is None):
            del record["best_return"]
        return records

    def describe_options(self) -> dict[str, Any]:
        names = ("num_envs", "eval_episodes", "eval_steps", "eval_epsilon")
        options = {name: getattr(self, name) for name in names}
        if self.tracked is not None:
            options["track_observations"] = describe_for_resuming(self.tracked)
        return options

    def capacity(self, agent: DeepAgent) -> int:
        """The replay need not outgrow the run. Resets take slots too, hence the margin."""
        return min(agent.replay_capacity, 2 * (self.steps + self.num_envs))

    @functools.cached_property
    def requirements(self) -> Requirements:
        encodings, capacity = (
            {x.encoding for x in self.variants},
            max(map(self.capacity, self.variants)),
        )
        tasks = [encoded(task, x) for task in self.tasks.values() for x in encodings]
        slot = max(slot_dtype(x.frames, x.spec.num_actions, x.spec.masked).itemsize for x in tasks)
        depth = max(task.frames.depth for task in tasks)
        slots = self.num_envs * ring_length(capacity, self.num_envs, depth)
        # Slots that are never written take no memory.
        ever_written = math.ceil(self.slots_per_step * self.steps)
        held = min(slots, ever_written)
        # At the peak, the disk has two extra chunks: one partly overwritten, and one being written.
        on_disk = min(held + 2 * min(held, most_unsaved_steps(slots)), ever_written)
        state = max(bytes_of(job.agent_shapes) for job in self.training_jobs)
        sampling = max(
            sampling_bytes(x, y, self.num_envs, held) for x in self.variants for y in tasks
        )
        needs = self.final_state_needs()
        requirements = Requirements(
            **needs,
            per_run=held * slot + sampling + _STATE_COPIES * state + self.working_bytes,
            run_text=f"a replay of {held:,} {self.replay_unit} takes {size_text(held * slot)}",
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
        if self.replay_option == "keep_states" and self.keep_replay != options.keep_states:
            return dataclasses.replace(self, keep_replay=bool(options.keep_states)).run(options)
        return super().run(options)

    def status(self, label: str, run: HostRun, show: bool | None) -> Status:
        return Status()

    @property
    def uniform_episodes(self) -> int | str:
        return f"{_UNIFORM_ROUND} to {_MOST_UNIFORM_EPISODES}"

    def uniform_return(self, task: HostTask) -> float:
        # An environment that never ends has no return.
        if not self.eval_episodes and (task.max_episode_steps or math.inf) > self.steps:
            return math.nan
        random, steps, scores = generator(0, HostStream.UNIFORM, 0), 0, list[float]()
        uniform = uniform_player(task.spec.num_actions, random)

        def player(stacks: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
            nonlocal steps
            steps += len(stacks)
            return uniform(stacks, masks)

        with located("the uniform policy, after all runs"):
            while len(scores) < _MOST_UNIFORM_EPISODES and steps < _MOST_UNIFORM_STEPS:
                scores += play(task, player, random, _UNIFORM_ROUND, most_envs=1).tolist()
        return float(np.mean(scores))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmulatorTraining(HostTraining):
    """Its runs take days. Each reports its own progress, in frames, and saves after every epoch."""

    writes_results_so_far, has_progress_bar, saves_every_epoch = True, False, True
    working_bytes, slots_per_step = 10**9, 1.1
    replay_option, replay_unit = "keep_replay", "frames"

    def checked(self) -> Self:
        name = next(iter(self.tasks.values())).name
        if self.tracked is not None:
            raise ValueError(f"track_observations does not work on {name}, which is not JAX")
        for encoding in {variant.encoding for variant in self.variants} - {"raw"}:
            raise ValueError(f"on {name} the encoding must be 'raw', got {encoding!r}")
        return super().checked()

    def _checked_epoch_steps(self, steps: int, num_envs: int) -> int:
        task, given = next(iter(self.tasks.values())), self.epoch_steps
        length = (
            min(steps, _EMULATOR_EPOCH_STEPS)
            if given is None
            else check_count("epoch_steps", given)
        )
        if steps % length:
            raise ValueError(
                f"{length_text(task, steps)} do not fill whole epochs of "
                f"{length_text(task, length)}; change the length of the run or of an epoch"
            )
        return length

    def status(self, label: str, run: HostRun, show: bool | None) -> Status:
        return StatusLine(label, run, self, show)

    def frames(self, task_number: int, steps: Any) -> dict[str, Any]:
        return {"frames": list(self.tasks.values())[task_number].frames_per_step * steps}

    @property
    def uniform_episodes(self) -> int:
        return self.eval_episodes

    def uniform_return(self, task: HostTask) -> float:
        if not self.eval_episodes:
            return math.nan
        random = generator(0, HostStream.UNIFORM, 0)
        player = uniform_player(task.spec.num_actions, random)
        return play(task, player, random, self.eval_episodes).mean()


def most_unsaved_steps(capacity: int) -> int:
    """A save is also due after this many steps, which bounds the size of a chunk."""
    return max(capacity // 10, 50_000)


def length_text(task: Any, steps: int) -> str:
    return f"{task.frames_per_step * steps:,} frames ({steps:,} steps)"


@functools.partial(jax.jit, static_argnums=0)
def _own_metrics(metrics: Metrics, agent: DeepAgent, state: AgentState) -> dict[str, Array]:
    return metrics(agent, state)
