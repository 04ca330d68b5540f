import pytest

from wqljax.engines.kernel import build
from wqljax.engines.recent import Recent


@pytest.fixture
def own_caches(monkeypatch, tmp_path):
    """Empty caches. Call it to forget what is in memory, as a new process would."""

    def forget():
        monkeypatch.setattr(build, "_BY_PROGRAM", Recent())
        monkeypatch.setattr(build, "_BY_DIGEST", Recent())

    monkeypatch.setenv("WQLJAX_CACHE_DIR", str(tmp_path / "kernels"))
    forget()
    return forget
