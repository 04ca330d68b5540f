import dataclasses
import functools
import itertools
import shutil
import signal

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import wqljax as wq
from tests.environments.ladder import MASKS, Ladder
from tests.support import STORED_V1
from wqljax.deep import host_loop, spec
from wqljax.deep.envs import gymnasium as source
from wqljax.deep.envs import make_task
from wqljax.deep.envs.encoded import encoded
from wqljax.deep.host_run import HostRun, initial_state
from wqljax.deep.packing import pack, unpack
from wqljax.deep.replay import FrameReplay
from wqljax.deep.training import plan_training
from wqljax.experiments.checkpoint import Store

AGENT = wq.deep.DoubleDQN(
    torso=wq.deep.MLP(()),
    optimizer="sgd",
    learning_rate=0.3,
    discount=0.5,
    epsilon=1.0,
    target_period=5,
    learning_starts=20,
    replay_capacity=1000,
)
masked = functools.partial(Ladder, terminates=False, masked=True)
train = functools.partial(wq.deep.train, AGENT, num_envs=3, eval_episodes=3)
# The calls that are left before one fails.
COUNTDOWN = {}


def vector(mode, kind=SyncVectorEnv, **options):
    return kind([masked] * 3, autoreset_mode=mode, **options)


def after_another_vector():
    """Gymnasium keeps the mode in the metadata of the class, where the second overwrites it."""
    first, _ = vector("SameStep"), vector("NextStep")
    return first


ENVS = {
    "copies": lambda: masked(reuses=True),
    "autoreset wrapper": lambda: wrappers.Autoreset(masked()),
    "next step": lambda: vector("NextStep", copy=False),
    "same step": after_another_vector,
    "disabled": lambda: vector("Disabled", copy=False),
    "wrapped": lambda: wrappers.vector.DictInfoToList(vector("SameStep")),
    "async": lambda: lambda: vector("SameStep", AsyncVectorEnv),
}


