"""Resident memory over long runs."""

import ctypes
import gc

import ale_py  # noqa: F401 (registers Pong)
import gymnasium as gym
import numpy as np
import optuna
import psutil
import pytest
from helpers import NoiseEnv, with_dqn_defaults
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_accelq import NesPAQL

pytestmark = pytest.mark.slow
OPTIONS = {"prioritized_replay": True, "n_steps": 3, "seed": 0}


def get_resident_bytes():
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # excludes freed memory that malloc retains
    return psutil.Process().memory_info().rss


def test_pong_uses_at_most_7500_bytes_per_transition():
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
    model = with_dqn_defaults(NesPAQL)("CnnPolicy", env, learning_starts=10**9, **OPTIONS).learn(1000)
    before = get_resident_bytes()
    model.learn(30_000, reset_num_timesteps=False)
    bytes_per_transition = (get_resident_bytes() - before) / 30_000
    print(f"{bytes_per_transition:.0f} B per transition")
    assert bytes_per_transition <= 7500


class RandomImageEnv(gym.Env):
    """Generates distinct image observations far faster than an emulator."""

    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84, 1), np.uint8), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        image = np.zeros((84, 84, 1), np.uint8)
        image[0, :, 0] = self.np_random.integers(256, size=84)
        return image, 0.0, image[0, 0, 0] == 0, False, {}


def test_million_stacked_transitions_fill_and_train():
    env, before = VecFrameStack(make_vec_env(RandomImageEnv, 4), 4), get_resident_bytes()
    model = with_dqn_defaults(NesPAQL)("CnnPolicy", env, learning_starts=1_000_000, **OPTIONS).learn(1_002_000)
    bytes_per_transition = (get_resident_bytes() - before) / 1e6
    print(f"{bytes_per_transition:.0f} B per transition, the model included")
    assert model.replay_buffer.full and model._n_updates == 125 and bytes_per_transition <= 7500


def test_memory_is_constant_with_full_buffer():
    # Without a Monitor, which keeps every episode's return.
    image_env = DummyVecEnv([lambda: gym.wrappers.ReshapeObservation(gym.make("CartPole-v1"), (1, 4, 1))] * 4)
    env = VecFrameStack(image_env, 4)
    model = with_dqn_defaults(NesPAQL)("MlpPolicy", env, buffer_size=10_000, train_freq=8, **OPTIONS).learn(30_000)
    before = get_resident_bytes()
    model.learn(1_000_000, reset_num_timesteps=False)
    print(f"{get_resident_bytes() - before} B more")
    assert get_resident_bytes() - before < 1e6


def test_trials_leak_no_memory_or_descriptors(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Noise-v0", gym.envs.registration.EnvSpec("Noise-v0", NoiseEnv))
    settings = {"n_timesteps": 140, "n_evaluations": 1, "optimize_hyperparameters": True, "verbose": 0}
    manager = ExperimentManager(
        None, "nespaql", "Noise-v0", str(tmp_path), hyperparams={"learning_starts": 100}, **settings
    )
    manager.setup_experiment()
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(manager.objective, 40)
    before, descriptor_count = get_resident_bytes(), psutil.Process().num_fds()
    study.optimize(manager.objective, 200)
    print(f"{get_resident_bytes() - before} B more")
    assert get_resident_bytes() - before < 30e6 and psutil.Process().num_fds() == descriptor_count
