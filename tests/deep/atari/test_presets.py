import pytest

import wqljax as wq

atari = wq.deep.atari


@pytest.mark.parametrize(
    ("game", "frames", "exploration"),
    [
        ("Asterix", 100e6, "posterior"),
        ("Breakout", 40e6, "posterior"),
        ("Enduro", 10e6, "optimistic"),
    ],
)
def test_the_paper_preset_has_the_authors_hyperparameters(game, frames, exploration, monkeypatch):
    preset = atari.preset(atari.Game(game, emulator="ale"))
    falling, pdqn = wq.schedules.Linear(start=1, end=0.05, steps=10**6), preset.agents["pdqn"]
    for agent in preset.agents.values():
        assert (agent.torso, agent.head_features) == (wq.deep.Nature(), 512)
        assert (agent.optimizer, agent.learning_rate, agent.discount) == ("rmsprop", 2.5e-4, 0.99)
        assert (agent.batch_size, agent.steps_per_update) == (32, 4)
        assert (agent.replay_capacity, agent.learning_starts) == (10**6, 50_000)
        assert agent.target_period * agent.steps_per_update == 10_000
        is_optimistic = exploration == "optimistic" and hasattr(agent, "exploration")
        assert agent.epsilon == (0 if is_optimistic else falling)
    assert (pdqn.q_min, pdqn.q_max, pdqn.num_particles, pdqn.regularizer) == (0, 100, 10, None)
    assert (pdqn.exploration, preset.agents["bdqn"].num_heads) == (exploration, 10)
    monkeypatch.setattr(atari.training, "run_training", lambda training, options: training)
    plan = preset.train()
    assert (4 * plan.steps, 4 * plan.epoch_steps, plan.num_envs) == (frames, 1e6, 1)
    assert (plan.eval_steps, plan.eval_epsilon, preset.game.sticky) == (125_000, 0.05, 0)
