"""The device loop's checks of its environment, and the lengths of its loops."""

import re

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces

import wqljax as wq
from wqljax.deep import device_training
from wqljax.deep.agents import base
from wqljax.deep.device_faults import NO_FAULTS, Fault, check_faults
from wqljax.deep.envs.gymnax import make_task
from wqljax.deep.trainer import Stream, stream_keys
from wqljax.deep.training import plan_training

AGENT = wq.deep.DoubleDQN(
    torso=wq.deep.MLP(()), batch_size=4, learning_starts=7, replay_capacity=16, optimizer="sgd"
)
# The seed decides the fault. Any other seed is sound.
NAN_REWARD, INFINITE_REWARD, NAN_OBSERVATION, NO_ACTION, IN_EVALUATION, TOO_LARGE, AT_RESET = range(
    7
)
SOUND = 10


def first_word(key):
    return jax.random.key_data(key)[0]


def word_of(seed, stream):
    return first_word(stream_keys(np.uint32(seed))[stream])


ENVIRONMENT_WORDS = np.array([word_of(seed, Stream.ENVIRONMENT) for seed in range(7)])
TRAINING_WORD = np.array(word_of(IN_EVALUATION, Stream.RESET))


class Breaks:
    """Each step is an episode, and an environment's 17th goes wrong. Its state counts them."""

    default_params = environment.EnvParams(max_steps_in_episode=1)

    def __init__(self, key):
        self.kinds = first_word(key) == ENVIRONMENT_WORDS

    def reset(self, key, params):
        is_bad = self.kinds[IN_EVALUATION] & (first_word(key) != TRAINING_WORD)
        first = jnp.where(self.kinds[AT_RESET], jnp.nan, 0)
        return {"x": first, "action_mask": jnp.ones(2)}, jnp.where(is_bad, 16, 0)

    def step(self, key, state, action, params):
        now = self.kinds & (state == 16)
        is_nan = now[NAN_REWARD] | now[IN_EVALUATION]
        reward = jnp.select([is_nan, now[INFINITE_REWARD]], [jnp.nan, -jnp.inf], action)
        x = jnp.select([now[NAN_OBSERVATION], now[TOO_LARGE]], [jnp.nan, 1.01], 1.0)
        seen = {"x": x, "action_mask": jnp.ones(2) * ~now[NO_ACTION]}
        return seen, state + 1, reward, False, True, {"final_observation": seen}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Dict({"x": spaces.Box(0, 1, ()), "action_mask": spaces.Box(0, 1, (2,))})


def make(key):
    return Breaks(key)


OPTIONS = {"steps": 40, "epoch_steps": 10, "num_envs": 2, "eval_episodes": 1, "batch_width": 2}


def train(seeds, **options):
    return wq.deep.train(AGENT, make, seeds=seeds, **OPTIONS | options)


@pytest.mark.parametrize(
    ("seed", "message"),
    [
        (NAN_REWARD, "33: Breaks returned a reward that is NaN or infinite"),
        (INFINITE_REWARD, "33: Breaks returned a reward that is NaN or infinite"),
        (NAN_OBSERVATION, "33: Breaks returned an observation that holds NaN"),
        (NO_ACTION, "33: Breaks returned an action_mask with no legal action"),
        (IN_EVALUATION, "10: in evaluation, Breaks returned a reward"),
        (AT_RESET, "0: Breaks returned an observation that holds NaN"),
    ],
)
def test_a_fault_is_reported_with_its_seed_step_and_cause(seed, message):
    with pytest.raises(ValueError, match=f"^seed={seed}, step {message}"):
        train([SOUND, seed])


@pytest.mark.parametrize(
    ("steps_before", "options"),
    [(0, {}), (10, {"callback": lambda _: None}), (30, {}), (0, {"checkpoint_seconds": 0})],
)
def test_the_last_epoch_before_a_fault_is_saved(steps_before, options, tmp_path):
    seeds = [SOUND, NAN_REWARD]
    if steps_before:
        train(seeds, steps=steps_before, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="step 33"):
        train(seeds, checkpoint=tmp_path, **options)
    assert [wq.deep.load_policy(tmp_path, seed=seed).step for seed in seeds] == [30, 30]
    saved, fresh = train(seeds, steps=30, checkpoint=tmp_path), train(seeds, steps=30)
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(x)) for x, _ in (saved, fresh)))
    assert saved[1].identical(fresh[1])


def test_a_sound_run_on_another_device_is_saved_and_resumes(tmp_path):
    with pytest.raises(ValueError, match="step 33"):
        train([SOUND, SOUND + 1, NAN_REWARD], checkpoint=tmp_path)
    assert wq.deep.load_policy(tmp_path, seed=NAN_REWARD).step == 30
    resumed, fresh = (train([SOUND], steps=60, checkpoint=x)[1] for x in (tmp_path, None))
    assert resumed.identical(fresh)


def test_a_gymnax_environment_that_leaves_its_bounds_warns_only_an_agent_that_uses_them():
    task, faults = make_task(gymnax.make("MemoryChain-bsuite")[0]), NO_FAULTS[None].copy()
    faults[0, Fault.OUT_OF_BOUNDS] = 1
    assert check_faults(faults, str, task, wq.deep.PDQN()) is None
    for agent in (wq.deep.PDQN(rescale=True), wq.deep.PDQN(regularizer=wq.deep.PriorPull())):
        assert "outside the bounds" in check_faults(faults, str, task, agent)


def test_leaving_the_declared_bounds_only_warns_once():
    with pytest.warns(UserWarning, match="seed=5, step 33: Breaks .* outside the bounds") as caught:
        _, results = train([SOUND, TOO_LARGE], steps=60)
    assert len(caught) == 1
    assert results.loss.notnull().all()


def test_on_an_accelerator_every_loop_of_training_has_a_constant_length(monkeypatch):
    """The program for accelerators is compiled for the CPU here, and must give the same run."""
    seeds, advance, loops = [SOUND, SOUND + 1], device_training._advance, []
    expected, _ = train(seeds, steps=10)

    def watched(*arguments):
        compiled = advance.lower(*arguments).compile()
        loops.extend(re.findall(r" while\(.*", compiled.as_text()))
        return compiled(*arguments[2:-1])

    monkeypatch.setattr(device_training, "on_cpu", lambda: False)
    monkeypatch.setattr(device_training, "_advance", watched)
    # Three cycles of this epoch are the warm-up, and two learn.
    state, _ = train(seeds, steps=10)
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(x)) for x in (state, expected)))
    # The one exception is the evaluation's.
    assert sum("known_trip_count" not in loop for loop in loops) == 1 < len(loops)


def test_the_warm_up_ends_with_the_cycle_that_reaches_learning_starts():
    (job,) = plan_training(AGENT, make, steps=30, epoch_steps=10, num_envs=2).training_jobs
    for start in range(32):
        agent = wq.deep.DoubleDQN(learning_starts=start)
        counts = [job.loop.warm_up_cycles(agent, epoch) for epoch in range(3)]
        assert counts == (np.arange(2, 32, 2).reshape(3, 5) < start).sum(1).tolist()


@pytest.mark.parametrize(("platform", "loops"), [("cpu", 1), ("cuda", 0)])
def test_only_a_cpu_skips_the_copy_to_a_large_target_network_by_a_loop(platform, loops):
    large = jax.ShapeDtypeStruct((2**20,), np.float32)
    traced = jax.jit(base._follow_if).trace(np.True_, None, large, large)
    assert traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.while") == loops
