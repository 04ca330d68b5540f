"""A training in two real processes on loopback. This file is also the script that they run."""

import json
import sys

import jax

if __name__ == "__main__":
    from wqljax.cli.cluster import _join

    # Before gymnax, whose import starts JAX.
    _join()

import pytest

import wqljax as wq
from tests.deep.test_stored import train
from tests.support import run_processes
from wqljax.deep import folders


def biases(state):
    return state.params["output"]["bias"].tolist()


def main():
    state, results = train("both", seeds=[1, 0])
    wq.save_results(results, "both")
    folders._SIGHTING_SECONDS = 0
    with pytest.raises(OSError, match="process 1 does not see"):
        train(f"machine-{jax.process_index()}", seeds=2)
    with pytest.raises(ValueError, match="cannot be divided"):
        wq.deep.atari.training.check_start(None, None, 0)
    json.dump(biases(state), sys.stdout)


def test_two_processes_add_a_seed_and_both_get_every_state(tmp_path):
    """The first reads the finished seed, and the second trains the new one."""
    old, new = train(tmp_path / "both"), train(None, seeds=[1])
    processes = run_processes(__file__, cwd=tmp_path)
    assert [process.returncode for process in processes] == [0, 0], processes
    for process in processes:
        assert json.loads(process.stdout) == biases(new[0]) + biases(old[0])
    saved = wq.load_results(tmp_path / "both")
    assert saved.sel(seed=[0]).equals(old[1])
    assert saved.sel(seed=[1]).equals(new[1])
    assert [biases(wq.deep.load_policy(tmp_path / "both", seed=1).state)] == biases(new[0])


if __name__ == "__main__":
    main()
