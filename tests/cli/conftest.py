import shlex
import sys

import pytest

from wqljax.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder. Returns its output, or its one line of error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(line, status=0):
        assert main(shlex.split(line)) == status
        printed = capsys.readouterr()
        assert len(printed.err.splitlines()) == bool(status)
        return printed.err if status else printed.out

    return run
