"""`wqljax train`."""

import argparse
import re
from pathlib import Path

from wqljax.cli.outputs import default_folder, run_and_save, show_results, stored_results
from wqljax.cli.setting_up import checking_input
from wqljax.cli.train_atari import AtariJob
from wqljax.cli.train_gymnax import GymnaxJob
from wqljax.experiments import checkpoints
from wqljax.experiments.storage import FILE_NAME


def execute(options: argparse.Namespace) -> None:
    # Gym's older names count too, so that the answer to one can be the name to use.
    is_atari = re.search(r"^ale/|-v5$|(noframeskip|deterministic)-v", options.env, re.IGNORECASE)
    with checking_input() as warned:
        job = AtariJob(options) if is_atari else GymnaxJob(options)
    (name,) = job.plan.tasks
    folder = Path(options.out or default_folder(name, job.plan)).expanduser()
    file, is_resumed = folder / FILE_NAME, checkpoints.holds_progress(folder)
    checkpoints.stored_width(folder, job.plan.experiment(), options.batch_width)
    results = stored_results(file, job.plan)
    if results is None:
        job.check(folder)

    print(*job.introduction(), *warned, sep="\n")
    if results is None:
        start = "Resuming from" if is_resumed else "The same command resumes from"
        print(f"{start} the checkpoints in {folder}.", flush=True)
        logs = folder / "tensorboard" if options.tensorboard else None
        work = "Finished" if is_resumed else "Trained"
        results = run_and_save(lambda: job.run(folder, logs), file, work)
    else:
        print(f"Already run, by wqljax {results.attrs['wqljax_version']}: showing what is stored.")
    show_results(results, file)
