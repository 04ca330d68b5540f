import os
import resource
import struct

import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter

from wqljax.experiments.grid import make_grid
from wqljax.experiments.reporting import TensorBoardLogs


@pytest.mark.parametrize("label", ["../../up", "é" * 300, "a/b\\c"])
def test_any_label_gets_one_folder_of_its_own(label, tmp_path):
    logs = TensorBoardLogs(tmp_path / "logs")
    for run in (f"{label}1{label}, seed=0", f"{label}2{label}, seed=0"):
        logs.write(run, 10, {"loss": 1.0})
    assert len(list(tmp_path.glob("logs/*/events*"))) == len(list(tmp_path.rglob("events*"))) == 2


def test_a_functions_label_is_the_same_in_every_process():
    assert make_grid({"f": [make_grid, "adam"]}, None).dims["f"][0] == "<function make_grid>"
    assert len(set(make_grid({"f": [lambda: 1, lambda: 2]}, None).dims["f"])) == 2


def test_a_thousand_runs_log_under_a_limit_of_256_open_files(tmp_path):
    logs, limits = TensorBoardLogs(tmp_path / "logs"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        for step in (10, 20):
            for seed in range(1_000):
                logs.write(f"seed={seed}", step, {"loss": seed / 4, "spread": float("nan")})
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(os.listdir(tmp_path / "logs")) == 1_000

    (file,) = tmp_path.glob("logs/seed=999/events.out.tfevents.*")
    rest, records, theirs = file.read_bytes(), [], RecordWriter(str(tmp_path / "theirs"))
    while rest:
        (length,) = struct.unpack("<Q", rest[:8])
        records.append(rest[12 : 12 + length])
        theirs.write(records[-1])
        rest = rest[16 + length :]
    theirs.close()
    assert (tmp_path / "theirs").read_bytes() == file.read_bytes()
    version, start, *events = map(Event.FromString, records)
    assert version.file_version == "brain.Event:2"
    assert (start.step, start.session_log.status) == (10, SessionLog.START)
    logged = [(x.step, y.tag, y.simple_value) for x in events for y in x.summary.value]
    assert logged == [(10, "loss", 249.75), (20, "loss", 249.75)]
