"""Small envs and functions that several test files use."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_accelq import CQL, HBPAQL, FastDQN, NesPAQL
from sb3_accelq.experiments.baseline_settings import get_baseline_settings
from sb3_accelq.replay import create_replay_adapter

ALGORITHMS = [FastDQN, HBPAQL, NesPAQL, CQL]
IMAGE = spaces.Box(0, 255, (2, 36, 36), np.uint8)
MIXED = spaces.Dict(b=spaces.Box(-1, 1, (2, 3)), a=spaces.Discrete(4), c=spaces.MultiDiscrete([2, 3]))


class CustomExtractor(FlattenExtractor):
    """Computes what the default extractor does, but sends the model to the torch learner."""


LEARNERS = {"FusedLearner": {}, "TorchLearner": {"features_extractor_class": CustomExtractor}}


class NoiseEnv(gym.Env):
    """Random observations from any space, and rewards that favour the first action."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = observation_space or spaces.Box(-1, 1, (5,))
        self.action_space = action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        reward = 2.0 * (action == self.action_space.start) + self.np_random.normal(0, 0.5)
        return self.observation_space.sample(), reward, self.np_random.random() < 0.05, self.steps == 12, {}


class MaskedNoiseEnv(NoiseEnv):
    def action_masks(self):
        return np.arange(3) != self.steps % 3


class CounterEnv(gym.Env):
    """Observes its step count and pays it. Episodes are truncated at `length`, or terminate at random."""

    action_space = spaces.Discrete(2)

    def __init__(self, width=1, length=13, termination_probability=0.0):
        self.observation_space = spaces.Box(0, 100, (width,))
        self.length, self.termination_probability = length, termination_probability

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        self.count += 1
        terminated = self.count < self.length and self.np_random.random() < self.termination_probability
        observation = np.full(self.observation_space.shape, self.count, np.float32)
        return observation, float(self.count), terminated, self.count == self.length, {}


def assert_consecutive_transitions(model):
    """Every stored transition of a `CounterEnv` adds 1 and pays the new count."""
    buffer, size = model.replay_buffer, model.replay_buffer.size()
    before, after = np.asarray(buffer.observations[:size]), np.asarray(buffer.next_observations[:size])
    assert size > 0
    np.testing.assert_allclose(after, before + 1, atol=1e-3)
    np.testing.assert_allclose(buffer.rewards[:size], after[..., 0], atol=1e-3)


def get_parameter_vector(network):
    return th.nn.utils.parameters_to_vector(network.parameters()).detach().cpu().numpy().astype(np.float64)


def with_dqn_defaults(algorithm):
    """The class with DQN's defaults and the paper's sync, in place of its own defaults."""

    def build(policy, env, **kwargs):
        settings = get_baseline_settings(algorithm.__name__) | kwargs
        settings["policy_kwargs"] = {"dueling": False, "layer_norm": False} | kwargs.get("policy_kwargs", {})
        return algorithm(policy, env, **settings)

    return build


def sample_batch(model, size, importance_exponent=None):
    return create_replay_adapter(model.replay_buffer, model._run_state.rng, model.get_vec_normalize_env()).sample_batch(
        size, importance_exponent
    )


def fix_sampled_batch(model, batch):
    model.replay_buffer.sample_batch = lambda *_: batch


def assert_matches_dqn(learner, policy="MlpPolicy", space=None, device="cpu", **kwargs):
    kwargs |= {"seed": 0, "learning_rate": 1e-3, "learning_starts": 10**6, "buffer_size": 300, "device": device}
    dqn = DQN(policy, NoiseEnv(space), **copy.deepcopy(kwargs)).learn(200)
    model_under_test = FastDQN(policy, NoiseEnv(space), **kwargs)
    assert type(model_under_test.learner).__name__ == learner
    start = get_parameter_vector(model_under_test.q_net)
    np.testing.assert_array_equal(start, get_parameter_vector(dqn.q_net))
    model_under_test.replay_buffer = dqn.replay_buffer
    for model in (dqn, model_under_test):
        np.random.seed(1)
        for _ in range(3):
            model.train(7, model.batch_size)
            model.target_update_interval = 1
            model._on_step()
    moved = np.linalg.norm(get_parameter_vector(dqn.q_net) - start)
    assert moved > 0.01
    assert np.linalg.norm(get_parameter_vector(model_under_test.q_net) - get_parameter_vector(dqn.q_net)) < 2e-3 * moved
    assert (
        np.linalg.norm(get_parameter_vector(model_under_test.q_net_target) - get_parameter_vector(dqn.q_net_target))
        < 2e-3 * moved
    )
    assert model_under_test.logger.name_to_value["train/loss"] == pytest.approx(
        dqn.logger.name_to_value["train/loss"], rel=1e-3
    )
