"""CQL's target update against plain NumPy."""

import numpy as np
import pytest
import torch as th
from helpers import LEARNERS, NoiseEnv, fix_sampled_batch, get_parameter_vector, sample_batch, with_dqn_defaults

from sb3_accelq import CQL


def train_without_sync(learner, whitening, **policy_kwargs):
    """Return a model before its first target update, and the batch that every update will sample."""
    policy_kwargs |= LEARNERS[learner]
    settings = {"tau": 0.3, "learning_rate": 0.01, "target_update_interval": 10**6, "seed": 0}
    model = with_dqn_defaults(CQL)(
        "MlpPolicy", NoiseEnv(), whitening=whitening, policy_kwargs=policy_kwargs, **settings
    ).learn(400)
    batch = sample_batch(model, 100)
    fix_sampled_batch(model, batch)
    return model, batch


def force_sync(model):
    model._trainer.steps_since_sync = 1
    model.sync_target()


def get_augmented_weights(layer):
    return np.column_stack([layer.weight.detach(), layer.bias.detach()]).astype(float)


@pytest.mark.parametrize("learner", LEARNERS)
def test_linear_unwhitened_matches_equation_4a(learner):
    model, batch = train_without_sync(learner, 0, net_arch=[])
    u, v = (
        get_augmented_weights(model.q_net_target.q_net[0]).ravel(),
        get_augmented_weights(model.q_net.q_net[0]).ravel(),
    )
    phis = [np.kron(np.eye(3)[a], np.append(x, 1)) for x, a in zip(batch.observations, batch.actions, strict=True)]
    for _ in range(2):
        u = u + 0.3 * np.mean([phi * (phi @ v) - u for phi in phis], axis=0)
        force_sync(model)
        np.testing.assert_allclose(get_augmented_weights(model.q_net_target.q_net[0]).ravel(), u, atol=1e-6)


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("whitening", [0.5, 1 - 1e-4])
def test_output_layer_projected_and_hidden_layers_averaged(learner, dueling, whitening):
    model, batch = train_without_sync(learner, whitening, net_arch=[9, 40], dueling=dueling)
    online, target = model.q_net.q_net, model.q_net_target.q_net

    def measure_q_weights(network):
        """Recover each Q-value's weights and bias by evaluating the head on the unit vectors."""
        outputs = network[4:](th.cat([th.eye(40), th.zeros(1, 40)])).detach().double().numpy()
        return np.vstack([outputs[:-1] - outputs[-1], outputs[-1]]).T

    features = np.column_stack([online[:4](th.tensor(batch.observations)).detach(), np.ones(100)])
    features /= np.linalg.norm(features, axis=1).max()
    expected, expected_hidden = (
        measure_q_weights(target),
        0.7 * get_parameter_vector(target[:4]) + 0.3 * get_parameter_vector(online[:4]),
    )
    for action, v in enumerate(measure_q_weights(online)):
        sigma = features[batch.actions == action].T @ features[batch.actions == action] / 100
        projected = np.linalg.solve(whitening * sigma + (1 - whitening) * np.eye(41), sigma @ v)
        expected[action] += 0.3 * (projected - expected[action])
    force_sync(model)
    np.testing.assert_allclose(measure_q_weights(target), expected, atol=1e-5)
    np.testing.assert_allclose(get_parameter_vector(target[:4]), expected_hidden, atol=1e-6)


def test_full_whitening_with_singular_covariance():
    model = with_dqn_defaults(CQL)("MlpPolicy", "FrozenLake-v1", whitening=1, target_update_interval=20, seed=0).learn(
        600
    )
    assert np.abs(get_parameter_vector(model.q_net_target)).max() < 2
