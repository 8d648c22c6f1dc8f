import gymnasium as gym
import numpy as np
import pytest

from sb3_accelq import tabular
from sb3_accelq.envs.finite import FiniteMDPEnv
from sb3_accelq.tabular.model_free import METHODS


@pytest.mark.parametrize("method", METHODS)
def test_learn_solves_corridor(method):
    step_discount = 0.9 * 0.8 / (1 - 0.9 * 0.2)
    solution = tabular.learn("AccelQ/FiniteMDP-v0", 0.9, method, total_timesteps=60_000, seed=0)
    assert solution.policy.tolist() == [1] * 6 and not solution.converged
    assert solution.values == pytest.approx(step_discount ** np.arange(6)[::-1], abs=0.06)


@pytest.mark.parametrize(("method", "expected"), [("plain", [0.5, 0.875, 1.15625]), ("speedy", [1, 1.25, 17 / 12])])
def test_first_updates_match_closed_form(method, expected):
    tables, env = [], FiniteMDPEnv([[[1]]], [[1]])
    tabular.learn(env, 0.5, method, 0.5, total_timesteps=3, batch_size=1, reuse=False, callback=tables.append)
    assert np.ravel(tables) == pytest.approx(expected)


def test_truncation_is_not_termination():
    env = gym.wrappers.TimeLimit(FiniteMDPEnv([[[1]]], [[1]]), 2)
    assert tabular.learn(env, 0.9, total_timesteps=100).q.item() == pytest.approx(10, abs=1e-5)


def test_double_q_removes_maximization_bias():
    def learn_start_value(method, seed):
        transitions = np.zeros((2, 10, 2))
        transitions[0, :, 1] = 1
        noise = np.random.default_rng(seed)
        env = gym.wrappers.TransformReward(FiniteMDPEnv(transitions, np.zeros((2, 10))), lambda _: noise.normal())
        return tabular.learn(env, 0.9, method, total_timesteps=400, batch_size=100, epsilon=1, seed=seed).q[0].mean()

    plain, double = (np.mean([learn_start_value(method, seed) for seed in range(10)]) for method in ("plain", "double"))
    assert plain > 0.2 and abs(double) < 0.15


def test_python_stepper_matches_compiled():
    envs = gym.make("FrozenLake-v1"), gym.Wrapper(gym.make("FrozenLake-v1"))
    compiled, interpreted = (tabular.learn(env, total_timesteps=4000, seed=1).q for env in envs)
    assert compiled.any()
    np.testing.assert_array_equal(compiled, interpreted)


def test_learn_rejects_box_observations():
    with pytest.raises(ValueError, match="observation space must be Discrete"):
        tabular.learn("CartPole-v1")
