"""`wqljax train`."""

import argparse
import re
from pathlib import Path
from typing import Any

from wqljax.cli import outputs
from wqljax.cli.cluster import as_a_team
from wqljax.cli.setting_up import (
    checking_input,
    keep_compiled_code,
    printing_warnings,
    use_every_core,
)
from wqljax.cli.train_atari import AtariJob
from wqljax.cli.train_gymnax import GymnaxJob
from wqljax.deep.atari.training import ONE_PROCESS
from wqljax.experiments import checkpoints, reuse
from wqljax.experiments.results import FILE_NAME


def execute(options: argparse.Namespace) -> None:
    # Gym's older names count too, so that the answer to one can be the name to use.
    is_atari = re.search(r"^ale/|-v5$|(noframeskip|deterministic)-v", options.env, re.IGNORECASE)
    if not is_atari:
        use_every_core()
    elif options.distributed:
        raise ValueError(ONE_PROCESS)
    keep_compiled_code()
    with as_a_team(options.distributed) as team:
        with checking_input() as warned:
            job: Any = AtariJob(options) if is_atari else GymnaxJob(options)
        plan = job.plan
        team.agree(plan.experiment(), batch_width=options.batch_width)
        (name,) = plan.tasks
        folder = Path(options.out or outputs.default_folder(name, plan)).expanduser()
        file, is_resumed = folder / FILE_NAME, checkpoints.holds_progress(folder)
        checkpoints.stored_manifest(folder, plan.experiment(), options.batch_width)
        results = outputs.earlier_results(file, plan, team)
        with printing_warnings():
            rest = reuse.remainder(plan, results, file)
        if rest is not None:
            job.check(rest, folder)

        print(*job.introduction(), *warned, sep="\n")
        outputs.say_what_is_reused(results, plan, rest)
        if rest is not None:
            start = "Resuming from" if is_resumed else "The same command resumes from"
            print(f"{start} the checkpoints in {folder}.", flush=True)
            logs = folder / "tensorboard" if options.tensorboard else None
            work = "Finished" if is_resumed else "Trained"
            outputs.check_writable(folder)
            results = outputs.run_and_save(lambda: job.run(rest, folder, logs), results, file, work)
    if team.leads and results is not None:
        outputs.show_results(results, plan, file)
