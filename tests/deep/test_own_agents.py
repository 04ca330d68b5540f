"""A user's deep agent: its state and metrics, the checks before training, and `check_agent`."""

import dataclasses
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wqljax as wq
from examples.rnd import RND
from tests.deep.probes import CELLS, PROBE, TABLE
from tests.deep.test_agents import KEYS, ZERO, linear, with_outputs
from tests.support import ROOT
from wqljax.deep import trainer
from wqljax.deep.preflight import IGNORED_FIELDS, Traces, _faults
from wqljax.deep.training import plan_training
from wqljax.registry import DEEP_AGENTS

deep = wq.deep
Base = deep.DoubleDQN
MASKED = deep.Spec(observation_shape=(2,), num_actions=3, masked=True)


def subclass(**methods):
    """Double DQN with these methods, which name it as `Base` in place of `super()`."""
    return wq.frozen(type("Own", (Base,), methods))


@wq.frozen
class Unaware(Base):
    """It knows nothing of masks, n-step discounts or importance weights."""

    def act(self, key, state, observation, *, step=0, episode_key=None):
        return super().act(key, state, observation, step=step, episode_key=episode_key)

    def greedy_action(self, key, state, observation, epsilon=0.0):
        return self.posteriors(state, observation).mean.argmin()

    def outputs(self, params, state, observations):
        return 2 * super().outputs(params, state, observations)

    def update(self, key, state, batch):
        observation, action, reward, following, terminated = batch
        clipped = deep.Batch(observation, action, jnp.sign(reward), following, terminated)
        return super().update(key, state, clipped)


def test_an_agent_that_knows_no_masks_takes_only_legal_actions_and_is_warned():
    agent = linear(Unaware, epsilon=0)
    state, keys = with_outputs(agent, [[3], [1], [2]]), dict.fromkeys(trainer.Stream, KEYS[0])

    def actions(mask):
        zero = jnp.int32(0)
        exploring = trainer.act(agent, state, keys, zero, zero, ZERO, zero, mask)
        return exploring, trainer.act_greedily(agent, state, 0.0, KEYS[0], ZERO, mask)

    exploring, greedy = jax.jit(jax.vmap(actions))(
        np.array([[1, 1, 1], [0, 1, 1], [1, 0, 1]], bool)
    )
    assert exploring.tolist() == [0, 2, 0]
    assert greedy.tolist() == [1, 1, 0]
    targets, act, greedy_action = _faults(Traces(agent, MASKED))
    assert "Unaware's update ignores Batch.next_action_mask" in targets
    assert "Unaware.act ignores the action mask" in act
    assert "DeepAgent.greedy_action picks instead" in greedy_action


@pytest.mark.filterwarnings("error")
def test_a_training_is_refused_only_if_it_supplies_what_the_update_ignores():
    plan_training(linear(Unaware), PROBE, steps=100)
    with pytest.raises(ValueError, match=r"ignores Batch\.discount.*self\.discounts\(batch\)"):
        plan_training(linear(Unaware), PROBE, steps=100, grid={"n_step": [1, 3]})
    with pytest.raises(ValueError, match=r"ignores Batch\.weight"):
        plan_training(
            linear(Unaware, prioritized_replay=deep.PrioritizedReplay()), PROBE, steps=100
        )


@pytest.mark.filterwarnings("error")
def test_the_checks_accept_what_a_training_accepts():
    @wq.frozen
    class TwoNetworks(Base):
        """Its `params` are not those of `network`, and it needs its numbers to be arrays."""

        def init(self, key, spec):
            state = super().init(key, spec)
            params = {"q": state.params, "scale": self.discount[None]}
            return dataclasses.replace(state, params=params)

        def posteriors(self, state, observation):
            return super().posteriors(self.inner(state), observation)

        def update(self, key, state, batch):
            return state, super().update(key, self.inner(state), batch)[1]

        def inner(self, state):
            return dataclasses.replace(state, params=state.params["q"])

    agent = TwoNetworks(torso=nn.Sequential([nn.Dense(2), nn.Dropout(0.5)]), optimizer="sgd")
    assert plan_training(agent, PROBE, steps=100).has_training_mode
    assert not plan_training(
        dataclasses.replace(agent, torso=nn.Dense(2)), PROBE, steps=100
    ).has_training_mode


@pytest.mark.filterwarnings("error")
def test_an_agents_own_version_of_an_option_is_pointed_out():
    @wq.frozen
    class NewDefault(Base):
        target_update_rate: float = 0.5
        target_period: int = 1

    @wq.frozen
    class OwnPolyak(NewDefault):
        def update(self, key, state, batch):
            new, loss = super().update(key, state, batch)
            pair = (state.target_params, new.params)
            target = jax.tree.map(lambda x, y: x + self.target_update_rate * (y - x), *pair)
            return dataclasses.replace(new, target_params=target), loss

    plan_training(linear(NewDefault), PROBE, steps=100)
    with pytest.warns(UserWarning, match="OwnPolyak declares and reads a field `target_update_"):
        plan_training(linear(OwnPolyak), PROBE, steps=100)


