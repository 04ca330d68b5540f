import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import wqljax as wq
from wqljax.registry import DEEP_AGENTS, Entry, all_deep_agents

deep = wq.deep
SPEC = deep.Spec(observation_shape=(2,), num_actions=2, low=0, high=1)
ZERO = np.zeros(2, np.float32)
KEYS = jax.random.split(jax.random.key(0), 4_000)
each_agent = pytest.mark.parametrize("name", DEEP_AGENTS)


def with_outputs(agent, outputs):
    """A state whose linear network gives `outputs` [actions, heads] everywhere."""
    bias = np.array(outputs, np.float32).T
    params = {"output": {"kernel": np.zeros((2, *bias.shape), np.float32), "bias": bias}}
    return deep.AgentState(
        params=params,
        target_params=params,
        prior_params=None,
        optimizer_state=optax.sgd(1).init(params),
        updates=np.int32(0),
        spec=dataclasses.replace(SPEC, num_actions=len(outputs)),
    )


def linear(kind, **hyperparameters):
    return kind(torso=deep.MLP(()), optimizer="sgd", **hyperparameters)


def share_of_action_1(choose):
    return float(jax.jit(jax.vmap(choose))(KEYS).mean())


@each_agent
def test_contract_the_methods_trace_and_an_update_keeps_the_states_structure(name):
    batch = deep.Batch(ZERO[None], np.array([0]), np.array([1.0]), ZERO[None], np.array([True]))

    def use(agent, key):
        state = agent.init(key, SPEC)
        updated, loss = agent.update(key, state, batch)
        actions = (
            agent.act(key, state, ZERO, episode_key=key),
            agent.greedy_action(key, state, ZERO),
        )
        q = agent.posteriors(state, ZERO)
        return state, updated, loss, actions, (q.mean, q.std)

    # The agent is an argument, so its numeric hyperparameters are traced, as they are in a grid.
    agent = DEEP_AGENTS[name](torso=deep.MLP(()))
    state, updated, loss, actions, moments = jax.eval_shape(use, agent, KEYS[0])
    assert isinstance(agent, deep.DeepAgent)
    assert updated == state
    assert (loss.shape, loss.dtype) == ((), np.float32)
    assert [(action.shape, action.dtype) for action in actions] == [((), np.int32)] * 2
    assert [moment.shape for moment in moments] == [(SPEC.num_actions,)] * 2


@each_agent
@pytest.mark.parametrize("value", ["many", float("nan"), [1, 2]])
def test_contract_a_bad_value_of_any_hyperparameter_is_refused_by_name(name, value):
    for field in dataclasses.fields(DEEP_AGENTS[name]()):
        with pytest.raises((ValueError, TypeError), match=field.name):
            DEEP_AGENTS[name](**{field.name: value})


def test_contract_every_exported_agent_is_registered():
    exported = [getattr(deep, name) for name in deep.__all__]
    agents = {x for x in exported if isinstance(x, type) and issubclass(x, deep.DeepAgent)}
    assert agents - {deep.DeepAgent} <= {entry.agent_class for entry in all_deep_agents().values()}


