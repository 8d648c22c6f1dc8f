"""Continuous actions: the spline operations against SciPy, and learning, prediction and export on every learner."""

import io

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv
from scipy.interpolate import BSpline

from sb3_accelq import CQL, FastDQN, NesPAQL
from sb3_accelq.dqn import splines
from sb3_accelq.dqn.array_ops import array_function, find_greedy, gather_mean, scatter_gradient

KNOTS, OFFSETS = np.arange(-2.0, 6), np.array([0, 5, 10, 15])
BOX = spaces.Box(np.float32([0, -3]), np.float32([100, -1]))


class TrackingEnv(NoiseEnv):
    """The best action's first dimension is `50 + 30 * x`, and its second is -2.3."""

    def __init__(self, reward_offset=0.0):
        super().__init__(spaces.Box(-1, 1, (1,)), BOX)
        self.reward_offset = reward_offset

    def reset(self, **kwargs):
        self.x, info = super().reset(**kwargs)
        return self.x, info

    def step(self, action):
        assert self.action_space.contains(action), action
        cost = ((float(action[0]) - 50 - 30 * float(self.x[0])) / 50) ** 2 + (float(action[1]) + 2.3) ** 2
        return self.x, self.reward_offset - cost, True, False, {}


@array_function
def apply_operations(values, positions, gradient, offsets):
    greedy = find_greedy(values, offsets, positions)
    return gather_mean(values, positions), greedy, scatter_gradient(gradient, positions, values)


@pytest.mark.bounds
@pytest.mark.parametrize("convert", [np.asarray, th.tensor])
def test_operations_match_scipy(convert):
    rng = np.random.default_rng(0)
    values, gradient = rng.normal(size=(200, 16)).astype(np.float32), rng.normal(size=200).astype(np.float32)
    values[:60] = values[:60].round()  # flat, linear and tied segments
    local = rng.uniform(-0.5, 3.5, (200, 3)).clip(0, 3).astype(np.float32)
    arguments = values, (local + OFFSETS[:-1]).astype(np.float32), gradient
    means, greedy, grad_values = map(np.asarray, apply_operations(*map(convert, arguments), OFFSETS))

    def get_basis(positions):
        return BSpline.design_matrix(positions.ravel().astype(float), KNOTS, 2).toarray().reshape(*positions.shape, 5)

    points, basis = values[:, :15].reshape(200, 3, 5), get_basis(local)
    np.testing.assert_allclose(means, (points * basis).sum(2).mean(1), atol=1e-5)
    np.testing.assert_allclose(grad_values[:, :15], basis.reshape(200, 15) * gradient[:, None] / 3, atol=1e-5)
    assert not grad_values[:, 15].any()
    expected_maxima = (points @ get_basis(np.linspace(0, 3, 3001)).T).max(2)
    np.testing.assert_allclose((points * get_basis(greedy - OFFSETS[:-1])).sum(2), expected_maxima, atol=1e-5)
    expected_levels = (points @ get_basis(np.linspace(0, 3, 5)).T).reshape(200, 15)
    np.testing.assert_allclose(splines.evaluate_levels(values[:, :15]), expected_levels, atol=1e-5)


@pytest.mark.parametrize(("algorithm", "reward_offset"), [(NesPAQL, 1e4), pytest.param(CQL, 0, marks=pytest.mark.slow)])
def test_learns_interior_optimum_and_exports_it(algorithm, reward_offset):
    model = algorithm("MlpPolicy", TrackingEnv(reward_offset), seed=0, learning_rate=lambda remaining: 0.02 * remaining)
    observations = np.linspace(-0.8, 0.8, 9, dtype=np.float32)[:, None]
    actions = model.learn(2000).predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(actions[:, 0], 50 + 30 * observations[:, 0], atol=5)
    np.testing.assert_allclose(actions[:, 1], -2.3, atol=0.1)
    np.testing.assert_allclose(model.policy.predict(observations)[0], actions, atol=1e-2)
    if reward_offset:
        model.export(file := io.BytesIO())
        exported = onnxruntime.InferenceSession(file.getvalue()).run(["action", "q"], {"obs": observations})
        np.testing.assert_allclose(exported[0], actions, atol=1e-2)
        np.testing.assert_allclose(exported[1], model.learner.compute_q_values(observations), atol=1e-2)
        q_values = model.predict_q_values(np.zeros(1, np.float32))[:5]
        np.testing.assert_allclose((q_values - q_values[2]) / 2, -(np.linspace(-1, 1, 5) ** 2), atol=0.15)


def test_gradient_matches_autograd(every_learner):
    settings = {"train_freq": 1, "max_grad_norm": 1e9, "learning_rate": 0, "seed": 0, "device": every_learner}
    model = FastDQN("MlpPolicy", TrackingEnv(), **settings).learn(1)
    buffer = model.replay_buffer
    positions = (buffer.actions[0, 0] - BOX.low) / (BOX.high - BOX.low) * 3
    basis = th.tensor(BSpline.design_matrix(positions.astype(float), KNOTS, 2).toarray(), device=model.device)
    q_value = (model.q_net(th.tensor(buffer.observations[0], device=model.device)) * basis.ravel()).sum() / 2
    loss = th.nn.functional.smooth_l1_loss(q_value, q_value.new_tensor(buffer.rewards[0, 0]))
    expected = th.autograd.grad(loss, list(model.q_net.parameters()))
    model.train(5, 4)
    for parameter, gradient in zip(model.q_net.parameters(), expected, strict=True):
        th.testing.assert_close(parameter.grad, gradient, rtol=1e-3, atol=1e-6)


def test_action_bins_per_dimension():
    model = NesPAQL("MlpPolicy", TrackingEnv(), action_bins=[5, 2], seed=0).learn(200)
    assert [set(column) for column in model.replay_buffer.actions[:200, 0].T] == [{0, 25, 50, 75, 100}, {-3, -1}]
    model.save(file := io.BytesIO())
    assert NesPAQL.load(file).predict_q_values(np.zeros(1)).shape == (10,)
    with pytest.raises(ValueError, match="action_bins has 3 entries"):
        NesPAQL("MlpPolicy", TrackingEnv(), action_bins=[5, 2, 2])


def test_masks_require_action_bins():
    with pytest.raises(ValueError, match="pass action_bins"):
        FastDQN("MlpPolicy", TrackingEnv()).predict(np.zeros(1), action_masks=np.ones(6, bool))
