import json
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from tests.environments.ladder import Altered, Ladder, make_ladder
from wqljax.configs.environments import build, table_of
from wqljax.environments.faults import (
    FaultyEnvironmentError,
    InvalidValueError,
    observation_checker,
)
from wqljax.environments.gymnasium import find
from wqljax.experiments.identity import differences

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def record(env, options=None):
    return json.loads(json.dumps(find(env, options).record))


def used(env, steps=30):
    env.reset(seed=7)
    for _ in range(steps):
        if any(env.step(int(env.action_space.start))[2:4]):
            env.reset()
    return env


def changed(env, **attributes):
    for name, value in attributes.items():
        env.set_wrapper_attr(name, value)
    return env


def first_steps(source, seeds, steps=6):
    with source.open(seeds) as envs:
        envs.reset()
        return [envs.step([1] * len(seeds)) for _ in range(steps)]


def test_an_id_an_instance_and_a_function_have_one_record():
    same = [
        "gymnasium:CartPole-v1",
        used(gym.make("CartPole-v1")),
        gym.make("CartPole-v1", render_mode="rgb_array"),
        lambda: gym.make("CartPole-v1"),
    ]
    assert [differences(record("CartPole-v1"), record(env)) for env in same] == [[]] * 4
    assert not differences(record(Ladder), record(used(Ladder())))
    assert not differences(record(Ladder, {"pay": 2.0}), record(lambda: make_ladder(2.0)))


def test_whatever_changes_the_task_changes_the_record():
    def pole(**options):
        return gym.make("CartPole-v1", **options)

    envs = [
        pole(),
        pole(sutton_barto_reward=True),
        pole(max_episode_steps=7),
        changed(pole(), _max_episode_steps=8),
        changed(pole(), gravity=1.0),
        wrappers.ClipReward(pole(), 0, 0.5),
        wrappers.ClipReward(pole(), 0, 0.6),
        wrappers.TransformReward(pole(), lambda reward: reward + 1),
        wrappers.TransformReward(pole(), lambda reward: reward + 2),
        gym.make_vec("CartPole-v1", 2),
        gym.make_vec("CartPole-v1", 2, "sync"),
        gym.make_vec("CartPole-v1", 2, "sync", sutton_barto_reward=True),
        Ladder(),
        Ladder(pay=2),
        changed(Ladder(), walls={(1, 2)}),
        changed(Ladder(), walls={(2, 1)}),
        changed(Ladder(), prices=np.arange(1000)),
        changed(Ladder(), prices=np.arange(1000) ** 2),
    ]
    records = list(map(record, envs))
    assert all(differences(x, y) for at, x in enumerate(records) for y in records[:at])


def test_a_record_gives_a_registered_environment_again():
    big = {"map_name": "8x8", "max_episode_steps": 9}
    for given in [("FrozenLake-v1", big), (gym.make("FrozenLake-v1", **big),)]:
        assert build(table_of(record(*given))) == ("FrozenLake-v1", big)
    with pytest.raises(ValueError, match="built or changed in Python"):
        table_of(record(changed(gym.make("CartPole-v1"), gravity=1.0)))
    with pytest.raises(ValueError, match="a file's code is never imported"):
        table_of(record(make_ladder, {"pay": 3}))
    with pytest.raises(ValueError, match=r"gives another one.*gravity"):
        table_of(record("CartPole-v1") | {"attributes": {"gravity": 1.0}})


def test_what_differs_each_time_is_reported_and_left_out():
    times = iter(range(9))
    with pytest.warns(UserWarning, match="different each time.*pay"):
        one, other = (record(lambda: Ladder(pay=next(times))) for _ in range(2))
    assert one == other


@pytest.mark.parametrize("as_function", [False, True])
def test_copies_are_seeded_apart_and_leave_the_original_alone(as_function):
    env = used(changed(gym.make("CartPole-v1"), force_mag=3.0), steps=2)
    state, generator = env.unwrapped.state.copy(), env.np_random.bit_generator.state
    steps = first_steps(find((lambda: env) if as_function else env), [1, 2, 1])
    assert (env.unwrapped.state == state).all()
    assert env.np_random.bit_generator.state == generator
    assert not env.get_wrapper_attr("close_called")
    for copy, seed in enumerate([1, 2, 1]):
        env.reset(seed=seed)
        expected = [env.step(1)[0] for _ in steps]
        np.testing.assert_array_equal([x.observations[copy] for x in steps], expected)


class Rebuilt(Ladder, gym.utils.EzPickle):
    def __init__(self):
        Ladder.__init__(self)
        gym.utils.EzPickle.__init__(self)


def test_a_copy_that_could_differ_is_mended_reported_or_refused():
    assert max(x.rewards[0] for x in first_steps(find(changed(Rebuilt(), pay=50)), [0])) == 100
    with pytest.warns(UserWarning, match="lacks any change that you made to its engine"):
        find(changed(Rebuilt(), engine=threading.Lock()))
    with pytest.raises(TypeError, match=r"cannot be copied.*Pass a function"):
        find(changed(Ladder(), engine=threading.Lock()))
    inner = Ladder()
    with pytest.raises(TypeError, match="would still use the original"):
        find(wrappers.TransformReward(inner, lambda reward: inner.rung))
    with pytest.warns(UserWarning, match="NormalizeObservation keeps running statistics"):
        find(wrappers.NormalizeObservation(Ladder()))


