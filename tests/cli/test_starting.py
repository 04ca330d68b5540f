"""What a command does not do before it starts to work."""

from tests.support import run_python

COUNTING_COMPILATIONS = """
import os, sys
os.environ.pop("JAX_COMPILATION_CACHE_DIR")
os.environ["XDG_CACHE_HOME"] = os.path.abspath("home")
import jax
from wqljax.cli.main import main

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
main(["run", "chain", "--agent", "ql", "--seeds", "2", "--steps", "2000", "--out", sys.argv[1]])
print(events.count("cache_misses"), events.count("cache_hits"))
"""


def test_a_repeated_command_compiles_nothing(tmp_path):
    def misses_and_hits(out):
        printed = run_python("-c", COUNTING_COMPILATIONS, out, cwd=tmp_path)
        return [int(count) for count in printed.split()[-2:]]

    compiled, _ = misses_and_hits("first")
    assert compiled > 0
    assert misses_and_hits("second") == [0, compiled]
    assert any((tmp_path / "home" / "wqljax").iterdir())
