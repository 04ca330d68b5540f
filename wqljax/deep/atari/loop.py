"""One Atari run from wherever it stands to its end: epochs, evaluations, saves and reports."""

import dataclasses
import math
import time
from collections.abc import Callable

import numpy as np

from wqljax.deep.atari import compiled
from wqljax.deep.atari.evaluation import greedy_player, play
from wqljax.deep.atari.plan import Member, Plan
from wqljax.deep.atari.progress import Progress, number
from wqljax.deep.atari.run import Run, Stepper, Sums
from wqljax.deep.atari.saving import Saver
from wqljax.deep.envs.atari import SOURCES, Use, generator, open_emulators
from wqljax.deep.policy import is_sound
from wqljax.deep.replay.host import FrameReplay
from wqljax.deep.results import CURVES
from wqljax.experiments.signals import Stopped


def blank_reports(plan: Plan) -> dict[str, np.ndarray]:
    names = [name for name in CURVES if plan.eval_episodes or name != "greedy_return"]
    reports = {name: np.full(plan.epochs, np.nan, np.float32) for name in names}
    return reports | {"episodes": np.zeros(plan.epochs, np.int32)}


def new_run(plan: Plan, member: Member) -> Run:
    agent, source = plan.variants[member.position], SOURCES[plan.game.emulator]
    return Run(
        agent=agent,
        seed=member.seed,
        state=compiled.initial_state(agent, plan.game.spec, np.uint32(member.seed)),
        replay=FrameReplay(plan.capacity(agent), plan.num_envs, source.pads_with_zeros),
        reports=blank_reports(plan),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    plan: Plan
    run: Run
    saver: Saver | None
    progress: Progress
    stop_if_asked: Callable[[], None]
    # Hears each epoch's number once its report is saved, so that none is heard and then lost.
    on_epoch: Callable[[int], None]

    def finish(self) -> None:
        if self._is_over():
            return
        plan, counts = self.plan, self.run.counts
        if counts.steps:
            self.progress.say(f"resuming at {self.progress.frames()} frames, with new games")
        random = generator(self.run.seed, Use.TRAINING, counts.steps)
        with open_emulators(plan.game, plan.num_envs, random) as emulators:
            stepper = Stepper(self.run, emulators)
            try:
                while not self._is_over():
                    self._train(stepper, (counts.epochs + 1) * plan.epoch_steps)
                    self._close_epoch()
            except Stopped:
                if self.saver is not None:
                    self._save(stepper)
                    self.progress.say(f"saved at {self.progress.frames()} frames")
                raise

    def _is_over(self) -> bool:
        return self.run.counts.epochs == self.plan.epochs

    def _train(self, stepper: Stepper, until: int) -> None:
        counts = self.run.counts
        while counts.steps < until and not counts.nan_step:
            self.stop_if_asked()
            stepper.step()
            self.progress.stepped(stepper.scores)
            if self.saver is not None and self.saver.is_due():
                self._save(stepper)
        stepper.catch_up()
        # The last update may be the one that broke the network, and no loss has shown it yet.
        if not is_sound(self.run.state):
            counts.nan_step = counts.nan_step or counts.steps

    def _close_epoch(self) -> None:
        run, epoch = self.run, self.run.counts.epochs
        if run.counts.nan_step:
            # More steps would teach it nothing, and might take days.
            run.counts.epochs = self.plan.epochs
            line = f"stopped, as the loss was not finite by step {run.counts.nan_step:,}"
        else:
            report = self._report()
            for name, value in report.items():
                run.reports[name][epoch] = value
            run.counts.epochs, run.sums = epoch + 1, Sums()
            line = self._summary(report)
        if self.saver is not None:
            self.saver.save(with_replay=not self._is_over())
        self.on_epoch(epoch)
        self.progress.say(line)

    def _report(self) -> dict[str, float]:
        plan, run, sums = self.plan, self.run, self.run.sums
        report = {
            "online_return": sums.score / sums.games if sums.games else math.nan,
            "episodes": sums.games,
            "loss": sums.loss / sums.updates if sums.updates else math.nan,
            "spread": run.spread(),
        }
        if plan.eval_episodes:
            self.progress.evaluating()
            began, random = time.monotonic(), generator(run.seed, Use.EVALUATION, run.counts.epochs)
            player = greedy_player(run.agent, run.state, plan.eval_epsilon, random)
            length = (plan.eval_episodes, plan.eval_steps)
            scores = play(plan.game, player, random, *length, self.stop_if_asked)
            report["greedy_return"] = scores.mean()
            self.progress.evaluated(time.monotonic() - began)
        return report

    def _summary(self, report: dict[str, float]) -> str:
        evaluation, epoch = report.get("greedy_return"), self.run.counts.epochs
        return (
            f"epoch {epoch} of {self.plan.epochs}, {self.progress.frames()} frames: "
            + ("" if evaluation is None else f"evaluation {number(evaluation)}, ")
            + f"training score {number(report['online_return'])}, spread {report['spread']:.3g}"
        )

    def _save(self, stepper: Stepper) -> None:
        assert self.saver is not None
        stepper.wait()
        self.saver.save()