@pytest.mark.parametrize(
    ("metrics", "options", "message"),
    [
        ({"loss": 0}, {}, "already use the name 'loss'"),
        ({"discount": 0}, {"grid": {"discount": [0, 1]}}, "already use the name 'discount'"),
        ({"x": 0}, {"metrics": {"x": lambda agent, state: 0}}, "already use the name 'x'"),
        ({"x": (0, 1)}, {}, "'x' must return one number or array"),
        (0.5, {}, "must return {name: value}"),
    ],
)
def test_a_bad_metric_of_an_agent_is_named(metrics, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plan_training(
            linear(subclass(extra_metrics=lambda *_: metrics)), PROBE, steps=100, **options
        )


def test_rnd_keeps_its_state_and_records_its_error_beside_an_agent_without_one(tmp_path):
    agent = RND(num_particles=1, **TABLE)
    states, results = deep.train(
        {"rnd": agent, "plain": Base(**TABLE)},
        PROBE,
        steps=1_500,
        epoch_steps=30,
        eval_episodes=0,
        checkpoint=tmp_path,
    )
    error = results.prediction_error.sel(agent="rnd", seed=0)
    assert error[-1] < error[0] / 100
    assert results.prediction_error.sel(agent="plain").isnull().all()
    policy = deep.load_policy(tmp_path, agent="rnd", like=agent)
    np.testing.assert_equal(*jax.device_get([policy.state.extra, states[0, 0].extra]))
    # Every episode passes through cell 2 or ends there, and none ever moves to cell 1, 3 or 5.
    errors = jax.jit(agent.errors)(policy.state.extra["predictor"], policy.state, CELLS)
    assert 100 * errors[2] < errors[np.array([1, 3, 5])].min()


def test_rnds_mean_bonus_is_its_scale_and_counts_in_priorities():
    agent = linear(RND, num_particles=1, bonus_scale=3)
    zeros, seen = np.zeros(7, int), np.eye(7, dtype=np.float32)
    batch = deep.Batch(0 * seen, zeros, 0.0 * zeros, seen, zeros == 0)

    def td_errors(key):
        state = agent.init(key, deep.Spec(observation_shape=(7,), num_actions=2))
        mean = agent.errors(state.extra["predictor"], state, seen).mean()
        state = dataclasses.replace(state, extra=state.extra | {"error": mean})
        # The one particle starts at 0.5, and the bonus is the whole target.
        return agent.td_errors(key, state, batch)

    assert jax.jit(td_errors)(KEYS[0]).mean() == pytest.approx(3 - 0.5)
    assert not list(Traces(agent, MASKED).ignored_fields(*IGNORED_FIELDS))
    assert len((ROOT / "examples" / "rnd.py").read_text(encoding="utf-8").splitlines()) < 60


@pytest.mark.parametrize("name", DEEP_AGENTS)
def test_contract_every_agent_passes_check_agent(name):
    wq.testing.check_agent(linear(DEEP_AGENTS[name], learning_rate=0.05))


def changing_batch(**changes):
    def losses(self, key, params, state, batch):
        changed = {name: change(batch) for name, change in changes.items()}
        return Base.losses(self, key, params, state, batch._replace(**changed))

    return {"losses": losses}


def changing_state(change):
    def update(self, key, state, batch):
        state, loss = Base.update(self, key, state, batch)
        return dataclasses.replace(state, **change(self, state)), loss

    return {"update": update}


def in_place(self, key, state, batch):
    state.params["output"]["bias"] += 1
    return Base.update(self, key, state, batch)


COUNTER = itertools.count()
BROKEN = {
    r"losses, one for each transition, must have the shape \[32\], got \[\]": {
        "losses": lambda *x: Base.losses(*x).mean()
    },
    "extra was missing and is float32": changing_state(lambda *_: {"extra": jnp.zeros(2)}),
    "changed its state in place": {"update": in_place},
    "two calls differ": changing_batch(reward=lambda batch: batch.reward + next(COUNTER)),
    "vmapped over hyperparameters": changing_state(
        lambda self, _: {"extra": None} if self.epsilon else {}
    ),
    "ignores Batch.discount": changing_batch(discount=lambda _: None),
    "ignores Batch.next_action_mask": changing_batch(next_action_mask=lambda _: None),
    "act ignores the action mask": {"act": lambda *x, **_: Base.act(*x)},
    "act picked one that its mask forbids": {
        "act": lambda *x, mask=None, **_: Base.act(*x, mask=mask if mask is None else ~mask)
    },
    "bootstrap from a terminal state": changing_batch(terminated=lambda x: x.terminated & False),
    "some are negative or NaN": {"losses": lambda *x: Base.losses(*x) - 100},
    "greedy actions are still wrong": changing_batch(reward=lambda batch: -batch.reward),
}


@pytest.mark.parametrize("message", BROKEN)
def test_check_agent_names_what_is_broken(message, monkeypatch):
    monkeypatch.setattr(deep.testing, "_MOST_UPDATES", 200)
    with pytest.raises(AssertionError, match=message):
        deep.check_agent(linear(subclass(**BROKEN[message]), learning_rate=0.05))
