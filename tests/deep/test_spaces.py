"""Both libraries' spaces, action masks on gymnax, and policies on raw observations."""

import collections
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnax.environments import spaces as gymnax_spaces
from gymnax.wrappers import LogWrapper
from gymnax.wrappers.compat import LegacyStepAPIWrapper

import wqljax as wq
from tests.deep.doors import AGENT, BEST_LEGAL, Doors, train
from wqljax.deep.envs import make_task
from wqljax.deep.spec import as_array, spec_of
from wqljax.deep.training import plan_training
from wqljax.environments.spaces import converter

KEY, TWO = jax.random.key(0), spaces.Discrete(2)
NESTED = spaces.Dict(
    collections.OrderedDict(
        b=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 255, (1, 2), np.uint8)]),
        a=spaces.Dict(x=spaces.Box(-np.inf, 3, (), np.int64), y=spaces.MultiBinary(1)),
    )
)
# Each space, and the shape, dtype and bounds of what the agent sees.
SPACES = {
    "scalar": (spaces.Box(-1, 2, ()), (), "f4", [-1], [2]),
    "float64": (spaces.Box(0, np.array([1, 2.0]), dtype=float), (2,), "f4", [0], [1, 2]),
    "integer": (spaces.Box(-3, 3, (2,), np.int64), (2,), "i4", [-3], [3]),
    "past int32": (spaces.Box(0, 2**40, (1,), np.int64), (1,), "f4", [0], [2**40]),
    "image": (spaces.Box(0, 255, (4, 4, 3), np.uint8), (4, 4, 3), "u1", [0], [255]),
    "binary": (spaces.MultiBinary([2, 3]), (2, 3), "i1", [0], [1]),
    "multi": (spaces.MultiDiscrete([2, 4], start=[1, -1]), (2,), "i4", [1, -1], [2]),
    "nested": (NESTED, (5,), "f4", [-np.inf, 0, -1, 0, 0], [3, 1, 1, 255, 255]),
}


class Showing(Doors):
    def __init__(self, space, observation=0.0, actions=TWO):
        self.start, self.parts = 0, lambda: (space, observation, actions)

    def seen(self, time):
        return jax.tree.map(jnp.asarray, self.parts()[1])

    def observation_space(self, params):
        return self.parts()[0]

    def action_space(self, params):
        return self.parts()[2]


class MaskInInfo(Doors):
    def step_env(self, key, state, action, params):
        *outcome, _ = super().step_env(key, state, action, params)
        # At the final state it differs from the first state's.
        return *outcome, {"action_mask": jnp.int8(jnp.arange(3) != jnp.minimum(outcome[1].time, 2))}

    def seen(self, time):
        return time + 5

    def observation_space(self, params):
        return spaces.Discrete(4, start=5)


class MaskInMethod(MaskInInfo):
    def action_mask(self, state, params):
        return jnp.arange(3) != state.time


@pytest.mark.parametrize("name", SPACES)
def test_a_space_gives_the_same_array_and_spec_on_the_host_and_on_the_device(name):
    space, shape, dtype, low, high = SPACES[name]
    spec = spec_of(space, TWO, False)
    assert (spec.observation_shape, list(spec.low), list(spec.high)) == (shape, low, high)
    assert wq.deep.Spec(**json.loads(json.dumps(dataclasses.asdict(spec)))) == spec
    space.seed(0)
    for observation in (space.sample() for _ in range(5)):
        array = converter(space)(observation)
        assert (array.shape, array.dtype) == (shape, dtype)
        if name != "past int32":
            np.testing.assert_array_equal(array, as_array(observation))
    assert make_task(Showing(space, observation)).spec == spec


def test_parts_are_concatenated_in_the_order_of_their_keys():
    observation = {"b": (-1, np.array([[7, 9]], np.uint8)), "a": {"y": [1], "x": -4}}
    assert converter(NESTED)(observation).tolist() == [-4, 1, -1, 7, 9]
    assert converter(spaces.Discrete(3, start=-1))(-1) == 0


def test_gymnax_spaces_give_bounds_only_to_an_observation_that_has_their_parts():
    space = gymnax_spaces.Dict({"z": gymnax_spaces.Discrete(3), "a": gymnax_spaces.Box(5, 6, (1,))})
    assert make_task(Showing(space, {"z": 0, "a": np.ones(1)})).spec.high == (6, 2)
    # A named tuple's parts come in the order of its fields.
    in_order = collections.namedtuple("Seen", "z a")(0, np.ones(1))
    for env in (Showing(space, in_order), Showing(None, np.ones(2))):
        assert make_task(env).spec == wq.deep.Spec(observation_shape=(2,), num_actions=2)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Showing(spaces.Text(3)), "observation is a Text space.*TransformObservation"),
        (
            Showing(spaces.Dict(a=spaces.Tuple([TWO, spaces.Sequence(TWO)]))),
            r"observation\['a'\]\[1\] is a Sequence space.*FilterObservation",
        ),
        (Showing(spaces.Graph(TWO, None)), "is a Graph space"),
        (Showing(spaces.OneOf([TWO, TWO])), "is a OneOf space"),
        (Showing(TWO, actions=spaces.Box(0, 1)), "Box action space.*values of the continuous"),
        (Showing(TWO, actions=spaces.MultiBinary(2)), "MultiBinary action space.*combinations"),
        (Showing(TWO, actions=spaces.MultiDiscrete([2])), "MultiDiscrete action space"),
        (LegacyStepAPIWrapper(Doors()), "returns 5 values. gymnax 0.x"),
        (Showing(None, {"action_mask": np.ones(3)}), r"mask has shape \[3\].*the 2 actions"),
    ],
)
def test_what_is_not_supported_is_named(env, message):
    with pytest.raises(ValueError, match=message):
        make_task(env).instance(KEY).reset(KEY)


