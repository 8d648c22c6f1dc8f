import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import sparse

from sb3_accelq.envs import register_envs

register_envs()
NAMES = ("ThetaTwoTheta", "Star", "FiniteMDP", "LQR", "LQR_2_1", "LQR_6_2", "Warehouse")
IDS = [f"AccelQ/{name}-v0" for name in NAMES]


@pytest.mark.filterwarnings("ignore:.*(Box|symmetric)")
@pytest.mark.parametrize("env_id", IDS)
def test_env_passes_checkers_and_has_time_limit(env_id):
    from stable_baselines3.common.env_checker import check_env as check_sb3_env

    env = gym.make(env_id)
    check_env(env.unwrapped)
    check_sb3_env(env)
    assert env.spec.max_episode_steps >= 1


def test_register_envs_is_idempotent_and_lazy():
    code = (
        "import sys; from sb3_accelq.envs import register_envs; register_envs(); register_envs();"
        "assert not {'numba', 'scipy', 'torch'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code]).returncode == 0


def test_finite_mdp_transition_frequencies():
    transitions = sparse.coo_matrix([[0.2, 0.5], [0, 1]])
    env = gym.make("AccelQ/FiniteMDP-v0", transitions=transitions, rewards=[[3], [0]])
    env.reset(seed=0)
    counts = np.zeros(3)
    for _ in range(3000):
        env.reset()
        state, reward, terminated, _, _ = env.step(0)
        counts[2 if terminated else state] += 1
        assert reward == 3
    assert counts / 3000 == pytest.approx([0.2, 0.5, 0.3], abs=0.03)


def test_lqr_step_matches_closed_form():
    env = gym.make("AccelQ/LQR-v0", A=2, B=3, Q=4, R=5, N=1)
    (x,), _ = env.reset(seed=0)
    (next_x,), reward, *_ = env.step(np.array([0.5], np.float32))
    assert next_x == pytest.approx(2 * x + 1.5)
    assert reward == pytest.approx(-(4 * x**2 + 1.25 + x))


@pytest.mark.parametrize("task_seed", [0, 7])
@pytest.mark.parametrize("task", ["2_1", "6_2"])
def test_spring_chain_matches_dm_control(task, task_seed):
    suite = pytest.importorskip("dm_control.suite")
    reference = suite.load("lqr", f"lqr_{task}", task_kwargs={"random": task_seed})
    env = gym.make(f"AccelQ/LQR_{task}-v0", task_seed=task_seed).unwrapped
    env.reset(seed=0)
    env.state = np.concatenate(list(reference.reset().observation.values()))
    for action in np.random.default_rng(0).normal(size=(200, *env.action_space.shape)):
        expected = reference.step(action)
        state, reward, *_ = env.step(action)
        np.testing.assert_allclose(state, np.concatenate(list(expected.observation.values())), atol=1e-9)
        assert reward == pytest.approx(expected.reward, abs=1e-9)


def test_create_stepper_supports_zoo_time_limit():
    import rl_zoo3  # noqa: F401 (replaces TimeLimit)

    from sb3_accelq import tabular
    from sb3_accelq.envs import stepper

    for wrapper_class in (gym.wrappers.TimeLimit, stepper.TimeLimit):
        env = wrapper_class(gym.make("FrozenLake-v1").unwrapped, 7)
        assert isinstance(stepper.create_stepper(env), stepper.CompiledStepper) and stepper.get_time_limit(env) == 7
        assert tabular.MDP.from_env(env).n_states == 16
