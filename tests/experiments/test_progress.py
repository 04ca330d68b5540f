import io
import sys

import pytest

import wqljax as wq


class Terminal(io.StringIO):
    def isatty(self):
        return True


def printed_by_sweep(stream, monkeypatch, **options):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    wq.sweep(wq.WQL(), wq.mdps.chain(), steps=3_000, seeds=3, **options)
    return stream.getvalue()


def test_a_terminal_gets_a_bar_that_ends_full(monkeypatch):
    printed = printed_by_sweep(Terminal(), monkeypatch)
    assert "3 runs of 3,000 steps" in printed
    assert "100%" in printed


@pytest.mark.parametrize(("stream", "progress"), [(io.StringIO, None), (Terminal, False)])
def test_a_log_gets_nothing_and_the_bar_can_be_turned_off(stream, progress, monkeypatch):
    # CI services set this, and rich then takes a log for a terminal.
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert printed_by_sweep(stream(), monkeypatch, progress=progress) == ""
