"""What may go wrong with a folder of an earlier release. tests/deep resumes the sound ones."""

import json
import shutil

import pytest

from tests.experiments.toy import count_in
from tests.support import STORED_V1
from wqljax.experiments import checkpoint


@pytest.fixture
def atari(tmp_path):
    return shutil.copytree(STORED_V1.with_name("checkpoint_v1_atari"), tmp_path / "run")


def test_only_its_own_unlisted_chunks_are_leftovers(atari):
    for name in ("0/12.npz", "0/88_backup.npz", "2026/1.npz"):
        (atari / "replay" / name).parent.mkdir(exist_ok=True)
        (atari / "replay" / name).touch()
    manifest = checkpoint.read_manifest(atari)
    shards, _ = checkpoint.find_shards(atari, manifest)
    assert checkpoint._leftovers(atari, manifest, shards) == [atari / "replay" / "0" / "12.npz"]


def test_saves_without_their_manifest_are_not_taken_for_an_empty_folder(atari):
    (atari / "checkpoint.json").unlink()
    with pytest.raises(FileExistsError, match=r"has saved runs but no checkpoint\.json"):
        count_in(atari, [1])


def test_a_damaged_run_is_named_with_its_remedy_and_hides_no_other(atari):
    stored = json.loads((atari / "checkpoint.json").read_text())
    stored["index"]["batches"].append([{"labels": {"seed": 1}, "agent": 0, "task": 0}])
    (atari / "checkpoint.json").write_text(json.dumps(stored))
    first, second = (atari / "checkpoints" / name for name in "01")
    shutil.copytree(first, second)
    shutil.rmtree(first / "11" / "progress")
    shards, damaged = checkpoint.find_shards(atari, checkpoint.read_manifest(atari))
    assert [(shard.seeds.tolist(), shard.steps) for shard in shards] == [([1], 6)]
    assert f"progress is damaged or missing. Restore it, or delete {first} " in str(damaged[first])
