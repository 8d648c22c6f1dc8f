"""The suite's tasks: interface, units and score normalization."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from scipy.linalg import solve_discrete_are
from scipy.stats import sem

from sb3_accelq.envs import suite
from sb3_accelq.envs.suite.evaluation import evaluate_returns
from sb3_accelq.envs.suite.heuristics import HEURISTICS
from sb3_accelq.envs.work import maintenance

THRESHOLDS = {"CartPole": "CartPole-v1", "Acrobot": "Acrobot-v1", "Taxi": "Taxi-v4", "FrozenLake": "FrozenLake-v1"}
THRESHOLDS |= {"MountainCar": "MountainCar-v0", "LunarLander": "LunarLander-v3"}


@pytest.fixture(params=suite.TASKS)
def task(request):
    pytest.importorskip(suite.TASKS[request.param].package)
    return suite.TASKS[request.param]


def collect_rollout(env, steps=40):
    """Return the observations and rewards of a fixed action sequence, which may include illegal actions."""
    observations, rewards = [env.reset(seed=3)[0]], []
    for action in np.random.default_rng(0).integers(env.action_space.n, size=steps):
        obs, reward, terminated, truncated, _ = env.step(action)
        observations += [obs, env.reset()[0]] if terminated or truncated else [obs]
        rewards.append(reward)
    assert all(obs in env.observation_space for obs in observations)
    return [obs if isinstance(obs, dict) else {"": obs} for obs in observations], np.array(rewards)


def test_splits_are_fixed():
    assert " ".join(suite.TUNING) == (
        "CartPole Acrobot Blackjack DoorKey Breakout Maintenance Inventory Queues Pendulum Taxi HigherLower LavaGap "
        "SpaceInvaders FrozenLake Heating Battery DoubleIntegrator MountainCar"
    )
    assert " ".join(suite.TEST) == (
        "LunarLander CliffWalking NoisyCatch Umbrella CountRecall Bandit MineSweeper EmptyRoom GoToObject PuddleWorld "
        "Fishery Autoscaler"
    )
    assert " ".join(suite.SPLITS["memory-test"]) == "NoisyCartPole PositionOnlyPendulum HiddenCountRecall Memory"
    assert [task.name for task in suite.select_tasks(["Bandit", "tuning", "Queues"])] == ["Bandit", *suite.TUNING]


def test_units_apply_affine_transform(task):
    observations, rewards = collect_rollout(task.make())
    for units, factor in (("small-rewards", 1e-3), ("large-rewards", 1e3)):
        unscaled_obs, scaled = collect_rollout(task.make(units))
        np.testing.assert_equal(unscaled_obs, observations)
        np.testing.assert_allclose(scaled, factor * rewards, rtol=1e-6)
        random_score = task.reference_return / task.random_return if task.uses_cost_ratio else 0
        assert task.score(factor * task.random_return, units) == pytest.approx(random_score, abs=1e-9)
        assert task.score(gym.spec(task.get_env_id(units)).reward_threshold, units) == pytest.approx(1)
    shifted, unshifted_rewards = collect_rollout(task.make("shifted-observations"))
    np.testing.assert_equal(unshifted_rewards, rewards)
    for key in observations[0]:
        plain, actual = (np.array([obs[key] for obs in run]) for run in (observations, shifted))
        np.testing.assert_allclose(actual, 100 * plain + 300 if plain.dtype.kind == "f" else plain, rtol=1e-6)


def test_reward_offset_applies_only_without_terminal_states(task):
    if not task.is_continuing:
        assert task.get_env_id("reward-offset") == task.get_env_id()
        return
    env, offset_env = task.make(), task.make("reward-offset")
    env.reset(seed=0), offset_env.reset(seed=0)
    returns = np.zeros(2)
    for step, action in enumerate(np.random.default_rng(0).integers(env.action_space.n, size=task.time_limit), 1):
        (_, reward, terminated, truncated, _), offset_reward = env.step(action), offset_env.step(action)[1]
        assert offset_reward == float(reward) + 1000 and not terminated and truncated == (step == task.time_limit)
        returns += reward, offset_reward
    assert task.score(returns[1], "reward-offset") == pytest.approx(task.score(returns[0]))
    assert task.score(offset_env.spec.reward_threshold, "reward-offset") == pytest.approx(1)


@pytest.mark.parametrize(("name", "key"), [("Fishery", None), ("Queues", "lengths")])
def test_outliers_replace_one_component_in_1000_observations(name, key):
    runs = []
    for units in ("plain", "outliers"):
        env = suite.TASKS[name].make(units, max_episode_steps=-1, disable_env_checker=True)
        env.reset(seed=0)
        observations = [env.step(step % 2)[0] for step in range(8000)]
        runs.append(np.array([obs[key] if key else obs for obs in observations]))
    changed = runs[0] != runs[1]
    assert 3 <= changed.sum() <= 16 and changed.sum(1).max() == 1 and set(runs[1][changed]) == {1e9}


def test_unbounded_cost_scores_as_ratio():
    np.testing.assert_allclose(suite.TASKS["CliffWalking"].score(np.array([-13, -26, -1300])), [1, 0.5, 0.01])


def test_double_integrator_reference_matches_clipped_optimal_gain():
    task, plant = suite.TASKS["DoubleIntegrator"], gym.make("AccelQ/LQR-v0").unwrapped
    assert [task.make().get_wrapper_attr("action")(level)[0] for level in range(9)] == list(range(-4, 5))
    A, B, values = plant.A, plant.B, solve_discrete_are(plant.A, plant.B, plant.Q, plant.R)
    gain = np.linalg.solve(plant.R + B.T @ values @ B, B.T @ values @ A)
    states, returns = np.random.default_rng(0).normal(size=(2, 20_000)), 0
    for _ in range(task.time_limit):
        forces = np.clip(-gain @ states, -4, 4)
        returns -= (states**2).sum(0) + forces[0] ** 2
        states = A @ states + B @ forces
    assert task.score(returns.mean()) == pytest.approx(1, abs=0.03)


def assert_normalized_scores(task, n_episodes, seed):
    measured = {task.random_return: evaluate_returns(task, None, n_episodes, seed)}
    if task.name in HEURISTICS:
        measured[task.reference_return] = evaluate_returns(task, HEURISTICS[task.name], n_episodes, seed)
    elif task.name in suite.MEMORY:
        assert measured[task.random_return].max() <= task.reference_return == 1
    elif task.name != "DoubleIntegrator":
        assert task.reference_return == gym.spec(THRESHOLDS[task.name]).reward_threshold
    for expected, returns in measured.items():
        scale = abs(expected) if task.uses_cost_ratio else task.reference_return - task.random_return
        assert returns.mean() == pytest.approx(expected, abs=4 * sem(returns) + scale / n_episodes)


def test_score_normalization_small_sample(task):
    assert_normalized_scores(task, max(task.n_eval_episodes // 2, 2), seed=1)


@pytest.mark.slow
def test_score_normalization_large_sample(task):
    assert_normalized_scores(task, 50 * task.n_eval_episodes, seed=2)


def test_maintenance_reference_matches_dynamic_programming():
    task, probabilities = suite.TASKS["Maintenance"], np.array(maintenance.BREAKDOWN_PROBABILITIES)
    values = np.zeros(10)
    for _ in range(task.time_limit):
        survived = 100 + 0.7 * values + 0.3 * np.append(values[1:], values[-1])
        values = np.maximum((1 - probabilities) * survived + probabilities * (values[0] - 10_000), values[0] - 300)
    assert task.score(values.mean()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("name", "noop"), [("Queues", 4), ("Battery", 0)])
def test_illegal_action_is_noop(name, noop):
    env, reference_env = (suite.TASKS[name].make("large-rewards") for _ in range(2))
    env.reset(seed=0), reference_env.reset(seed=0)
    legal = []
    for action in np.random.default_rng(0).integers(env.action_space.n, size=150):
        legal.append(env.get_wrapper_attr("action_masks")()[action])
        np.testing.assert_equal(env.step(action), reference_env.step(action if legal[-1] else noop))
    assert 3 < legal.count(False) < 75


def test_taxi_mask_matches_gymnasium():
    env = suite.TASKS["Taxi"].make()
    env.reset(seed=0)
    for action in [0, 2, 2, 1, 3, 3, 3, 1, 1]:
        np.testing.assert_equal(env.step(action)[4]["action_mask"], env.get_wrapper_attr("action_masks")())


def test_gamble_reward_distribution():
    env = gym.make("AccelQ/Gamble-v0")
    env.reset(seed=0)
    assert env.step(0)[1:3] == (0, True)
    payouts = [env.unwrapped.step(1)[1] for _ in range(20_000)]
    assert set(payouts) == {1, -1000} and payouts.count(-1000) == pytest.approx(200, abs=45)


def test_missing_package_raises_value_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "popgym", None)
    with pytest.raises(ValueError, match=r"HigherLower requires the package popgym: pip install 'sb3_accelq\[suite\]'"):
        suite.TASKS["HigherLower"].make()


def test_cli_import_skips_optional_packages():
    modules = {"minigrid", "minatar", "popgym", "bsuite", "Box2D", "torch"}
    code = f"import sys, sb3_accelq.cli; print(*{modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
