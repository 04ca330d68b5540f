"""A training in two real processes on loopback. This file is also the script that they run."""

import json
import sys

import jax

if __name__ == "__main__":
    from wqljax.experiments.distributed import join_cluster

    # Before gymnax, whose import starts JAX.
    join_cluster()


import wqljax as wq
from tests.deep.atari.toy import Toy, table_agent
from tests.deep.test_stored import train
from tests.support import run_processes
from wqljax.deep.envs.atari import EMULATORS


def biases(state):
    return state.params["output"]["bias"].tolist()


def on_atari(folder):
    EMULATORS["toy"] = Toy
    game, options = wq.deep.atari.Game("Toy", emulator="toy"), {"steps": 24, "num_envs": 4}
    settings = [{"learning_rate": 0.1}, {"discount": 0.9}]
    return wq.deep.atari.train(
        table_agent(), game, settings=settings, eval_episodes=0, checkpoint=folder, **options
    )


def main():
    state, results = train("both", seeds=[1, 0])
    wq.save_results(results, "both")
    apart = train(f"machine-{jax.process_index()}", seeds=[1, 0])[0]
    json.dump([biases(x) for x in (state, apart, on_atari("atari")[0])], sys.stdout)


def test_two_processes_add_a_seed_and_both_get_every_state(tmp_path, monkeypatch):
    """The first reads the finished seed, and the second trains the new one."""
    monkeypatch.setitem(EMULATORS, "toy", Toy)
    old, new = train(tmp_path / "both"), train(None, seeds=[1])
    processes = run_processes(__file__, cwd=tmp_path)
    assert [process.returncode for process in processes] == [0, 0], processes
    both, atari = biases(new[0]) + biases(old[0]), on_atari(None)
    assert atari[1].loss.dims == ("setting", "seed", "epoch")
    for process in processes:
        assert json.loads(process.stdout) == [both, both, biases(atari[0])]
    assert [len(list(tmp_path.glob(f"machine-{rank}/pieces/*"))) for rank in (0, 1)] == [1, 1]
    saved = wq.load_results(tmp_path / "both")
    assert saved.sel(seed=[0]).equals(old[1])
    assert saved.sel(seed=[1]).equals(new[1])
    assert [biases(wq.deep.load_policy(tmp_path / "both", seed=1).state)] == biases(new[0])


if __name__ == "__main__":
    main()
