import pytest

from wqljax.experiments.grid import make_grid
from wqljax.experiments.reporting import TensorBoardLogs


@pytest.mark.parametrize("label", ["../../up", "é" * 300, "a/b\\c"])
def test_any_label_gets_one_folder_of_its_own(label, tmp_path):
    logs = TensorBoardLogs(tmp_path / "logs")
    for run in (f"{label}1{label}, seed=0", f"{label}2{label}, seed=0"):
        logs.write(run, 10, {"loss": 1.0}, is_last=True)
    assert len(list(tmp_path.glob("logs/*/events*"))) == len(list(tmp_path.rglob("events*"))) == 2


def test_a_functions_label_is_the_same_in_every_process():
    assert make_grid({"f": [make_grid, "adam"]}, None).dims["f"][0] == "<function make_grid>"
    assert len(set(make_grid({"f": [lambda: 1, lambda: 2]}, None).dims["f"])) == 2
