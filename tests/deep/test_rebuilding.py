import json

import flax.linen as nn
import optax
import pytest

import wqljax as wq
from wqljax.deep.policy import rebuild
from wqljax.experiments.identity import describe_for_resuming

deep = wq.deep


class Torso(nn.Module):
    width: int = 4
    activation: object = nn.tanh

    @nn.compact
    def __call__(self, x):
        return self.activation(nn.Dense(self.width)(x))


def stored(agent):
    return json.loads(json.dumps(describe_for_resuming(agent)))


@pytest.mark.parametrize("name", ["DeepSea", "Breakout"])
def test_a_built_in_agent_needs_no_help(name):
    agents = deep.preset(name).agents
    for agent in (agents["bdqn"], agents["ddqn"]):
        assert rebuild(stored(agent), None) == agent
    assert rebuild(stored(deep.PDQN(optimizer=optax.adamw, q_max=3)), None) == deep.PDQN(q_max=3)


def test_prioritised_replay_and_its_schedule_are_rebuilt():
    prioritized = deep.PrioritizedReplay(alpha=0.5, beta=wq.schedules.Linear(start=0.4, end=1))
    agent = deep.PDQN(n_step=3, updates_per_step=2, prioritized_replay=prioritized)
    assert rebuild(stored(agent), None) == agent


def test_the_recorded_settings_win_over_those_of_like():
    trained = deep.BootstrappedDQN(torso=Torso(8), prior_scale=5)
    assert rebuild(stored(trained), deep.BootstrappedDQN(torso=Torso(), prior_scale=1)) == trained


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (None, "like=agent"),
        (deep.PDQN(), "was Torso and is now MLP"),
        (deep.PDQN(torso=Torso(activation=nn.elu)), "not the agent that this run trained"),
    ],
)
def test_other_code_is_refused(like, message):
    with pytest.raises(ValueError, match=message):
        rebuild(stored(deep.PDQN(torso=Torso())), like)
