"""Whole trainings with masks, n-step targets, priorities and several updates a step, on both loops.

The target network is fixed, so each value is its n-step target, and not the true value.
"""

import dataclasses
import re
import shutil

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces

import wqljax as wq
from tests.support import STORED_V1
from wqljax.deep import device_training, host_run
from wqljax.deep.replay import Transitions
from wqljax.deep.training import plan_training
from wqljax.experiments.archives import read_archive

deep = wq.deep
# Episodes take turns: 0 → 1 → 2 → 3 → 4 terminates, and 5 → 6 → 7 → 8 → 9 is truncated. A step pays
# 1, 2, 4 or 8 for the legal action, which is the cell's parity, and -100 for the other.
CELLS = np.array([0, 1, 2, 3, 5, 6, 7, 8])
MASKS = np.arange(10)[:, None] % 2 == np.arange(2)
TARGETS = np.where(MASKS, 8.0 * np.arange(10)[:, None], 1_000).astype(np.float32)
THREE_STEP_TARGETS = {
    0.5: [3 + 24 / 8, 6, 8, 8, 3 + 64 / 8, 6 + 72 / 8, 8 + 72 / 4, 8 + 72 / 2],
    1.0: [7 + 24, 14, 12, 8, 7 + 64, 14 + 72, 12 + 72, 8 + 72],
}


def reward_at(cell, action):
    return (action == cell % 2) * (2 ** (cell % 5) + 100) - 100


@struct.dataclass
class State(environment.EnvState):
    cell: int


class JaxChains:
    default_params = environment.EnvParams(max_steps_in_episode=4)

    def reset(self, key, params):
        return jnp.int32(0), State(time=0, cell=0)

    def step(self, key, state, action, params):
        final = state.cell + 1
        cell = (final + (final % 5 == 4)) % 10
        info = {"final_observation": final, "action_mask": jnp.asarray(MASKS)[final]}
        reward = reward_at(state.cell, action)
        return cell, State(time=0, cell=cell), reward, final == 4, final == 9, info

    def action_mask(self, state, params):
        return jnp.asarray(MASKS)[state.cell]

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Discrete(10)


class HostChains(gymnasium.Env):
    action_space, observation_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(10)
    cell = 9

    def reset(self, *, seed=None, options=None):
        self.cell = 5 * (self.cell == 4)
        return self.cell, {"action_mask": MASKS[self.cell]}

    def step(self, action):
        reward, self.cell = reward_at(self.cell, action), self.cell + 1
        return self.cell, reward, self.cell == 4, self.cell == 9, {"action_mask": MASKS[self.cell]}


@wq.frozen
class FixedTargets(deep.DoubleDQN):
    """A table that starts at 0."""

    def init(self, key, spec):
        state = super().init(key, spec)
        params = jax.tree.map(jnp.zeros_like, state.params)
        kernel = TARGETS.reshape(params["output"]["kernel"].shape)
        target = {"output": params["output"] | {"kernel": jnp.asarray(kernel)}}
        return dataclasses.replace(state, params=params, target_params=target)


# Updates come only at the ends of episodes, so that the newest step cuts no window short. The
# number of environments does not divide the capacity, and the rings wrap many times.
AGENT = FixedTargets(
    torso=deep.MLP(()),
    optimizer="sgd",
    learning_rate=0.3,
    discount=0.5,
    epsilon=1.0,
    target_period=10**9,
    batch_size=64,
    learning_starts=24,
    steps_per_update=12,
    updates_per_step=20,
    replay_capacity=50,
    n_step=3,
    prioritized_replay=deep.PrioritizedReplay(alpha=0.2, beta=wq.schedules.Linear(), epsilon=0.5),
)
ENVS = {"device": JaxChains(), "host": HostChains}


def train(loop, folder, agent=AGENT, **options):
    fixed = {"steps": 720, "epoch_steps": 360, "num_envs": 3, "eval_episodes": 2, "eval_epsilon": 1}
    fixed |= {"track_observations": CELLS, "batch_width": 2 if loop == "device" else 1}
    return deep.train(agent, ENVS[loop], checkpoint=folder, **fixed | options)


def saved_arrays(folder):
    (shard,) = folder.glob("pieces/*")
    return {name: values[0] for name, values in read_archive(shard, "state.")}


@pytest.mark.parametrize("loop", ENVS)
def test_targets_stop_at_termination_and_bootstrap_after_truncation(loop):
    state, results = train(loop, None, grid={"discount": list(THREE_STEP_TARGETS)})
    values = results.tracked_mean.values[:, 0, -1, np.arange(8), CELLS % 2]
    np.testing.assert_allclose(values, list(THREE_STEP_TARGETS.values()), atol=0.01)
    # No illegal action was taken, though all were random.
    for name in ("online_return", "greedy_return", "uniform_return"):
        assert (results[name] == 15).all()
    # Learning starts at step 24, which on the host is followed by 12 steps without an update.
    assert (np.asarray(state.updates) == 20 * (60 - 1 - (loop == "host"))).all()