def illegal_doors(env):
    """At the reset, and then at the next and the final observation of each of three steps."""
    env = make_task(env).instance(KEY)
    state, observation, mask = env.reset(KEY)
    masks, observations = [mask], [observation]
    for _ in range(3):
        state, step = env.step(KEY, state, jnp.int32(0))
        masks += [step.action_mask, step.final_action_mask]
        observations += [step.observation, step.final_observation]
    assert observations == [0, 1, 1, 2, 2, 0, 3]
    return [np.flatnonzero(~mask).tolist() for mask in masks]


def test_a_mask_in_info_belongs_to_the_final_state_and_the_first_needs_a_method():
    assert illegal_doors(LogWrapper(MaskInMethod())) == [[0], [1], [1], [2], [2], [0], [2]]
    with pytest.warns(UserWarning, match="every action counts as legal at the first step"):
        assert illegal_doors(MaskInInfo()) == [[], [1], [1], [2], [2], [], [2]]


@pytest.mark.parametrize("terminated", [True, False])
@pytest.mark.parametrize("place", ["info", "observation"])
def test_only_a_terminal_state_may_have_no_legal_action(place, terminated):
    class Stuck(MaskInMethod if place == "info" else Doors):
        def step(self, key, state, action, params):
            seen, none = self.seen(state.time), {"action_mask": np.zeros(3, bool)}
            info = none | {"final_observation": seen if place == "info" else seen | none}
            return seen, state, 0.0, terminated, True, info

    env = make_task(Stuck()).instance(KEY)
    step = jax.jit(lambda: env.step(KEY, env.reset(KEY)[0], 0)[1])()
    # A mask with no legal action is a fault, in a training and in a sweep.
    assert step.final_action_mask.tolist() == [terminated] * 3


def test_a_training_and_its_policy_honour_the_mask_and_the_actions_start(tmp_path, compilations):
    env = Doors(start=-1)
    seen = [env.seen(jnp.int32(time)) for time in range(3)]
    _, results = train(env, steps=900, track_observations=seen, checkpoint=tmp_path)
    assert sum("_advance" in x["fun_name"] for x in compilations) <= 1
    assert results.greedy_return[0, -1] == BEST_LEGAL >= results.online_return.max()
    policy = wq.deep.load_policy(tmp_path)
    assert [policy(x) for x in seen] == [1, 1, 0]
    assert policy(seen[0], mask=[0, 1, 0]) == 0
    assert jax.eval_shape(lambda x: policy(x), seen[0]).dtype == jnp.int32
    assert wq.deep.evaluate(policy, env, episodes=50, epsilon=1).max() <= BEST_LEGAL
    means = list(map(jax.jit(lambda x: policy.posteriors(x).mean), seen))
    np.testing.assert_allclose(results.tracked_mean[0, -1], means, atol=1e-5)
    for mask, message in [(None, "trained with action masks"), ([1], "3 actions"), ([0] * 3, "no")]:
        with pytest.raises(ValueError, match=message):
            policy(as_array(seen[0]), mask=mask)


def test_a_discrete_observation_is_given_by_the_environments_own_number():
    env = MaskInMethod()
    state = jax.jit(lambda: AGENT.init(KEY, make_task(env).spec))()
    policy = wq.deep.Policy(agent=AGENT, state=state)
    at_8, last, first = jax.jit(
        lambda: [policy.posteriors(8).mean, *(AGENT.posteriors(state, x).mean for x in (3, 0))]
    )()
    assert at_8.tolist() == last.tolist()
    assert policy(5, mask=[1, 1, 1]).item() == np.argmax(first.tolist())
    training = plan_training(AGENT, env, steps=30, track_observations=[8, 5])
    assert training.tracked_in(*training.tasks.values()).tolist() == [3, 0]
    for wrong in (
        lambda: policy(4),
        lambda: policy.posteriors(9),
        lambda: plan_training(AGENT, env, steps=30, track_observations=[0]),
    ):
        with pytest.raises(ValueError, match="one integer from 5 to 8"):
            wrong()


def test_tracked_observations_may_be_a_dict_of_stacks_or_already_flat():
    flat = [[0, 1, 1, 1, 0], [1, 0, 1, 2, 0.25]]
    for given in (jax.vmap(Doors().seen)(jnp.arange(2)), flat):
        assert (
            plan_training(AGENT, Doors(), steps=30, track_observations=given).tracked.tolist()
            == flat
        )
