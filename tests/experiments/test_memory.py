import types

import psutil
import pytest

from wqljax.experiments import memory


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/memory.max": "5000", "job/step/memory.max": "max"}, 4_000),
        ("4:memory:/job\n3:cpu:/other", {"memory/job/memory.limit_in_bytes": "3000"}, 2_000),
        ("0::/", {"memory.max": "500"}, 0),
        ("0::/job", {"job/memory.max": "max"}, 9_000),
        (None, {}, 9_000),
    ],
)
def test_free_memory_respects_a_jobs_limit(membership, files, expected, tmp_path, monkeypatch):
    for name, text in (files | ({"own": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=9_000))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: types.SimpleNamespace(rss=1_000))
    assert memory.free_host_memory() == expected
