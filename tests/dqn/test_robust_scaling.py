"""Quantile normalization, the value offset, the sinh link and lambda-returns, against naive implementations."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import MaskedNoiseEnv, NoiseEnv, get_parameter_vector
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_accelq import CQL, NesPAQL
from sb3_accelq.dqn import fast_dqn
from sb3_accelq.dqn.learners.eager import TorchLearner
from sb3_accelq.dqn.learners.fused.preprocessing import create_preprocessor
from sb3_accelq.dqn.losses.td import compute_td_loss
from sb3_accelq.dqn.networks.robust_normalization import QuantileNormalizer, RobustNormalizer
from sb3_accelq.replay import Batch

INPUTS = np.linspace(-1, 1, 200)


class SignEnv(gym.Env):
    """x is uniform in [-1, 1] and observed as `encode(x, step)`. The action `x > 0` pays `pay(True, x)`."""

    action_space = spaces.Discrete(2)

    def __init__(self, encode=lambda x, step: x, pay=lambda is_correct, x: is_correct, terminates=True):
        self.encode, self.pay, self.terminates, self.step_count = encode, pay, terminates, 0
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def sample_observation(self):
        self.x = self.np_random.uniform(-1, 1)
        return np.array([self.encode(self.x, self.step_count)], float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        self.step_count += 1
        reward = float(self.pay(action == (self.x > 0), self.x))
        return self.sample_observation(), reward, self.terminates, not self.terminates and self.step_count % 50 == 0, {}


def measure_accuracy(model, env):
    observations = np.array([[env.encode(x, -1)] for x in INPUTS], float)
    return (model.predict(observations, deterministic=True)[0] == (INPUTS > 0)).mean()


def pay_decades(is_correct, x):
    return -(10 ** (3 * abs(x))) * (2 - is_correct)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_quantile_normalizer_matches_formula_on_both_backends(dtype):
    rng, offset = np.random.default_rng(0), 0 if dtype is np.float32 else 1_700_000_000_000
    values = np.stack([offset + 900 * rng.normal(size=401), 10 ** rng.uniform(0, 9, 401)], 1).astype(dtype)
    values[0, 0] = offset + 1e15
    normalizer = QuantileNormalizer((2,))
    normalizer.update_statistics(values, 1.0)
    low, median, high = np.quantile(values.astype(float), [0.25, 0.5, 0.75], axis=0)
    knee, deviations = 6 * np.minimum(median - low, high - median), values - median
    quartile = np.where(deviations > 0, high - median, median - low)
    expected = 0.67 * np.sign(deviations) * np.log1p(abs(deviations) / knee) / np.log1p(quartile / knee)
    expected /= 1 + abs(expected) / 16
    preprocess = create_preprocessor(spaces.Box(-np.inf, np.inf, (2,)), True, {None: normalizer})
    np.testing.assert_allclose(normalizer(th.tensor(values)), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(preprocess(values), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.bounds
def test_quantile_normalizer_averages_median_arithmetically_and_deviations_geometrically():
    normalizer = QuantileNormalizer((1,))
    normalizer.update_statistics(np.array([[-9.0], [-1], [0], [2], [9]]), 1.0)
    normalizer.update_statistics(np.array([[-99.0], [6], [10], [28], [99]]), 0.5)
    assert normalizer.median.sum().item() == 5
    np.testing.assert_allclose(normalizer.deviations.ravel(), [(1 * 4) ** 0.5, (2 * 18) ** 0.5])


def test_normalizer_updates_do_not_split_train_calls(monkeypatch):
    model, step_counts = NesPAQL("AutoPolicy", "CartPole-v1", seed=0).learn(800), []
    sample_steps = model._trainer._sample_steps

    def record_step_count(*args):
        batch, count = sample_steps(*args)
        step_counts.append(count)
        return batch, count

    monkeypatch.setattr(model._trainer, "_sample_steps", record_step_count)
    model.learn(160, reset_num_timesteps=False)
    assert step_counts == [8] * 10


def test_quantile_normalizer_keeps_rare_flag_and_ignores_constant():
    values = np.zeros((100, 2), np.float32)
    values[:3, 0], values[:, 1] = 250, 7
    normalizer = QuantileNormalizer((2,))
    normalizer.update_statistics(values, 1.0)
    np.testing.assert_allclose(normalizer(th.tensor([[250.0, 9.0], [0.0, 7.0]])), [[0.643, 0], [0, 0]], atol=1e-3)


def test_quantile_normalizer_forgets_outlier_in_constant_feature():
    normalizer, values = QuantileNormalizer((1,)), np.zeros((100, 1))
    for update, value in enumerate([1e9] + [1.0] * 20):
        values[0] = value
        normalizer.update_statistics(values, 1 / (update + 1))
    assert normalizer(th.ones(1, 1)).item() > 0.01


@pytest.mark.parametrize(
    "encode",
    [
        lambda x, step: -1e12 if step % 150 == 75 else x,
        lambda x, step: -(10 ** (-5 * x)),
        lambda x, step: 1.7e15 + 1000 * x,
    ],
    ids=["outliers", "heavy tail", "microsecond timestamp"],
)
def test_disturbed_feature_is_learned(encode):
    assert measure_accuracy(NesPAQL("AutoPolicy", env := SignEnv(encode), seed=0).learn(2000), env) > 0.93


@pytest.mark.parametrize(("algorithm", "offset"), [(NesPAQL, -5000.0), (CQL, 1000.0)])
def test_reward_offset_changes_only_value_offset(algorithm, offset):
    env = SignEnv(pay=lambda is_correct, x: offset + is_correct, terminates=False)
    model = algorithm("AutoPolicy", env, gamma=0.9, seed=0).learn(3000)
    assert measure_accuracy(model, env) > 0.93
    assert model.predict_q_values(np.array([0.7])).max() == pytest.approx((offset + 1) / 0.1, abs=1.5)


def test_offset_applies_once_sparse_rewards_differ():
    env = SignEnv(pay=lambda is_correct, x: 1000 + is_correct * (env.step_count > 700), terminates=False)
    model = NesPAQL("AutoPolicy", env, exploration_final_eps=0.3, seed=0).learn(4000)
    assert measure_accuracy(model, env) > 0.9


def test_offset_of_100000_times_the_variation():
    env = SignEnv(pay=lambda is_correct, x: 1e5 + is_correct, terminates=False)
    assert measure_accuracy(NesPAQL("AutoPolicy", env, seed=0).learn(2500), env) > 0.9


def test_fit_tolerates_reward_offset_timestamp_and_outlier():
    rng, env = np.random.default_rng(0), SignEnv(encode=lambda x, step: 1.7e9 + x)
    inputs, actions = rng.uniform(-1, 1, 4001), rng.integers(2, size=4000)
    observations = 1.7e9 + inputs[:, None]
    observations[77] = 1e12
    model = NesPAQL("AutoPolicy", env, seed=0).fit(
        observations=observations[:-1],
        actions=actions,
        rewards=1000 + (actions == (inputs[:-1] > 0)),
        next_observations=observations[1:],
        terminated=np.zeros(4000, bool),
        n_updates=1500,
        progress_bar=False,
    )
    assert measure_accuracy(model, env) > 0.9


def test_terminal_state_does_not_start_an_offset():
    """Values of 0 must stay optimistic while every step costs the same, as in MountainCar."""
    normalizer, discounts = RobustNormalizer({}), np.float32(0.99 ** np.tile([1, 5, 5, 5], 32))
    rewards = np.float32(-(1 - discounts) / 0.01)
    for index in range(300):
        ended = discounts * (np.arange(128) != (0 if index == 5 else -1))
        normalizer.update_statistics(Batch(None, None, rewards, ended, None, None))
    assert normalizer.get_value_transform().offset == 0


def test_link_keeps_expected_values():
    env = SignEnv(pay=pay_decades, terminates=False)
    model = NesPAQL("AutoPolicy", env, gamma=0.5, exploration_final_eps=0.0, seed=0).learn(5000)
    assert model.learner.get_value_transform().link_scale
    mean_cost = 999 / (3 * np.log(10))  # of the correct action; with gamma = 0.5, also the discounted future cost
    values = model.predict_q_values(np.array([[-0.2], [0.9]])).max(1)
    np.testing.assert_allclose(values, [-(10**0.6) - mean_cost, -(10**2.7) - mean_cost], rtol=0.2)


@pytest.mark.parametrize(
    "create_env",
    [
        MaskedNoiseEnv,
        lambda: SignEnv(pay=pay_decades, terminates=False),
        lambda: SignEnv(pay=lambda a, x: 900 + a + x, terminates=False),
    ],
    ids=["masks", "link", "offset"],
)
def test_learners_agree_and_resume(every_learner, create_env, monkeypatch, tmp_path):
    def train():
        return NesPAQL("AutoPolicy", create_env(), learning_starts=100, device=every_learner, seed=0).learn(140)

    model = train()
    model.save(tmp_path / "model")
    observations = model.replay_buffer.observations[:20, 0]
    expected = model.q_net(th.tensor(observations, device=model.device)).detach().cpu()
    np.testing.assert_allclose(NesPAQL.load(tmp_path / "model").predict_q_values(observations), expected, 1e-4, 1e-4)
    monkeypatch.setattr(fast_dqn, "create_learner", lambda policy, _: TorchLearner(policy))
    np.testing.assert_allclose(get_parameter_vector(model.policy), get_parameter_vector(train().policy), atol=1e-3)


@pytest.mark.bounds
@pytest.mark.parametrize("convert", [np.asarray, th.tensor])
@pytest.mark.parametrize(("link_scale", "has_equal_steps"), [(0.0, False), (2.0, False), (0.0, True)])
def test_lambda_returns_match_forward_view(convert, link_scale, has_equal_steps):
    rng, length, count, trained = np.random.default_rng(0), 5, 3, 6
    q, next_q = rng.normal(size=(trained, 2)).astype(np.float32), rng.normal(size=(15, 2)).astype(np.float32)
    actions, rewards = rng.integers(2, size=(15, 1)), rng.normal(size=15).astype(np.float32)
    discounts, continues = np.float32(0.9 * (rng.random(15) < 0.9)), np.float32(rng.random((length, count)) < 0.8)
    continues[-1] = 0
    if has_equal_steps:
        rewards[:], discounts[:] = -1, 0.9

    def apply_link(value):
        return link_scale * np.sinh(value / link_scale) if link_scale else value

    def compute_return(row):
        value = min(apply_link(next_q[row].max()), 0) if link_scale else next_q[row].max()
        if continues.flat[row]:
            trace = 0.8 * (1 if has_equal_steps or actions[row + count, 0] == next_q[row].argmax() else 0.5)
            value = (1 - trace) * value + trace * compute_return(row + count)
        return rewards[row] + discounts[row] * value

    values, weights = (q, next_q, q, next_q), np.ones(trained, np.float32)
    arrays = *values, actions[:trained], rewards, discounts, weights, actions, continues
    errors, gradient, _ = compute_td_loss(
        *map(convert, arrays), np.array([0, 2]), 0.8, link_scale, 0.0, 0.0, 1.0, np.inf
    )
    taken = q[np.arange(trained), actions[:trained, 0]]
    expected = apply_link(taken) - [compute_return(row) for row in range(trained)]
    expected /= np.cosh(taken / link_scale) if link_scale else 1
    np.testing.assert_allclose(errors, expected, atol=1e-5)
    np.testing.assert_allclose(gradient.sum(1), expected / trained, atol=1e-5)


def test_custom_extractor_gets_raw_observations():
    class RecordingExtractor(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 5)

        def forward(self, observations):
            self.inputs = observations
            return observations

    kwargs = {"policy_kwargs": {"features_extractor_class": RecordingExtractor}, "learning_starts": 16}
    model, observation = NesPAQL("MlpPolicy", NoiseEnv(), **kwargs).learn(32), np.arange(5, dtype=np.float32)
    model.predict(observation, deterministic=True)
    np.testing.assert_array_equal(model.q_net.features_extractor.inputs[0], observation)


@pytest.mark.parametrize(("action_dtype", "best_reward"), [(np.float32, 0), (np.int64, 0), (np.float32, -5)])
def test_absolute_error_selects_link_only_for_regulation(action_dtype, best_reward):
    normalizer, rewards = RobustNormalizer({}), np.float32(best_reward - np.linspace(0, 1, 512))
    normalizer.update_statistics(Batch(None, np.zeros(512, action_dtype), rewards, np.full(512, 0.99), None, None))
    assert bool(normalizer.get_value_transform().link_scale) == (action_dtype is np.float32 and not best_reward)


def test_link_is_dropped_after_a_far_better_reward():
    """Its bootstrap is bounded by the warm-up's best return, so a later bonus could not propagate."""
    env = SignEnv(pay=lambda is_correct, x: 1e7 * is_correct if env.step_count > 600 else pay_decades(True, x))
    env.terminates = False
    model = NesPAQL("AutoPolicy", env, gamma=0.5, seed=0).learn(560)
    assert model.learner.get_value_transform().link_scale
    model.learn(1500, reset_num_timesteps=False)
    assert not model.learner.get_value_transform().link_scale
    assert model.predict_q_values(np.array([0.5])).max() > 1.2e7
