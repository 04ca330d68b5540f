import functools
import os
import resource
import signal

import filelock
import numpy as np
import pytest
import xarray as xr

import wqljax as wq
from tests.deep.atari.toy import Toy, table_agent
from wqljax.cli.main import main
from wqljax.deep import experiment, host_training
from wqljax.experiments import checkpoint, resources
from wqljax.experiments.checkpoint import Store
from wqljax.experiments.reporting import TensorBoardLogs


class Killed(BaseException):
    """Nothing catches it, and nothing is saved on its way out."""


def train(toy, folder, **changes):
    """Three epochs of 24 steps. Each ends with a game, so a resumed run loses no steps of one."""
    options = {"steps": 72, "epoch_steps": 24, "num_envs": 4, "eval_episodes": 3} | changes
    return wq.deep.atari.train(table_agent(), toy, checkpoint=folder, **options)


def interrupt(monkeypatch, owner, name, call, how):
    """Do `how` just after the function's `call`-th call."""
    original, calls = getattr(owner, name), []

    def watched(*arguments, **options):
        result = original(*arguments, **options)
        calls.append(name)
        if len(calls) == call:
            how()
        return result

    monkeypatch.setattr(owner, name, watched)
    return calls


def die():
    raise Killed


def assert_whole(state, results, folder):
    assert state.updates == (72 - 8) / 2
    assert results.greedy_return.notnull().all()
    assert [path.parent.name for path in folder.glob("**/*.np*")] == ["pieces"]
    assert not (folder / "so_far.nc").exists()


@pytest.mark.parametrize(
    ("owner", "name", "evaluations_left"),
    [
        (host_training, "play", 2),
        (Store, "write_chunk", 2),
        (Store, "write_shard", 1),
        (checkpoint, "delete_shards", 1),
        (experiment, "replace_results", 1),
    ],
)
def test_a_kill_at_any_stage_of_a_save_loses_and_doubles_no_evaluation(
    toy, tmp_path, monkeypatch, owner, name, evaluations_left
):
    with monkeypatch.context() as patch:
        interrupt(patch, owner, name, 2, die)
        with pytest.raises(Killed):
            train(toy, tmp_path)
    so_far = wq.load_results(tmp_path / "so_far.nc")
    evaluations = interrupt(monkeypatch, host_training, "greedy_player", 0, die)
    state, results = train(toy, tmp_path)
    assert len(evaluations) == evaluations_left
    assert_whole(state, results, tmp_path)
    assert results.episodes.values.tolist() == [[4, 4, 4]]
    for curve in ("greedy_return", "loss"):
        assert so_far[curve][0, 0] == results[curve][0, 0]
        assert np.isnan(so_far[curve][0, 2])


def test_a_run_stopped_where_its_games_end_resumes_to_the_uninterrupted_result(
    toy, tmp_path, monkeypatch
):
    """So the networks, optimiser, keys, counters and replay all came back."""
    agent = wq.deep.PDQN(**vars(table_agent(epsilon=0.5)) | {"optimizer": "adam"}, num_particles=2)

    def run(folder):
        return wq.deep.atari.train(
            agent, toy, steps=48, epoch_steps=24, num_envs=4, checkpoint=folder
        )

    # The restart's first frames would take slots of their own, and move what is sampled.
    begin = host_training.HostBatch._restore

    def restore_without_the_fresh_games(batch, saved):
        begin(batch, saved)
        batch._run.replay.written -= 1

    monkeypatch.setattr(host_training.HostBatch, "_restore", restore_without_the_fresh_games)
    with monkeypatch.context() as patch:
        interrupt(patch, Store, "write_shard", 1, die)
        with pytest.raises(Killed):
            run(tmp_path)
    xr.testing.assert_equal(run(tmp_path)[1], run(None)[1])


