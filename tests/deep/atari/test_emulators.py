"""On the real emulators."""

import sys

import numpy as np
import pytest

import wqljax as wq
from tests.deep.atari.toy import table_agent
from wqljax.deep.envs import atari as sources
from wqljax.deep.envs.atari import action_names, open_emulators
from wqljax.deep.host_loop import Stepper
from wqljax.deep.host_run import HostRun, initial_state
from wqljax.deep.replay import FrameReplay

Game = wq.deep.atari.Game
each_emulator = pytest.mark.parametrize("emulator", ["envpool", "ale"])


class Witness:
    """Notes what passes between the loop and the emulators."""

    def __init__(self, emulators):
        self.emulators, self.seen, self.kinds = emulators, [], set()

    def reset(self):
        self.stacks, self.lives = self.emulators.reset()
        return self.stacks, self.lives

    def send(self, actions):
        self.actions = actions
        self.emulators.send(actions)

    def receive(self):
        step = self.emulators.receive()
        for env, action in enumerate(self.actions):
            kind = "plain" if step.lives[env] == self.lives[env] else "life lost"
            kind = "game over" if step.game_over[env] else "cut off" if step.ended[env] else kind
            self.kinds.add(kind)
            ends, reward = kind in ("life lost", "game over"), min(step.reward[env], 1)
            before, after = self.stacks[env].tobytes(), step.arrival[env].tobytes()
            self.seen.append((before, after, action, reward, ends))
        self.stacks, self.lives = step.observation.copy(), step.lives.copy()
        return step


@each_emulator
def test_sampled_stacks_are_the_emulators_own_observations(emulator):
    game, random = Game("Breakout", emulator=emulator, max_steps=170), np.random.default_rng(0)
    agent = table_agent(learning_starts=10**6)
    task = sources.make_task(game)
    replay = FrameReplay(450, 3, task.frames, task.spec.num_actions)
    state = initial_state(agent, game.spec, np.uint32(0))
    with open_emulators(game, 3, random) as emulators:
        witness, sampled = Witness(emulators), set()
        stepper = Stepper(
            HostRun(task=task, agent=agent, seed=0, state=state, replay=replay),
            sources.AtariEnvs(witness),
        )
        for _ in range(14):
            for _ in range(50):
                stepper.step()
            # Each slot that was drawn is read only once, since the frames are large.
            drawn = replay.read(*np.unique(replay.draw(random, (2_500,)), axis=1))
            batch = {
                (frames[:4].tobytes(), frames[1:].tobytes(), *rest)
                for frames, *rest in zip(*drawn[:4], strict=True)
            }
            assert batch <= set(witness.seen[-replay.slots.size :])
            sampled |= batch
    assert witness.kinds == {"plain", "life lost", "game over", "cut off"}
    assert sampled == set(witness.seen)
    assert replay.written.min() > 4 * replay.length


def test_envpool_plays_as_it_does_alone_less_the_step_that_it_wastes_after_an_ending():
    import envpool

    ours = sources.EnvPool("Asterix-v5", np.array([7]), 0.0, 27_000, False)
    theirs = envpool.make("Asterix-v5", "gymnasium", num_envs=1, seed=7, reward_clip=True)
    np.testing.assert_array_equal(ours.reset()[0], theirs.reset()[0])
    games, rewards = 0, set()
    for action in np.random.default_rng(0).integers(9, size=(700, 1)):
        ours.send(action)
        step, (observation, _, game_over, _, info) = ours.receive(), theirs.step(action)
        assert step.arrival.tobytes() == observation.tobytes()
        assert (step.reward, step.game_over) == (info["reward"], game_over)
        if game_over:
            games, (observation, *_, info) = games + 1, theirs.step(action)
        assert step.observation.tobytes() == observation.tobytes()
        assert step.lives == info["lives"]
        rewards.add(step.reward.item())
    assert games
    assert rewards == {0, 50}


@each_emulator
def test_games_differ_by_emulator_and_seed_and_stickiness_and_else_repeat(emulator):
    def last_screens(seed, sticky=0.0):
        game = Game("Asterix", emulator=emulator, sticky=sticky)
        with open_emulators(game, 3, np.random.default_rng(seed)) as emulators:
            emulators.reset()
            for action in np.random.default_rng(0).integers(9, size=60):
                emulators.send(np.full(3, action))
                step = emulators.receive()
        return [stack.tobytes() for stack in step.observation]

    first = last_screens(0)
    assert first == last_screens(0)
    assert len(set(first)) > 1
    assert first[1:] != last_screens(1)[:2]
    assert first != last_screens(0, sticky=0.5)


@each_emulator
def test_a_games_name_may_be_loose_and_a_wrong_one_suggests_the_nearest(emulator):
    for name in ("mspacman", "ALE/MsPacman-v5", "MSPACMAN-V5"):
        assert Game(name, emulator=emulator).name == "MsPacman-v5"
    with pytest.raises(ValueError, match=r"unknown Atari game 'Endro-v5'.*Enduro-v5"):
        Game("Endro-v5", emulator=emulator)
    assert Game("Enduro", emulator=emulator).spec.num_actions == 9


def test_actions_have_their_names():
    assert action_names("Breakout-v5") == ["noop", "fire", "right", "left"]


@pytest.mark.parametrize(
    ("emulator", "modules", "extra"),
    [("envpool", ["envpool"], "atari"), ("ale", ["ale_py", "ale_py.roms"], "ale")],
)
def test_a_missing_emulator_says_how_to_install_it(emulator, modules, extra, monkeypatch):
    for name in modules:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install '\.\[{extra}\]'"):
        Game("Enduro", emulator=emulator)
