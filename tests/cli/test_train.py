import re
import time

import pytest

import wqljax as wq
from benchmarks.deep import deep_sea_outcomes
from tests.support import start_command

TRAIN = "train deepsea --size 10 --seeds 2 --batch-width 2"
# A tenth of the steps, with the same compiled code.
SHORT = f"{TRAIN} --steps 500"


def test_a_killed_training_resumes_to_the_uninterrupted_result_and_gains_a_seed(command, tmp_path):
    words = [*SHORT.split(), "--checkpoint-seconds", "0", "--out", "killed"]
    with start_command(*words) as process:
        while not list(tmp_path.glob("killed/pieces/*.npz")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "killed" / "results.nc").exists()
    assert "pdqn, seed=1" in command("evaluate killed --episodes 2")

    assert "Resuming" in command(f"{SHORT} --out killed")
    command(f"{SHORT} --out whole --tensorboard")
    results = wq.load_results("whole")
    assert results.identical(wq.load_results("killed"))
    assert {path.name for path in tmp_path.glob("whole/tensorboard/*")} == {"seed=0", "seed=1"}

    assert "Already run" in command(f"{SHORT} --out whole")
    assert "q_max was 1.0 and is now 2.0" in command(f"{SHORT} --set q_max=2 --out whole", status=2)
    assert "spread.png" in command("plot whole --variable spread")

    assert "Reusing 2 stored seed(s), and adding 1." in command(f"{SHORT} --seeds 3 --out whole")
    assert wq.load_results("whole").sel(seed=[0, 1]).equals(results)
    assert "mean of 3 seeds" in command("evaluate whole --episodes 2")


def test_a_training_solves_deep_sea(command):
    printed = command(f"{TRAIN} --out whole")
    assert "Each seed has its own action map" in printed
    assert re.search(r"pdqn .* 0\.990 ± 0\.000 +0\.990 ± 0\.000", printed)
    first, last = deep_sea_outcomes(wq.load_results("whole"))
    assert first.max() <= 400
    assert last.min() >= 90

    # A policy earns the reward only on its own seed's action map.
    assert re.search(r"2 seeds +5,000 +0\.990 ± 0\.000", command("evaluate whole --episodes 2"))
    sea, policy = wq.deep.preset("DeepSea"), wq.deep.load_policy("whole", seed=1)
    swapped = wq.deep.Policy(agent=policy.agent, state=policy.state, seed=0)
    assert wq.deep.evaluate(swapped, sea.env, episodes=2).max() <= 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train Pendulum-v1", "need discrete actions"),
        ("train Brakeout-MinAtar", "did you mean 'Breakout-MinAtar'"),
        ("train CartPole --size 5", "size belongs to DeepSea-bsuite"),
        ("train DeepSea --size 1000", "size must be at most 200"),
        ("train CartPole --agent pdqm", "did you mean 'pdqn'"),
        ("train CartPole --agent pdqn ddqn --set q_max=2", "write pdqn.q_max=VALUE"),
        ("train CartPole --set replay_capacity=1e13", "a replay of 10,000,000,000,000 transitions"),
        ("train CartPole --set torso=mlp", "torso must be"),
        ("train CartPole --set torso.features=8x0", "must be at least 1"),
        ("train CartPole --steps 5001", "must be a multiple"),
        ("train CartPole --learning-rate 1", "goes in --set"),
        ("evaluate nowhere", "no checkpoint in nowhere"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(command, tmp_path, line, message):
    assert message in command(line, status=2)
    assert not list(tmp_path.iterdir())
