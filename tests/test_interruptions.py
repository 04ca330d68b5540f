"""Each kind of run is stopped at random moments, in each way, and then resumed.

This file is also the script of the process that is killed.
"""

import contextlib
import functools
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from tests.deep.atari.toy import Toy, table_agent
from tests.support import start_python
from wqljax.deep.envs.atari import EMULATORS
from wqljax.experiments.runner import MetricsBuffer

TRIALS = 4


def sweep(**options):
    options |= {"steps": 400, "epoch_steps": 100, "seeds": 3, "batch_width": 1}
    return None, wq.sweep(wq.WQL(), wq.mdps.chain(), **options)


def gymnax(**options):
    from tests.deep.test_stored import train

    return train(options.pop("checkpoint", None), seeds=3, batch_width=1)


def atari(**options):
    options |= {"steps": 48, "epoch_steps": 24, "num_envs": 4, "eval_episodes": 3, "seeds": 2}
    return wq.deep.atari.train(table_agent(), wq.deep.atari.Game("Toy", emulator="toy"), **options)


KINDS = {"sweep": sweep, "gymnax": gymnax, "atari": atari}


def run(kind, folder):
    return KINDS[kind](checkpoint=folder, checkpoint_seconds=0)


@contextlib.contextmanager
def at_moment(moment, action):
    """Call `action` at the given one of the moments between epochs and within saves."""
    moments = []

    def counted(function):
        def call(*arguments):
            moments.append(None)
            if len(moments) == moment:
                action()
            return function(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", counted(os.fsync))
        patch.setattr(MetricsBuffer, "append", counted(MetricsBuffer.append))
        yield moments


def stopped_in_this_process(kind, way, moments, random, root):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    action, error, message = {
        "SIGTERM": (functools.partial(os.kill, os.getpid(), signal.SIGTERM), SystemExit, "143"),
        "Ctrl-C": (functools.partial(os.kill, os.getpid(), signal.SIGINT), KeyboardInterrupt, None),
        "full disk": (
            functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100, limits[1])),
            OSError,
            "could not .* If the disk is full.* resumes from the last save",
        ),
    }[way]
    # The first two moments come before any work. After the last few, nothing is written.
    for moment in random.choice(range(3, moments - 4), TRIALS, replace=False):
        try:
            with at_moment(moment, action), pytest.raises(error, match=message):
                run(kind, root / str(moment))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        yield root / str(moment)


def killed(kind, random, root):
    """A frozen process has left on disk what a kill would, so one process serves every trial."""
    with start_python(__file__, kind, cwd=root) as child:
        try:
            while not (root / "1").exists():
                assert child.poll() is None
                time.sleep(0.01)
            for trial in range(TRIALS):
                time.sleep(random.uniform(0, 0.3))
                child.send_signal(signal.SIGKILL if trial == TRIALS - 1 else signal.SIGSTOP)
                os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                latest = max(root.glob("[0-9]*"), key=lambda path: int(path.name))
                shutil.copytree(latest, root / f"copy-{trial}")
                child.send_signal(signal.SIGCONT)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    return root.glob("copy-*")


@pytest.fixture(scope="module", params=KINDS)
def uninterrupted(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EMULATORS, "toy", Toy)
        with at_moment(0, None) as moments:
            outcome = run(request.param, tmp_path_factory.mktemp("whole"))
        yield request.param, outcome, len(moments)


@pytest.mark.parametrize("way", ["SIGKILL", "SIGTERM", "Ctrl-C", "full disk"])
def test_a_run_that_is_stopped_at_a_random_moment_resumes(uninterrupted, way, tmp_path):
    (kind, (states, expected), moments), random = uninterrupted, np.random.default_rng(len(way))
    if way == "SIGKILL":
        folders = killed(kind, random, tmp_path)
    else:
        folders = stopped_in_this_process(kind, way, moments, random, tmp_path)
    resumed = 0
    for folder in folders:
        so_far = wq.load_results(folder / "so_far.nc") if (folder / "so_far.nc").exists() else None
        found_states, found = run(kind, folder)
        if kind == "atari":
            # An emulator cannot be saved, so the games differ after a resume.
            assert (found_states.updates == states.updates).all()
            assert found.greedy_return.notnull().all()
            assert so_far is None or so_far.loss.fillna(found.loss).equals(found.loss)
        else:
            xr.testing.assert_identical(found, expected)
            np.testing.assert_equal(
                *jax.device_get(list(map(jax.tree.leaves, (found_states, states))))
            )
        # Only the finished runs remain: no replay, no older shard, and no half-written file.
        files = [file for file in folder.rglob("*") if file.is_file() and file.parent != folder]
        assert {file.parent.name for file in files} == {"pieces"}
        assert len(files) <= found.sizes["seed"]
        assert {x.name for x in folder.glob("*.*")} <= {"checkpoint.json", "checkpoint.lock"}
        resumed += 1
    assert resumed == TRIALS


if __name__ == "__main__":
    EMULATORS["toy"] = Toy
    for number in range(10_000):
        run(sys.argv[1], Path(str(number)))