@pytest.mark.filterwarnings("ignore:os.fork", "ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("name", ENVS)
def test_the_replay_holds_each_true_transition_once(name):
    task, random = make_task(ENVS[name]()), np.random.default_rng(0)
    replay = FrameReplay(1000, 3, task.frames, 2, masked=True)
    state = initial_state(AGENT, task.spec, np.uint32(0))
    run = HostRun(task=task, agent=AGENT, seed=0, state=state, replay=replay)
    with task.open(3, random) as envs:
        stepper = host_loop.Stepper(run, envs)
        scores = np.concatenate([stepper.step() for _ in range(40)])
    stored = replay.read(*np.nonzero(replay.slots["age"]))
    before, after = stored.frames.argmax(-1).T
    assert len(before) == run.counts.steps
    assert (run.counts.steps < 120) == (name == "next step")
    assert set(zip(before, after, stored.action, strict=True)) == {(0, 1, 0), (0, 1, 1), (1, 2, 0)}
    np.testing.assert_array_equal(stored.reward, stored.action)
    np.testing.assert_array_equal(stored.next_action_mask, np.array(MASKS)[after])
    assert not stored.terminated.any()
    assert (len(scores), set(scores)) == ((after == 2).sum(), {0, 1})
    # Each copy has its own seed.
    assert len({ring["frame"][:20].tobytes() for ring in replay.slots}) == 3
    # Action 6 is legal only on rung 0, where half the episodes start.
    uniform = host_loop.play(task, host_loop.uniform_player(2, random), random, 200)
    assert len(uniform) == 200
    assert uniform.mean() == pytest.approx(1 / 4, abs=0.1)


def test_gymnasiums_own_vector_cartpole_makes_no_phantom_step():
    task, random = (
        make_task(gym.make_vec("CartPole-v1", 3, max_episode_steps=4)),
        np.random.default_rng(0),
    )
    player = host_loop.uniform_player(2, random)
    assert host_loop.play(task, player, random, 8).tolist() == [4] * 8
    assert host_loop.play(task, player, random, 2).tolist() == [4] * 2


def test_a_training_learns_grows_and_is_evaluated(tmp_path, recwarn, monkeypatch):
    saves, write = [], Store.write_shard
    monkeypatch.setattr(Store, "write_shard", lambda *x: saves.append(1) or write(*x))
    options = {"checkpoint": tmp_path, "best_return": 0.5, "track_observations": np.eye(3)[:2]}
    _, first = train(Ladder, {"masked": True}, steps=300, **options)
    assert (first.sizes["epoch"], len(saves)) == (20, 1)
    assert "frame" not in first.coords
    assert "game" not in str(first) + str([x.attrs for x in first.values()])
    states, results = train(Ladder(masked=True), steps=450, **options)
    assert results.loss.isel(epoch=slice(20)).equals(first.loss)
    assert states.updates.item() == 450 - 20
    # Rung 1 is worth 0, as its paying action is masked.
    values = results.tracked_mean.values[0, -1]
    np.testing.assert_allclose([*values[0], values[1, 0]], [0, 1, 0], atol=0.01)
    assert results.uniform_return == pytest.approx(1 / 4, abs=0.1)
    assert not [x for x in recwarn if x.category is UserWarning]

    evaluate = functools.partial(wq.deep.evaluate, wq.deep.load_policy(tmp_path), episodes=30)
    returns = evaluate(Ladder, {"masked": True})
    assert set(returns) == {0, 1}
    assert (evaluate(Ladder(masked=True)) == returns).all()
    assert (evaluate(Ladder(masked=True), seed=1) != returns).any()
    with pytest.raises(FileExistsError, match="pay"):
        train(Ladder(masked=True, pay=2), steps=450, **options)


def test_a_seed_repeats_a_run_and_a_vector_brings_its_size():
    options = {"steps": 60, "epoch_steps": 30, "eval_episodes": 3}
    _, both = wq.deep.train(AGENT, vector("NextStep"), seeds=2, **options)
    _, again = wq.deep.train(AGENT, lambda: vector("NextStep"), seeds=[1], **options)
    assert both.sel(seed=[1]).equals(again)
    assert (both.loss[0] != both.loss[1]).all()


class Flaky(gym.Wrapper):
    def reset(self, **options):
        self.count("reset")
        return self.env.reset(**options)

    def step(self, action):
        self.count("step")
        return self.env.step(action)

    def count(self, method):
        if method in COUNTDOWN:
            COUNTDOWN[method] -= 1
            if not COUNTDOWN[method]:
                raise OSError("the simulator is gone")


@pytest.mark.parametrize(
    ("method", "calls", "place", "saved"),
    [
        # The trial takes one step. Then the 41st step is the second copy's, in the 14th round.
        ("step", 1 + 41, r"seed=4, step 41: the step of Ladder \(copy 1\)", range(39, 40)),
        ("reset", 25, r"seed=4, step \d+: the reset of Ladder", range(18, 42)),
        ("step", 1 + 60 + 1, "seed=4, after step 60: step 1 of the evaluation", range(60, 61)),
    ],
)
def test_a_fault_ends_the_run_after_a_save(tmp_path, monkeypatch, method, calls, place, saved):
    call = functools.partial(
        train, Flaky(masked()), steps=120, epoch_steps=60, seeds=[4], checkpoint=tmp_path
    )
    monkeypatch.setitem(COUNTDOWN, method, calls)
    with pytest.raises(ValueError, match=place + ".* raised OSError: the simulator") as caught:
        call()
    assert isinstance(caught.value.__cause__, OSError)
    assert f"saved in {tmp_path}, and the same call resumes" in str(caught.value)
    assert wq.deep.load_policy(tmp_path).step in saved
    states, results = call()
    assert states.updates.item() == 120 - 20
    assert results.greedy_return.notnull().all()


def test_a_signal_that_ends_the_environment_too_is_no_fault(tmp_path, monkeypatch):
    def step(self, action):
        if next(steps) == 20:
            signal.raise_signal(signal.SIGINT)
            raise EOFError("the worker is gone")
        return self.env.step(action)

    steps = itertools.count()
    monkeypatch.setattr(Flaky, "step", step)
    with pytest.raises(KeyboardInterrupt):
        train(Flaky(masked()), steps=120, epoch_steps=60, checkpoint=tmp_path)
    # The trial took one step, and the seventh round of three was cut short.
    assert wq.deep.load_policy(tmp_path).step == 18


@wq.frozen
class Counting(wq.deep.DoubleDQN):
    """Its own state begins weakly typed, and an update makes it float32."""

    def init(self, key, spec):
        return dataclasses.replace(super().init(key, spec), extra={"seen": jnp.asarray(0.0)})

    def update(self, key, state, batch):
        state, loss = super().update(key, state, batch)
        seen = state.extra["seen"] + jnp.ones_like(batch.reward).sum()
        return dataclasses.replace(state, extra={"seen": seen}), loss

    def extra_metrics(self, state):
        return state.extra


def test_an_agents_own_state_and_metrics_survive_a_resume(tmp_path):
    options = {"epoch_steps": 30, "eval_episodes": 0, "checkpoint": tmp_path}
    for steps in (30, 90):
        _, results = wq.deep.train(Counting(**vars(AGENT)), Ladder, steps=steps, **options)
    # A minibatch for each step after the first 20.
    assert results["seen"].values.tolist() == [[AGENT.batch_size * n for n in (10, 40, 70)]]


def train_as_stored(env, steps, folder):
    agent = dataclasses.replace(AGENT, learning_rate=0.01)
    return wq.deep.train(
        agent, env, steps=steps, epoch_steps=30, eval_episodes=0, checkpoint=folder
    )


@pytest.mark.filterwarnings("ignore:the runs in .* other versions")
def test_a_stored_run_is_recognised_and_grows(tmp_path):
    folder = shutil.copytree(STORED_V1.with_name("checkpoint_v4_gymnasium"), tmp_path / "run")
    assert wq.deep.load_policy(folder).step == 30
    states, _ = train_as_stored(gym.make("CartPole-v1"), 60, folder)
    # With its replay, it goes on learning at once.
    assert states.updates.item() == 60 - 20


def test_an_evaluation_without_a_time_limit_is_cut_off(monkeypatch):
    monkeypatch.setattr(source, "LONGEST_EVALUATION_EPISODE", 20)
    random = np.random.default_rng(0)

    def climb(stacks, masks):
        return np.zeros(len(stacks), int)

    for env in ("CliffWalking-v1", gym.make_vec("CliffWalking-v1", 2)):
        with pytest.warns(UserWarning, match="no time limit.* cut off after 20 steps"):
            assert host_loop.play(make_task(env), climb, random, 5).tolist() == [-20] * 5
    limited = make_task("CliffWalking-v1", {"max_episode_steps": 30})
    assert host_loop.play(limited, climb, random, 2).tolist() == [-30] * 2


@pytest.mark.parametrize("encoding", ["binary", "one_hot"])
def test_the_host_encodes_as_the_device_does(encoding):
    task = make_task(Ladder)
    with encoded(task, encoding).open(8, np.random.default_rng(0)) as envs:
        stacks, _ = envs.reset()
    with task.open(8, np.random.default_rng(0)) as envs:
        expected = envs.reset()[0][:, 0]
    seen = host_loop.as_observations(stacks, task.spec, encoding)
    np.testing.assert_array_equal(spec.decode(seen), expected)
    agent = dataclasses.replace(AGENT, encoding=encoding)
    with pytest.raises(ValueError, match=f"with encoding='{encoding}' an observation must hold"):
        wq.deep.train(agent, "CartPole-v1", steps=30)


def test_packing_keeps_every_leaf():
    small = {"a": np.float32([[1, 2], [3, 4]]), "b": np.int32(5), "c": np.float32([6]), "d": None}
    tree = jax.device_put([small, np.ones(10_000, np.float32), 0.5, jax.random.key(3)])
    packed = pack(tree)
    assert len(jax.tree.leaves(packed)) == 5
    for again in (unpack(packed), unpack(jax.jit(lambda x: pack(unpack(x)))(packed))):
        assert jax.tree.map(jax.typeof, again) == jax.tree.map(jax.typeof, tree)
        assert jax.tree.all(jax.tree.map(lambda x, y: (x == y).all(), again, tree))


def test_the_plan_of_a_training():
    plan = functools.partial(plan_training, AGENT, steps=10_000)
    pole = plan("CartPole-v1")
    assert pole.epoch_steps == 500
    assert pole.requirements.per_run < 2e8
    options = {"short": {"max_episode_steps": 9}}
    tasks = plan({"short": "CartPole-v1", "long": "CartPole-v1"}, options).tasks
    assert [task.max_episode_steps for task in tasks.values()] == [9, 500]
    with pytest.raises(ValueError, match=r"give options as \{label"):
        plan({"short": "CartPole-v1"}, options["short"])
    with pytest.raises(ValueError, match="a vector of 3 environments, and num_envs is 2"):
        plan(vector("NextStep"), num_envs=2)
    with pytest.warns(UserWarning, match="nothing will be learned.*first update is at step 21"):
        plan(Ladder, steps=20)
    space = spaces.Dict(mission=spaces.Text(5))
    worded = wrappers.TransformObservation(Ladder(), lambda _: {"mission": "go"}, space)
    with pytest.raises(ValueError, match=r"observation\['mission'\] is a Text.*FilterObservation"):
        plan(worded)
