"""A reader that leaves early, as `head` does."""

import io
import os
import subprocess
import sys

import wqljax as wq
from tests.support import ROOT
from wqljax.cli.main import main


def leave_early(line, folder, lines_read, unbuffered):
    """The command's exit status and its standard error."""
    with subprocess.Popen(
        [sys.executable, "-m", "wqljax", *line.split()],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": unbuffered},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    ) as process:
        for _ in range(lines_read):
            process.stdout.readline()
        process.stdout.close()
        errors = process.stderr.read()
    return process.returncode, errors


def test_a_closed_pipe_ends_the_command_without_a_message(tmp_path):
    assert leave_early("solve chain", tmp_path, lines_read=0, unbuffered="") == (1, "")


def test_a_closed_pipe_ends_an_unbuffered_command_without_a_message(capsys, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    # This is the stdout that PYTHONUNBUFFERED gives.
    with io.TextIOWrapper(io.FileIO(writer, "w"), "utf-8", write_through=True) as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        status = main(["solve", "chain"])
        monkeypatch.undo()
    assert (status, capsys.readouterr().err) == (1, "")


def test_a_finished_run_is_saved_though_nobody_reads_the_output(tmp_path):
    line = "run chain --seeds 2 --steps 1000 --epoch-steps 500 --out here"
    assert leave_early(line, tmp_path, lines_read=2, unbuffered="1") == (1, "")
    assert wq.load_results(tmp_path / "here")["online_return"].shape == (2, 2)