@pytest.mark.parametrize(
    ("number", "ending", "call", "saved"),
    # The emulators' steps 7 to 12 are the first evaluation's.
    [
        (signal.SIGINT, KeyboardInterrupt, 13, 28),
        (signal.SIGTERM, SystemExit, 13, 28),
        (signal.SIGINT, KeyboardInterrupt, 8, 24),
        (signal.SIGHUP, SystemExit, 8, 24),
    ],
)
def test_ctrl_c_and_sigterm_save_and_stop(
    toy, tmp_path, monkeypatch, request, number, ending, call, saved
):
    handler = signal.SIG_DFL
    request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, handler)))
    with monkeypatch.context() as patch:
        interrupt(patch, Toy, "receive", call, lambda: os.kill(os.getpid(), number))
        with pytest.raises(ending) as raised:
            train(toy, tmp_path)
    assert raised.value.args == ((128 + number,) if ending is SystemExit else ())
    assert signal.getsignal(number) == handler
    assert wq.deep.load_policy(tmp_path, like=table_agent()).step == saved
    state, results = train(toy, tmp_path)
    assert_whole(state, results, tmp_path)
    uninterrupted = train(toy, None)[1]
    for curve in ("episodes", "online_return", "loss", "greedy_return"):
        assert results[curve][0, 0] == uninterrupted[curve][0, 0]


def test_a_hangup_that_is_ignored_stays_ignored(toy, tmp_path, monkeypatch):
    interrupt(monkeypatch, Toy, "receive", 3, lambda: os.kill(os.getpid(), signal.SIGHUP))
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert_whole(*train(toy, tmp_path, epoch_steps=72), tmp_path)
    finally:
        signal.signal(signal.SIGHUP, handler)


@pytest.mark.parametrize(("seconds", "most_steps", "saved"), [(0, 99, 16), (600, 12, 12)])
def test_it_saves_within_an_epoch_by_the_clock_and_by_the_steps(
    toy, tmp_path, monkeypatch, seconds, most_steps, saved
):
    monkeypatch.setattr(host_training, "most_unsaved_steps", lambda capacity: most_steps)
    interrupt(monkeypatch, Toy, "receive", 5, die)
    with pytest.raises(Killed):
        train(toy, tmp_path, checkpoint_seconds=seconds)
    assert wq.deep.load_policy(tmp_path, like=table_agent()).step == saved


