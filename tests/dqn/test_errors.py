"""Errors for invalid arguments, non-finite values and divergence."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import LEARNERS, NoiseEnv, get_parameter_vector, with_dqn_defaults
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_accelq import CQL, HBPAQL, DivergenceError, FastDQN, NesPAQL


def test_signature_extends_dqn():
    actual, expected = (inspect.signature(algorithm).parameters.values() for algorithm in (FastDQN, DQN))
    assert [(each.name, each.default) for each in actual][: len(expected)] == [
        (each.name, each.default) for each in expected
    ]
    assert FastDQN("MlpPolicy", NoiseEnv(), 0.5, 77).buffer_size == 77
    with pytest.raises(TypeError, match="positional"):
        FastDQN("MlpPolicy", NoiseEnv(), 0.5, learning_rate=0.1)


@pytest.mark.parametrize(
    ("algorithm", "arguments", "message"),
    [
        (NesPAQL, {"beta1": 1}, r"beta1 must be a number in \[0, 1\)"),
        (NesPAQL, {"beta2": -0.1}, "beta2"),
        (NesPAQL, {"beta2": "0,2"}, "beta2"),
        (NesPAQL, {"beta_2": 0.1}, "Did you mean 'beta2'"),
        (NesPAQL, {"safeguard": "maybe"}, "safeguard"),
        (CQL, {"whitening": 2}, "whitening"),
        (CQL, {"beta2": 0.1}, "CQL has no argument 'beta2'"),
        (FastDQN, {"gamma": float("nan")}, "gamma"),
        (NesPAQL, {"advantage_learning": 1}, r"advantage_learning must be a number in \[0, 0.9\]"),
        (FastDQN, {"batch_size": 0.5}, "batch_size"),
        (FastDQN, {"learning_rate": -1}, "learning_rate"),
    ],
)
def test_constructor_and_load_reject_invalid_argument(algorithm, arguments, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        algorithm("MlpPolicy", NoiseEnv(), **arguments)
    algorithm("MlpPolicy", NoiseEnv()).save(tmp_path / "model")
    with pytest.raises((ValueError, TypeError), match=message):
        algorithm.load(tmp_path / "model", **arguments)


def test_incompatible_options_raise():
    for option, value in (("prioritized_replay", True), ("n_steps", 3)):
        with pytest.raises(ValueError, match=f"{option}.* needs the default replay buffer"):
            FastDQN("MlpPolicy", NoiseEnv(), replay_buffer_class=ReplayBuffer, **{option: value})


def test_numeric_strings_and_floats_parsed():
    canonical = {"beta2": 0.2, "buffer_size": 100_000, "learning_rate": 0.001, "safeguard": False, "train_freq": 2}
    unparsed = {"beta2": "2e-1", "buffer_size": 1e5, "learning_rate": "1e-3", "safeguard": "False", "train_freq": 2.0}
    expected, actual = (
        NesPAQL("MlpPolicy", NoiseEnv(), target_update_interval=20, seed=0, **kwargs).learn(2e2)
        for kwargs in (canonical, unparsed)
    )
    np.testing.assert_array_equal(get_parameter_vector(actual.policy), get_parameter_vector(expected.policy))


class NonFiniteEnv(NoiseEnv):
    def __init__(self, field, value, terminates):
        super().__init__()
        self.field, self.value, self.terminates, self.total_steps = field, value, terminates, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.total_steps += 1
        if self.total_steps != 90:
            return obs, reward, *rest
        obs, reward = (obs, self.value) if self.field == "reward" else (np.full_like(obs, self.value), reward)
        return obs, reward, self.terminates, False, {}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("field", ["reward", "observation"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("wrapper", [lambda env: env, VecNormalize])
def test_non_finite_transition_raises_before_storage(field, value, terminates, wrapper):
    model = NesPAQL("MlpPolicy", wrapper(DummyVecEnv([NoiseEnv, lambda: NonFiniteEnv(field, value, terminates)])))
    with pytest.raises(DivergenceError, match=f"Env 1 returned a non-finite {field} at step 180"):
        model.learn(400)
    assert np.isfinite(get_parameter_vector(model.policy)).all() and model.replay_buffer.size() == 89


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("network", ["q_net", "q_net_target"])
def test_non_finite_weights_raise(learner, network):
    model = FastDQN("MlpPolicy", NoiseEnv(), policy_kwargs=LEARNERS[learner]).learn(120)
    getattr(model, network).q_net[0].weight.data[0, 0] = th.nan
    for continue_training in (lambda: model.train(1), lambda: model.learn(8)):
        with pytest.raises(DivergenceError, match=r"non-finite.*Lower learning_rate"):
            continue_training()


def test_implausible_q_values_raise():
    settings = {"learning_rate": 0.01, "target_update_interval": 50, "train_freq": 1, "seed": 0}
    with pytest.raises(DivergenceError, match=r"mean \|Q\| is .* no more than 100\."):
        with_dqn_defaults(NesPAQL)("MlpPolicy", "Acrobot-v1", safeguard=False, beta1=0.7, beta2=0.7, **settings).learn(
            20_000
        )


def make_scaled_cartpole(observation_scale, reward_scale):
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward * reward_scale)
    return gym.wrappers.TransformObservation(
        env, lambda obs: obs * observation_scale, spaces.Box(-np.inf, np.inf, (4,))
    )


@pytest.mark.parametrize("algorithm", [FastDQN, NesPAQL, CQL, pytest.param(HBPAQL, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("make_env", "gamma"),
    [
        (lambda: gym.make("CartPole-v1"), 1.0),
        (lambda: gym.make("FrozenLake8x8-v1"), 1.0),
        (lambda: make_scaled_cartpole(1, 0), 0.99),
        (lambda: make_scaled_cartpole(1, 1e6), 0.99),
        (lambda: make_scaled_cartpole(1e4, 1e-3), 0.9),
    ],
)
@pytest.mark.subsample(3)
def test_stable_run_does_not_raise(algorithm, make_env, gamma):
    model = algorithm("MlpPolicy", make_vec_env(make_env), gamma=gamma, target_update_interval=200, seed=0).learn(3000)
    assert model.num_timesteps == 3000


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("gradient_steps", [1, 4])
@pytest.mark.parametrize("calls_train", [False, True])
def test_divergence_in_first_train_call_raises(learner, gradient_steps, calls_train):
    settings = {"learning_rate": 1e3, "gradient_steps": gradient_steps, "policy_kwargs": LEARNERS[learner], "seed": 0}
    model = FastDQN("MlpPolicy", "CartPole-v1", **settings).learn(100)
    with pytest.raises(DivergenceError, match=r"mean \|Q\|"):
        model.train(gradient_steps) if calls_train else model.learn(4, reset_num_timesteps=False)


def scale_last_layer(network):
    network.q_net[-1].weight.data *= 1e6


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("network", ["q_net", "q_net_target"])
@pytest.mark.parametrize("in_callback", [False, True])
def test_large_user_weights_do_not_raise(learner, network, in_callback):
    def edit_weights(*_):
        if model.num_timesteps == 200 and in_callback:
            scale_last_layer(getattr(model, network))
        return True

    settings = {"target_update_interval": 10**6, "learning_rate": 1e-3, "policy_kwargs": LEARNERS[learner], "seed": 0}
    model = FastDQN("MlpPolicy", make_scaled_cartpole(1, 1e-3), **settings)
    model.learn(196)
    if not in_callback:
        scale_last_layer(getattr(model, network))
    assert model.learn(600, edit_weights, reset_num_timesteps=False).num_timesteps >= 796
    assert getattr(model, network)(th.ones(1, 4)).abs().max() > 1e3


def test_small_edits_do_not_mask_divergence():
    def shrink_bias(*_):
        model.q_net.q_net[-1].bias.data *= 0.9999
        return True

    settings = {"learning_rate": 0.01, "target_update_interval": 50, "train_freq": 1, "seed": 0}
    model = with_dqn_defaults(NesPAQL)("MlpPolicy", "Acrobot-v1", safeguard=False, beta1=0.7, beta2=0.7, **settings)
    with pytest.raises(DivergenceError, match=r"mean \|Q\|"):
        model.learn(20_000, shrink_bias)