@pytest.mark.parametrize("env", ["DeepSea", "CartPole", "Breakout-MinAtar", "Catch", "Enduro-v5"])
def test_a_line_in_the_registry_puts_an_agent_in_each_preset(env, monkeypatch):
    monkeypatch.setitem(DEEP_AGENTS, "plain", Entry("deep.agents.base:DeepAgent"))
    monkeypatch.setitem(DEEP_AGENTS, "variant", Entry("deep.agents.pdqn:PDQN", estimator="mean"))
    is_atari = env == "Enduro-v5"
    preset = (
        deep.atari.preset(deep.atari.Game(env, emulator="ale")) if is_atari else deep.preset(env)
    )
    agents = preset.agents
    assert list(agents) == list(DEEP_AGENTS)
    assert agents["variant"] == dataclasses.replace(agents["pdqn"], estimator="mean")
    # Double DQN has only the shared hyperparameters, and its own default ε.
    assert vars(agents["plain"]) | {"epsilon": agents["ddqn"].epsilon} == vars(agents["ddqn"])


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        (deep.PDQN(q_min=-1, q_max=3, num_particles=5), [[-1, 0, 1, 2, 3]] * 2),
        (deep.GaussianDQN(q_min=0, q_max=12**0.5), [[3**0.5] * 2, [1, 1]]),
    ],
)
def test_a_new_network_holds_the_prior(agent, expected):
    q = jax.jit(lambda key: agent.posteriors(agent.init(key, SPEC), ZERO))(KEYS[0])
    np.testing.assert_allclose(np.squeeze(jax.tree.leaves(q)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("hyperparameters", "step", "share"),
    [
        ({}, 0, 0),
        ({"delta": 0.5}, 0, 1),
        ({"exploration": "posterior"}, 0, 0.5),
        ({"epsilon": wq.schedules.Linear(start=1, end=0.2, steps=100)}, 50, 0.3),
    ],
)
def test_pdqn_explores_by_its_policy(hyperparameters, step, share):
    agent = linear(deep.PDQN, num_particles=2, **hyperparameters)
    state = with_outputs(agent, [[8, 0], [4, 6]])
    acted = share_of_action_1(lambda key: agent.act(key, state, ZERO, step=step))
    assert acted == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(
    ("agent", "outputs", "share"),
    [
        (linear(deep.PDQN, num_particles=2), [[8, 0], [4, 6]], 1),
        (linear(deep.DoubleDQN), [[3], [3]], 0.5),
        # Two heads of three vote for action 1, whose mean is the lower.
        (linear(deep.BootstrappedDQN, num_heads=3), [[9, 0, 0], [0, 1, 1]], 1),
    ],
)
def test_evaluation_is_greedy_and_shares_ties(agent, outputs, share):
    greedy = functools.partial(
        agent.greedy_action, state=with_outputs(agent, outputs), observation=ZERO
    )
    assert share_of_action_1(greedy) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(
    ("kind", "outputs", "share"),
    [
        # Action 1 wins in 3 of the 4 pairs of particles, so the actions draw independently.
        (functools.partial(deep.PDQN, num_particles=2), [[5, 0], [4, 6]], 0.75),
        # The difference is N(5, 3² + 4²), and Φ(1) = 0.841.
        (deep.GaussianDQN, [[0, 3], [5, 4]], 0.841),
    ],
)
def test_thompson_sampling_can_keep_its_draw_for_an_episode(kind, outputs, share):
    agent = linear(kind, exploration="posterior", sample_per_episode=True)
    act = functools.partial(agent.act, state=with_outputs(agent, outputs), observation=ZERO)
    assert share_of_action_1(lambda key: act(key, episode_key=KEYS[0])) in (0, 1)
    by_episode = share_of_action_1(lambda key: act(KEYS[0], episode_key=key))
    assert by_episode == pytest.approx(share, abs=0.03)
    with pytest.raises(ValueError, match="act needs episode_key"):
        act(KEYS[0])


def test_bootstrapped_dqn_follows_one_head_an_episode():
    agent = linear(deep.BootstrappedDQN, num_heads=3)
    act = functools.partial(
        agent.act, state=with_outputs(agent, [[9, 0, 0], [0, 1, 1]]), observation=ZERO
    )
    assert share_of_action_1(lambda key: act(key, episode_key=KEYS[0])) in (0, 1)
    assert share_of_action_1(lambda key: act(KEYS[0], episode_key=key)) == pytest.approx(
        2 / 3, abs=0.03
    )


@pytest.mark.backend
def test_an_update_by_hand_with_prior_regularization_and_the_target_copy():
    regularizer = deep.PriorPull(weight=0.5, observations=lambda key, spec, replayed: replayed)
    agent = linear(
        deep.PDQN,
        num_particles=2,
        q_max=4,
        learning_rate=1,
        target_period=2,
        regularizer=regularizer,
    )
    start = with_outputs(agent, [[0, 2], [4, 0]])
    batch = deep.Batch(ZERO[None], np.array([0]), np.array([1.0]), ZERO[None], np.array([True]))
    update = jax.jit(agent.update)
    state, loss = update(KEYS[0], start, batch)
    # TD errors (-1, 1) cost 1. Of the four particles one is 2 below the prior's, which costs 1 too.
    assert loss == 1 + 0.5 * 1
    assert state.params["output"]["bias"].T.tolist() == [[1, 2 - 1 + 0.5], [4, 0]]
    np.testing.assert_equal(jax.device_get(state.target_params), start.params)
    state, _ = update(KEYS[0], state, batch)
    np.testing.assert_equal(*jax.device_get([state.target_params, state.params]))


def test_a_prior_network_is_added_and_never_trained():
    agent = linear(
        deep.BootstrappedDQN, num_heads=1, prior_scale=3, discount=0.5, learning_rate=0.5
    )
    prior = with_outputs(agent, [[1], [0]]).params
    state = dataclasses.replace(with_outputs(agent, [[0], [2]]), prior_params=prior)
    batch = deep.Batch(ZERO[None], np.array([1]), np.array([1.0]), ZERO[None], np.array([False]))
    state, loss = jax.jit(agent.update)(KEYS[0], state, batch)
    # The values are (3, 2), so the target is 2.5.
    assert loss == 0.25
    assert agent.posteriors(state, ZERO).mean.tolist() == [3, 2.5]
    np.testing.assert_equal(jax.device_get(state.prior_params), prior)


@pytest.mark.parametrize(
    ("hyperparameters", "message"),
    [
        ({"q_min": 2}, "above q_max"),
        ({"exploration": "mean"}, "unknown exploration"),
        ({"sample_per_episode": True}, "is for exploration='posterior'"),
        ({"num_particles": 0}, "num_particles must be at least 1"),
        ({"epsilon": wq.schedules.Linear(start=2)}, "epsilon must lie in"),
        ({"optimizer": optax.adam(1e-3)}, "function of the learning rate"),
        ({"torso": deep.MLP}, "flax.linen module"),
        ({"regularizer": 0.01}, "PriorPull"),
        ({"encoding": "onehot"}, "did you mean 'one_hot'"),
        ({"target_period": 2.5}, "whole number"),
        ({"target_update_rate": 0}, r"target_update_rate must lie in \(0, 1\]"),
        ({"learning_rate": optax.linear_schedule(1, 0, 9)}, "optax schedule cannot be stored"),
        ({"learning_rate": wq.schedules.Linear(end=-1)}, "learning_rate must lie in"),
    ],
)
def test_a_bad_hyperparameter_is_named(hyperparameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        deep.PDQN(**hyperparameters)


def test_a_torso_that_does_not_fit_the_observations_says_so():
    with pytest.raises(ValueError, match="needs images"):
        jax.eval_shape(lambda key: deep.PDQN(torso=deep.MinAtar()).init(key, SPEC), KEYS[0])