@pytest.mark.parametrize("loop", ENVS)
def test_priorities_are_the_td_errors_and_are_saved(loop, tmp_path):
    """Without learning, a TD error is the whole target."""
    agent = dataclasses.replace(AGENT, learning_rate=0)
    train(loop, tmp_path, agent, grid={"prioritized_replay.alpha": [0.1]})
    saved, expected = saved_arrays(tmp_path), (np.array(THREE_STEP_TARGETS[0.5]) + 0.5) ** 0.1
    if loop == "device":
        cells = saved["state.replay.transitions.observation.index"]
        found = saved["state.replay.priorities.levels.0"].ravel()
        np.testing.assert_allclose(found[:50], expected[CELLS.searchsorted(cells)], rtol=1e-5)
        assert not found[50:].any()
        # Releases that have these flags in a run's state can read the checkpoint.
        assert not saved["state.faults.misfit"] | saved["state.faults.stale_final"]
    else:
        # The newest episode is not yet sampled, and an episode's first slot is no transition.
        found = saved["state.priorities.values"].reshape(3, -1)[:, -15:]
        first, second, new = [0, *expected[:4]], [0, *expected[4:]], [0, *[expected[-1]] * 4]
        np.testing.assert_allclose(found[:, :-1], [[*second[1:], *first, *new]] * 3, rtol=1e-5)


def test_the_device_weights_the_loss_and_averages_it_over_updates():
    """The errors are 1, 2, 4 and 8, and each is sampled in proportion to itself."""
    prioritized = deep.PrioritizedReplay(
        alpha=1, beta=wq.schedules.Linear(start=0, end=1, steps=360)
    )
    agent = dataclasses.replace(AGENT, learning_rate=0, discount=0, prioritized_replay=prioritized)
    _, results = train("device", None, agent)
    # Once β is 1, the weight is 1 / δ. Without weights the loss would be 585 / 15.
    assert results.loss[0, 1] == pytest.approx((1 + 4 + 16 + 64) / 15, rel=0.05)
    assert results.loss[0, 0] > 2 * results.loss[0, 1]


def test_xla_writes_the_priorities_in_place(monkeypatch):
    """A copy would make each update's cost grow with the capacity."""
    advance, programs = device_training._advance, []

    def watched(*arguments):
        programs.append(advance.lower(*arguments).compile().as_text())
        return advance(*arguments)

    monkeypatch.setattr(device_training, "_advance", watched)
    train("device", None, steps=360)
    # Two runs, each with two nodes of 32 slots.
    operations = re.findall(r"= f32\[2,2,32\]\S* ([\w-]+)\(", programs[0])
    assert operations
    assert "copy" not in operations


def test_the_host_weights_the_loss_on_paper():
    spec = deep.Spec(observation_shape=(10,), num_actions=2, discrete=True)
    beta = wq.schedules.Linear(start=0, end=1, steps=100)
    agent = dataclasses.replace(AGENT, prioritized_replay=deep.PrioritizedReplay(beta=beta))
    rewards, priorities, zeros = np.float32([[[1, -2, 3]], [[4, 1, 16]], [[0, 0, 0]]])
    frames = np.zeros((1, 3, 2), np.int32)
    batches = Transitions(frames, zeros, rewards, zeros == 0, priority=priorities)
    state = host_run.initial_state(agent, spec, np.uint32(0))
    learn = host_run.learn_with_constant_count
    _, (loss, errors) = learn(agent, state, np.uint32(0), batches, 1, np.int32(50))
    # At β = 1/2 the weights are 1/2, 1 and 1/4.
    assert loss == pytest.approx((1 / 2 + 4 + 9 / 4) / 3)
    np.testing.assert_allclose(errors, [[1, 2, 3]], rtol=1e-6)


def test_the_device_resumes_to_the_same_bits(tmp_path):
    train("device", tmp_path / "resumed", steps=360)
    results = [train("device", tmp_path / name)[1] for name in ("resumed", "whole")]
    assert results[0].identical(results[1])
    np.testing.assert_equal(*(saved_arrays(tmp_path / name) for name in ("resumed", "whole")))


@pytest.mark.parametrize("loop", ENVS)
def test_a_stored_checkpoint_with_these_options_grows(loop, tmp_path):
    """Its shard and replay go under a new manifest, since that identifies this file's code."""
    train(loop, folder := tmp_path / loop, steps=360)
    for stored in (STORED_V1.with_name("checkpoint_v4_replay") / loop).iterdir():
        shutil.rmtree(folder / stored.name)
        shutil.copytree(stored, folder / stored.name)
    name = "state.replay.priorities.highest" if loop == "device" else "state.priorities.highest"
    highest = saved_arrays(folder)[name]
    _, results = train(loop, folder)
    values = results.tracked_mean.values[0, -1, np.arange(8), CELLS % 2]
    np.testing.assert_allclose(values, THREE_STEP_TARGETS[0.5], atol=0.01)
    # The errors have long been small, so this can only come from the checkpoint.
    assert saved_arrays(folder)[name] == highest > 1.5


@pytest.mark.parametrize("loop", ENVS)
def test_too_many_updates_are_refused(loop):
    agent = dataclasses.replace(AGENT, updates_per_step=10**6)
    with pytest.raises(ValueError, match="3,000,000,000 updates; the limit is 2,147,483,647"):
        plan_training(agent, ENVS[loop], steps=36_000)


@pytest.mark.parametrize("loop", ENVS)
def test_the_memory_estimate_counts_priorities_and_windows(loop):
    def needed(**changes):
        agent = deep.DoubleDQN(torso=deep.MLP(()), replay_capacity=10**6, **changes)
        return plan_training(agent, ENVS[loop], steps=10**6).requirements.per_run

    assert needed(prioritized_replay=deep.PrioritizedReplay()) - needed() > 4 * 10**6
    assert needed(n_step=1_000) - needed() > 32 * 1_000 * 8
