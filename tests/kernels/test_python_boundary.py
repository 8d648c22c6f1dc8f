"""What the kernels accept from Python and return to it."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import NoiseEnv
from numba import types
from torch import nn

from sb3_accelq import FastDQN
from sb3_accelq.kernels import grid_convolution


def test_forward_rejects_wrong_feature_count():
    model = FastDQN("MlpPolicy", NoiseEnv(spaces.Box(-1, 1, (5,))), buffer_size=10, device="cpu")
    for network in (model.q_net, model.q_net_target):
        network.q_net[0] = nn.Linear(7, 64)
    model.policy.optimizer = model.policy.optimizer_class(model.q_net.parameters())
    with pytest.raises(ValueError, match="Expected 7 features per observation, got 5"):
        model.predict(np.zeros(5, np.float32), deterministic=True)


def test_grid_forward_returns_single_array():
    """Numba turns a KeyboardInterrupt into a SystemError while it boxes a tuple of arrays."""
    model = FastDQN("AutoPolicy", NoiseEnv(spaces.Box(-1, 1, (9, 9, 6))), buffer_size=10, device="cpu")
    model.predict(np.zeros((9, 9, 6), np.float32), deterministic=True)
    assert {type(signature.return_type) for signature in grid_convolution.forward.nopython_signatures} == {types.Array}
