"""Helpers for the tests in zoo/, and the envs, wrappers and callbacks that their configs name."""

import os
import pickle
import signal
from collections import defaultdict
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import rl_zoo3
import yaml
from stable_baselines3.common.callbacks import BaseCallback

CARTPOLE, FIRST_RUN, RECORDER = (
    "--env CartPole-v1 -f logs",
    "logs/nespaql/CartPole-v1_1",
    "zoo_helpers.RecordingCallback",
)
# 600 steps of version 0.4.0's CartPole hyperparameters, with net_arch=[8] and one evaluation, at step 400.
RUN_0_4_0 = Path(__file__).parent / "zoo" / "run_of_0_4_0"


def load_model(algo="nespaql", env="CartPole-v1", run=1):
    return rl_zoo3.ALGOS[algo].load(f"logs/{algo}/{env}_{run}/{env}.zip")


def load_config(env="CartPole-v1", run=1):
    return dict(yaml.unsafe_load(Path(f"logs/nespaql/{env}_{run}/{env}/config.yml").read_text()))


def load_observation_count(path):
    """The number of observations in a saved VecNormalize's statistics."""
    return pickle.loads(Path(path).read_bytes()).obs_rms.count


class RecordingCallback(BaseCallback):
    records: ClassVar = defaultdict(list)

    def _on_training_start(self):
        self.records["model"].append(self.model)
        self.records["callbacks"].append(self.locals["callback"].callbacks)

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.records["exploration"].append(self.model.exploration_rate)
        self.records["learning_rate"].append(self.model.lr_schedule(self.model._current_progress_remaining))


class TerminateAtStep399(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 399:
            signal.raise_signal(signal.SIGTERM)
        return True


class CountingEnv(gym.Env):
    """A reward of 1 for each step. An episode ends only at `terminal_step`."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, terminal_step=None, max_steps=None):
        self.terminal_step, self.max_steps = terminal_step, max_steps

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        return (
            np.zeros(1, np.float32),
            1.0,
            self.step_count == self.terminal_step,
            self.step_count == self.max_steps,
            {},
        )


class DropInfo(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {}


class FailAtStep20(BaseCallback):
    """Calls `FailAtStep20.fail(model)` at step 20."""

    fail = None

    def _on_step(self):
        if self.num_timesteps == 20:
            FailAtStep20.fail(self.model)
        return True


class StartMarkerCallback(BaseCallback):
    def _on_training_start(self):
        Path(f"started_{os.getpid()}").touch()

    def _on_step(self):
        return True
