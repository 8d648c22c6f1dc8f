"""The engine changes a user's network only in ways that preserve its Q-values, and detects every edit."""

import numpy as np
import pytest
import torch as th
from helpers import NoiseEnv, get_parameter_vector
from torch import nn

from sb3_accelq import NesPAQL
from sb3_accelq.dqn.networks.q_network import ExtendedQNetwork
from sb3_accelq.dqn.policies import MlpPolicy


class AuxiliaryLayerNetwork(ExtendedQNetwork):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.auxiliary = nn.Linear(5, 3)


class SkipConnectionNetwork(AuxiliaryLayerNetwork):
    def forward(self, obs):
        return super().forward(obs) + self.auxiliary(obs) * self.scaling.unit


class SquashedNetwork(ExtendedQNetwork):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.q_net.append(nn.Tanh())


@pytest.mark.parametrize(
    ("network_class", "is_rescalable"),
    [(AuxiliaryLayerNetwork, True), (SkipConnectionNetwork, False), (SquashedNetwork, False)],
)
def test_rescaling_preserves_q_values(network_class, is_rescalable):
    class Policy(MlpPolicy):
        def make_q_net(self):
            return network_class(**self._update_features_extractor(self.net_args, None), **self._network_options)

    model = NesPAQL(Policy, NoiseEnv(), auto_scale=True, learning_starts=16, seed=0).learn(64)
    model.learning_rate, observations = 0.0, th.randn(20, 5)
    model.target_update_interval, unit = 10**6, model.q_net.scaling.unit.item()
    for normalizer in model.q_net.scaling.inputs:
        normalizer.update_statistics = lambda *_: None
    expected = [network(observations).detach() for network in (model.q_net, model.q_net_target)]
    model.replay_buffer.rewards *= 50
    model.train(64, 32)
    assert (model.q_net.scaling.unit.item() > 2 * unit) == is_rescalable
    for network, values in zip((model.q_net, model.q_net_target), expected, strict=True):
        th.testing.assert_close(network(observations), values, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("edit", [lambda weight: weight[:-1].zero_(), lambda weight: weight[:2].neg_()])
def test_partial_target_edit_clears_momentum(every_learner, edit):
    settings = {"learning_starts": 16, "target_update_interval": 10**6, "tau": 0.0, "safeguard": False}
    model = NesPAQL("MlpPolicy", NoiseEnv(), device=every_learner, seed=0, **settings).learn(32)
    model.sync_target()
    edit(model.q_net_target.q_net[0].weight.data)
    edited = get_parameter_vector(model.q_net_target)
    model.train(1, 8)
    model.sync_target()
    # Stale momentum history would extrapolate the edit.
    np.testing.assert_array_equal(get_parameter_vector(model.q_net_target), edited)
