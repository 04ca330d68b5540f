"""Refuse a training that would run out of memory or disk, days after it began."""

import math
import shutil
from pathlib import Path

import numpy as np

from wqljax.deep.atari import compiled
from wqljax.deep.atari.plan import Plan
from wqljax.deep.atari.saving import most_unsaved_steps
from wqljax.deep.replay.host import SLOT, ring_length
from wqljax.experiments import checkpoints
from wqljax.experiments.resources import bytes_of, free_host_memory, size_text

# Compiled code, activations and emulators.
_WORKING_BYTES = 10**9
# The state, its gradients, and a checkpoint on its way out.
_STATE_COPIES = 3


def check_room(plan: Plan, folder: Path | None) -> None:
    """Runs take turns, and a finished one keeps its networks but not its replay."""
    spec, seed = plan.game.spec, np.uint32(0)
    networks = [bytes_of(compiled.initial_state.eval_shape(x, spec, seed)) for x in plan.variants]
    capacity = max(map(plan.capacity, plan.variants))
    slots = plan.num_envs * ring_length(capacity, plan.num_envs)
    # Untouched slots take no memory. A tenth more than the steps leaves room for resets.
    ever_written = math.ceil(1.1 * plan.steps) * SLOT.itemsize
    replay = min(slots * SLOT.itemsize, ever_written)
    kept = len(plan.seeds) * sum(networks)
    what = f"a replay of {replay // SLOT.itemsize:,} frames takes {size_text(replay)}"
    # Other settings would not resume.
    is_begun = folder is not None and checkpoints.holds_progress(folder)
    advice = "Make room to resume" if is_begun else "Lower replay_capacity, or make room"

    needed = replay + _STATE_COPIES * max(networks) + 2 * kept + _WORKING_BYTES
    if needed > (free := free_host_memory()):
        raise MemoryError(
            f"{what}. With the networks this training needs {size_text(needed)} of memory, and "
            f"{size_text(free)} is free. {advice}"
        )
    if folder is None:
        return
    # The oldest file stays while a slot of it is held, and the newest is written before any goes.
    overlap = 2 * min(replay, most_unsaved_steps(slots) * SLOT.itemsize)
    needed = min(replay + overlap, ever_written) + kept + max(networks)
    if needed > (free := _free_disk(folder)):
        raise OSError(
            f"{what}. With the networks its checkpoints need {size_text(needed)} of disk, and "
            f"{folder} has room for {size_text(free)}. {advice}"
        )


def _free_disk(folder: Path) -> int:
    """What this training has already saved there counts as room."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    own = (file for part in ("replay", "checkpoints") for file in folder.glob(f"{part}/**/*"))
    return shutil.disk_usage(existing).free + sum(file.stat().st_size for file in own)
