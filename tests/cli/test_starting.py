"""What a command does not do before it starts to work."""

import pytest

from tests.support import run_python

COUNTING_COMPILATIONS = """
import os, sys
os.environ.pop("JAX_COMPILATION_CACHE_DIR")
os.environ.pop("WQLJAX_CACHE_DIR")
os.environ["XDG_CACHE_HOME"] = os.path.abspath("home")
import jax
from wqljax.cli.main import main
from wqljax.engines.kernel import build

events, scheduled = [], build.scheduled
build.scheduled = lambda *given: events.append("cache_misses") or scheduled(*given)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
main(["run", "chain", "--agent", "ql", "--seeds", "2", "--steps", "2000", *sys.argv[1:]])
print(events.count("cache_misses"))
"""


@pytest.mark.parametrize(("engine", "name"), [("kernel", "cpu-kernel"), ("vmap", "vmap")])
def test_a_repeated_command_compiles_nothing(engine, name, tmp_path):
    def compilations(out):
        printed = run_python(
            "-c", COUNTING_COMPILATIONS, "--engine", engine, "--out", out, cwd=tmp_path
        )
        assert f"(engine: {name})" in printed
        return int(printed.split()[-1])

    assert compilations("first") >= 3
    assert compilations("second") == 0
    assert any((tmp_path / "home" / "wqljax").iterdir())