def with_item(index, value):
    return lambda outcome: (*outcome[:index], value, *outcome[index + 1 :])


@pytest.mark.parametrize(
    ("change", "masked", "message"),
    [
        (lambda outcome: 1 / 0, False, "raised ZeroDivisionError"),
        (with_item(1, np.nan), False, "the reward nan, which is not finite"),
        (with_item(1, 1e39), False, "too large for float32"),
        (with_item(1, None), False, "not a number"),
        (with_item(0, np.float32([0, np.nan, 0])), False, r"observation\[1\] = nan"),
        (with_item(0, np.float32([-1, 0, 0])), False, r"observation\[0\] = -1.0"),
        (with_item(0, [0, np.inf, 0]), False, r"observation\[1\] = inf, which is not finite"),
        (with_item(0, [0, 0, 1.5]), False, r"observation\[2\] = 1.5, but .* from 0.0 to 1.0"),
        (with_item(0, [0, 0]), False, r"shape \[2\], but its space declares \[3\]"),
        (lambda outcome: outcome[:4], False, "four values, as in the old gym API"),
        (with_item(4, {"action_mask": [1, 1]}), False, "though its first reset gave none"),
        (with_item(4, {}), True, "no action_mask"),
        (with_item(4, {"action_mask": [1, 1, 1]}), True, r"shape \[3\], but it has 2 actions"),
        (with_item(4, {"action_mask": [0, 0]}), True, "no legal action"),
        (with_item(4, {"action_mask": [0, -np.inf]}), True, "only 0s and 1s"),
    ],
)
def test_a_fault_is_named(change, masked, message):
    with find(Altered(Ladder(False, masked), change)).open([0, 1]) as envs:
        envs.reset()
        envs.step([0, 0]), envs.step([0, 0])
        with pytest.raises(FaultyEnvironmentError, match=r"step of Ladder \(copy 0\).*" + message):
            envs.step([0, 0])


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (spaces.Box(-0.1, 0.1, ()), [0.1, -0.1, np.float32(0.1) + 1e-7], [0.1001, np.nan, "a"]),
        (spaces.Box(-np.inf, np.inf, (1,)), [[1e38], [3]], [[1e39], [-np.inf], 1.0]),
        (spaces.Box(0, 255, (1,), np.uint8), [[255], [7.0]], [[256], [-1], [0.5]]),
        (spaces.Discrete(2, start=-1), [-1, np.array(0), False], [1, 0.5, np.nan, [0], None]),
        (spaces.MultiDiscrete([2, 3], start=[1, 0]), [[2, 2]], [[0, 0], [1, 3]]),
        (spaces.MultiBinary(2), [[True, False]], [[2, 0]]),
        (spaces.Tuple([spaces.Discrete(2)] * 2), [(0, 1)], [(0,), (0, 2), 0]),
        (spaces.Dict(x=spaces.Discrete(2)), [{"x": 1}], [{}, {"x": 1, "y": 1}, {"x": 2}]),
    ],
)
def test_observations_are_checked_up_to_rounding(space, good, bad):
    check = observation_checker(space)
    for value in good:
        np.testing.assert_equal(
            check(value), value if space.dtype is None else space.dtype.type(value)
        )
    for value in bad:
        with pytest.raises(InvalidValueError):
            check(value)


def test_a_terminal_state_needs_no_legal_action():
    def no_mask_at_the_end(outcome):
        return with_item(4, {"action_mask": [0, 0]})(outcome) if outcome[2] else outcome

    with find(Altered(Ladder(masked=True), no_mask_at_the_end)).open([0]) as envs:
        envs.reset()
        ends = [step for step in (envs.step([0]) for _ in range(9)) if step.ended[0]]
    assert ends[-1].final_masks.tolist() == [[True, True]]


def test_an_error_in_closing_does_not_hide_a_fault(monkeypatch):
    source = find(Altered(Ladder(), with_item(1, np.nan)))
    monkeypatch.setattr(Ladder, "close", lambda self: 1 / 0)
    with (
        pytest.warns(UserWarning, match="the close of Ladder raised"),
        pytest.raises(FaultyEnvironmentError, match="nan"),
    ):
        first_steps(source, [0])


class OldGym:
    action_space = spaces.Discrete(2)

    def step(self, action):
        return 0, 0.0, False, {}


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v1", None, "Box action space.*need discrete"),
        (
            changed(Ladder(), action_space=spaces.MultiDiscrete([2, 2])),
            None,
            "MultiDiscrete action",
        ),
        ("CartPol-v1", None, "Did you mean.*CartPole"),
        (OldGym(), None, "old gym"),
        (Ladder(), {"pay": 2}, "already made"),
        ("CartPole-v1", 3, "must be a dict"),
        (lambda: 3, None, "to return a Gymnasium environment"),
        (
            gym.vector.SyncVectorEnv([lambda: Ladder(reuses=True)], autoreset_mode="SameStep"),
            None,
            "the reset overwrites the final ones",
        ),
    ],
)
def test_what_cannot_be_used_is_refused(env, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        find(env, options)


def test_a_function_of_a_key_is_not_called():
    assert find(lambda key: 1 / 0) is None
