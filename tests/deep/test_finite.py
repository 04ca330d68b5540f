"""Deep agents on a `FiniteMDP`, against arithmetic on paper and a plain loop."""

import shutil
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wqljax as wq
from tests.deep.probes import PROBE, TABLE
from tests.support import STORED_V1
from wqljax.configs.config import config_of_experiment
from wqljax.configs.files import write_config
from wqljax.deep.envs import make_task
from wqljax.deep.training import plan_training
from wqljax.experiments import checkpoint

# At home, "rest" pays 1 and stays, and "go" leads to the road. There, "rest" pays 0 and leads home,
# and "go" pays 8 and ends the episode. "fly" is legal only on the road, and ends it for 2.
MOVES = np.eye(3)[[[0, 1, 2], [0, 2, 2], [2, 2, 2]]]
REWARDS = np.array([[1, 0, -np.inf], [0, 8, 2], [0, 0, 0]])
TRIP = wq.FiniteMDP.from_arrays(
    MOVES,
    REWARDS,
    layout="SAS",
    terminal=[False, False, True],
    state_names=["home", "road", "end"],
    action_names=["rest", "go", "fly"],
    discount=0.5,
    horizon=3,
    name="trip",
)
pytestmark = pytest.mark.filterwarnings("ignore:on trip, the best return of 8")
Q_STAR = np.array([[3, 4, np.nan], [2, 8, 2]])
AGENT = wq.deep.PDQN(**TABLE | {"replay_capacity": 2_000}, discount=0.5, q_max=10, num_particles=3)
OPTIONS = {"epoch_steps": 500, "num_envs": 2, "eval_epsilon": 0.5, "calibration": 0.9}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The first 500 steps are stored, so these tests also pin the checkpoint's format."""
    folder = tmp_path_factory.mktemp("trip") / "run"
    shutil.copytree(STORED_V1.with_name("checkpoint_v4_finite"), folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the runs in .* other versions")
        return folder, wq.deep.train(AGENT, TRIP, steps=2_000, checkpoint=folder, **OPTIONS)[1]


def test_regret_and_rewards_are_those_of_the_steps_taken(trained):
    folder, results = trained
    (shard,), _ = checkpoint.find_shards(folder, checkpoint.read_manifest(folder))
    saved = shard.read("state")
    states, actions = (saved[f"replay.transitions.{x}"][0] for x in ("observation.index", "action"))
    gaps = [np.nanmax(Q_STAR[s]) - Q_STAR[s, a] for s, a in zip(states, actions, strict=True)]
    assert results.regret[0].values.tolist() == np.reshape(gaps, (4, -1)).sum(1).tolist()
    np.testing.assert_allclose(
        results.mean_reward[0], REWARDS[states, actions].reshape(4, -1).mean(1)
    )


def test_the_returns_are_exact(trained):
    folder, results = trained

    def episode_return(rest_at_home, on_the_road):
        home = road = 0
        for _ in range(3):
            home, road = (
                rest_at_home * (1 + home) + (1 - rest_at_home) * road,
                np.dot(on_the_road, [home, 8, 2]),
            )
        return home

    assert results.best_return == 8
    assert results.uniform_return == pytest.approx(episode_return(1 / 2, [1 / 3] * 3))
    assert results.greedy_return[0, -1] == pytest.approx(
        episode_return(1 / 4, [1 / 6, 2 / 3, 1 / 6])
    )
    # With ε = 1 the agent is the uniform policy.
    assert abs(wq.score(results)) < 0.15
    policy = wq.deep.load_policy(folder)
    assert wq.deep.evaluate(policy, TRIP, episodes=2).tolist() == [8, 8]
    with pytest.raises(ValueError, match="no time limit"):
        wq.deep.evaluate(policy, TRIP.replace(horizon=None))


def test_the_posteriors_approach_q_star(trained):
    _, results = trained
    np.testing.assert_allclose(results.q_star[:2], Q_STAR)
    np.testing.assert_allclose(results.q_mean[0, :2], Q_STAR, atol=0.02)
    np.testing.assert_allclose(results.tracked_mean[0, -1], results.q_mean[0], atol=1e-5)
    assert results.q_particles.sel(state="home", action="fly").isnull().all()
    assert results.tracked_q_star.sel(tracked_state="road", action="go") == 8
    # The central 90% of three particles reaches from the lowest to the highest.
    particles, q = results.tracked_particles[0, :, :2].values, Q_STAR
    within = (particles.min(-1) <= q * (1 + 1e-5)) & (q * (1 - 1e-5) <= particles.max(-1))
    np.testing.assert_allclose(results.calibration[0], within.sum((1, 2)) / 5)


@pytest.mark.usefixtures("quick_kernels")
def test_a_training_merges_with_a_sweep_and_is_plotted_as_one(trained):
    _, results = trained
    sweep = wq.sweep(wq.WQL(), TRIP, steps=2_000, epoch_steps=500, seeds=1, track_states=["home"])
    both = wq.merge([results, sweep])
    totals = [x.regret.sum().item() for x in (results, sweep)]
    assert wq.summarize(both).regret.tolist() == totals
    assert wq.merge([both, results]).equals(both)
    lines = wq.plot_posteriors(results, state="road").axes[0].lines
    assert [x.get_ydata()[0] for x in lines if x.get_linestyle() == "--"] == [2, 8, 2]
    with pytest.raises(ValueError, match="deep_sea_cells"):
        wq.deep.plot_deep_sea(results)
    uninterrupted = sweep.attrs["experiment"].replace('epoch": true', 'epoch": false')
    with pytest.raises(ValueError, match="reset_each_epoch"):
        wq.merge([results, sweep.assign_attrs(experiment=uninterrupted)])


def test_shorter_results_from_a_checkpoint_have_no_final_posteriors(trained):
    folder, results = trained
    with pytest.warns(UserWarning, match="lack q_mean|states are None"):
        _, shorter = wq.deep.train(AGENT, TRIP, steps=500, checkpoint=folder, **OPTIONS)
    assert shorter.equals(results.isel(epoch=[0]).drop_vars(["q_mean", "q_std", "q_particles"]))


def play(mdp, actions):
    env = make_task(mdp).instance(jax.random.key(0))
    keys = jax.random.split(jax.random.key(0), len(actions))
    first = env.reset(keys[0])[0]
    return jax.lax.scan(lambda now, x: env.step(x[0], now, x[1]), first, (keys, jnp.array(actions)))


def test_finite_horizon_regret_depends_on_the_step():
    # The best is to rest once and then go, for 9. These episodes earn 3 and 8.
    last, steps = play(TRIP.replace(criterion="finite_horizon"), [0, 0, 0, 1, 1])
    assert last.totals.regret.value == (9 - 3) + (9 - 8)
    assert steps.ended.tolist() == [0, 0, 1, 0, 1]
    assert steps.terminated.tolist() == [0, 0, 0, 0, 1]
    assert steps.final_observation.tolist() == [0, 0, 0, 1, 2]
    assert steps.action_mask[:, 2].tolist() == [0, 0, 0, 1, 0]


def test_under_the_average_criterion_a_termination_leads_to_the_next_start():
    _, steps = play(TRIP.replace(criterion="average"), [0, 0, 0, 1, 1])
    assert steps.ended.tolist() == [0, 0, 0, 0, 1]
    assert not steps.terminated.any()
    assert steps.final_observation.tolist() == [0, 0, 0, 1, 0]


def test_rewards_have_the_tasks_noise():
    noisy = wq.FiniteMDP.from_arrays(np.ones((1, 2, 1)), [[3.0, 0.0]], reward_std=2.0)
    rewards = play(noisy, [0] * 4_000)[1].reward
    np.testing.assert_allclose([rewards.mean(), rewards.std()], [3, 2], atol=0.12)


def test_a_built_in_task_is_run_again_and_its_average_regret_is_the_shortfall(tmp_path):
    chain = wq.mdps.chain().replace(criterion="average")
    _, results = wq.deep.train(AGENT, chain, steps=200, epoch_steps=100, track_observations=[4])
    # The gain is as docs/criteria.md gives it.
    np.testing.assert_allclose(results.regret, 100 * (3.6768 - results.mean_reward), rtol=1e-5)
    assert results.criterion == "average"
    assert results.q_star.isnull().all()
    assert wq.rerun(results).identical(results)
    training = plan_training(AGENT, chain, steps=200, epoch_steps=100, track_observations=[4])
    write_config(config_of_experiment(training, None), tmp_path / "config.toml")
    assert wq.rerun(tmp_path / "config.toml").equals(results)


@pytest.mark.parametrize(
    ("mdp", "message"),
    [
        (TRIP.replace(discount=0.25), "discount is 0.5 and that of trip is 0.25"),
        (TRIP.replace(criterion="finite_horizon"), "but not the step"),
    ],
)
def test_values_that_need_not_approach_q_star_get_a_warning(mdp, message):
    with pytest.warns(UserWarning, match=message):
        plan_training(AGENT, mdp, steps=100)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"best_return": 3}, "computed exactly"),
        ({"env_params": 3}, "takes no env_params"),
        ({"track_observations": [3]}, "a tracked state"),
        ({"track_observations": ["rood"]}, "road"),
        ({"track_observations": "road"}, "list of states"),
        ({"calibration": 90}, "calibration must"),
        ({"env": PROBE, "calibration": 0.9}, "must be a FiniteMDP"),
        ({"env": TRIP.replace(criterion="average"), "calibration": 0.9}, "is 'average'"),
        ({"env": TRIP.replace(criterion="average"), "grid": {"discount": [1]}}, "below 1"),
        ({"env": {"a": TRIP, "b": PROBE}}, "separate trainings"),
        ({"env": lambda seed: wq.mdps.deep_sea(2, seed=seed)}, "Only wq.sweep takes a function"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan_training(AGENT, **{"env": TRIP, "steps": 100} | changes)