def test_an_unfinished_training_is_plotted_as_far_as_it_got(toy, tmp_path, monkeypatch, capsys):
    interrupt(monkeypatch, host_training, "play", 3, die)
    with pytest.raises(Killed):
        train(toy, tmp_path)
    assert main(["plot", str(tmp_path)]) == 0
    printed, last = capsys.readouterr().out, wq.load_results(tmp_path / "so_far.nc").greedy_return
    assert "Unfinished: 2 of 3 epochs" in printed
    assert f"{last[0, 1]:.3f}" in printed
    assert "n/a" not in printed
    monkeypatch.setattr(resources, "free_host_memory", lambda: 0)
    with pytest.raises(MemoryError, match="Free that much to resume"):
        train(toy, tmp_path)


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (Store, "write_shard", 1),
        (experiment, "replace_results", 1),
        (Store, "write_chunk", 2),
    ],
)
def test_after_a_full_disk_the_last_checkpoint_resumes(
    toy, tmp_path, monkeypatch, owner, name, call
):
    """The system refuses the writes: of the results so far, of the replay, and of a shard."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    with monkeypatch.context() as patch:
        interrupt(patch, owner, name, call, fill_the_disk)
        try:
            with pytest.raises(OSError, match=r"could not .* resumes from the last save"):
                train(toy, tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert wq.deep.load_policy(tmp_path, like=table_agent()).step == 24
    assert_whole(*train(toy, tmp_path), tmp_path)


def test_a_folder_belongs_to_one_process_and_one_experiment(toy, tmp_path, monkeypatch):
    first = train(toy, tmp_path, epoch_steps=72)[1]
    # A lack of room must hide neither the other process nor the finished results.
    monkeypatch.setattr(resources, "free_host_memory", lambda: 0)
    held = filelock.FileLock(tmp_path / "checkpoint.lock")
    with held, pytest.raises(FileExistsError, match="another sweep or training is using"):
        train(toy, tmp_path, epoch_steps=72)
    xr.testing.assert_identical(first, train(toy, tmp_path, epoch_steps=72)[1])
    with pytest.raises(FileExistsError, match=r"other settings .*num_envs"):
        train(toy, tmp_path, epoch_steps=72, num_envs=2)


def test_tensorboard_has_every_epoch_after_a_kill_between_a_save_and_its_log(
    toy, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        interrupt(patch, Store, "write_shard", 2, die)
        with pytest.raises(Killed):
            train(toy, tmp_path, tensorboard=tmp_path / "logs")
    logged, write = [], TensorBoardLogs.write

    def note(logs, run, step, values):
        logged.append((run, step, values["frames"], values["greedy_return"]))
        write(logs, run, step, values)

    monkeypatch.setattr(TensorBoardLogs, "write", note)
    scores = train(toy, tmp_path, tensorboard=tmp_path / "logs")[1].greedy_return.values[0]
    assert logged == list(zip(["seed=0"] * 3, [24, 48, 72], [96, 192, 288], scores, strict=True))
    assert list(tmp_path.glob("logs/seed=0/events*"))


def test_more_seeds_reuse_those_that_are_done(toy, tmp_path, monkeypatch):
    first = train(toy, tmp_path, seeds=[1], steps=24)[1]
    evaluations = interrupt(monkeypatch, host_training, "greedy_player", 0, die)
    more = train(toy, tmp_path, seeds=2, steps=24)[1]
    assert len(evaluations) == 1
    assert more.sel(seed=[1]).equals(first)
    assert more.equals(train(toy, None, seeds=2, steps=24)[1])
    assert wq.deep.load_policy(tmp_path, like=table_agent(), seed=0).step == 24


def test_only_the_chunks_that_the_replay_still_holds_are_kept(toy, tmp_path, monkeypatch):
    """A ring has 15 slots, and an epoch fills 7 of them."""
    interrupt(monkeypatch, host_training, "play", 6, die)
    with pytest.raises(Killed):
        train(toy, tmp_path, steps=240)
    assert len(list(tmp_path.glob("replay/*"))) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5_000],
        lambda data: data[:5_000] + b"?" + data[5_001:],
    ],
)
def test_a_damaged_chunk_is_named(toy, tmp_path, monkeypatch, damage):
    interrupt(monkeypatch, host_training, "play", 2, die)
    with pytest.raises(Killed):
        train(toy, tmp_path)
    (chunk,) = tmp_path.glob("replay/*")
    chunk.write_bytes(damage(chunk.read_bytes()))
    with pytest.raises(ValueError, match=f"{chunk.name} is damaged"):
        train(toy, tmp_path)


def test_more_steps_go_on_from_a_kept_replay(toy, tmp_path, monkeypatch):
    first = train(toy, tmp_path, steps=48, keep_replay=True)[1]
    evaluations = interrupt(monkeypatch, host_training, "greedy_player", 0, die)
    state, results = train(toy, tmp_path, epoch_steps=None)
    assert len(evaluations) == 1
    assert_whole(state, results, tmp_path)
    xr.testing.assert_equal(results.isel(epoch=slice(2)), first)


def test_without_a_replay_more_steps_fill_a_new_one_before_they_learn(toy, tmp_path):
    before = train(toy, tmp_path, steps=48)[0]
    with pytest.warns(UserWarning, match="fills a new replay for 8 steps"):
        state, results = train(toy, tmp_path)
    # An update every 2 steps, but for the first 8 of each replay.
    assert (before.updates, state.updates) == ((48 - 8) / 2, (72 - 8 - 8) / 2)
    assert results.loss.notnull().all()


def test_a_callback_stops_all_runs_at_one_epoch(toy, tmp_path):
    seen = []
    state, results = train(
        toy, tmp_path, seeds=2, callback=lambda x: seen.append(x) or len(seen) == 2
    )
    assert state.updates.tolist() == [20, 20]
    xr.testing.assert_equal(results, train(toy, None, seeds=2, steps=48)[1])
    xr.testing.assert_equal(seen[0], results.isel(epoch=[0]))
    assert train(toy, tmp_path, seeds=2)[0].updates.tolist() == [32, 32]


def test_a_metric_is_recorded_across_a_stop(toy, tmp_path):
    metrics = {"updates": lambda agent, state: state.updates}
    train(toy, tmp_path, metrics=metrics, callback=lambda results: True)
    # An update every 2 steps, after the first 8.
    assert train(toy, tmp_path, metrics=metrics)[1].updates.values.tolist() == [[8, 20, 32]]
