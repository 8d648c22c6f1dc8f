"""Coupled Q-learning's slow update (Carvalho, Melo and Santos, eq. 4a), extended to deep networks."""

from dataclasses import dataclass

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.networks.q_network import find_head, find_output_layer, get_action_encoder
from sb3_accelq.dqn.networks.value_heads import ValueHead
from sb3_accelq.dqn.sync.projection import project_weights, update_covariances
from sb3_accelq.dqn.sync.rule import Rule, TargetUpdateContext

COVARIANCE_BATCH_SIZE = 256
COVARIANCE_DECAY = 0.9
MAX_COVARIANCE_ENTRIES = 2**28  # 2 GB


@dataclass
class CoupledUpdate(Rule):
    """Projects the online last layer into the target network, and Polyak-averages the other layers.

    Its state is the covariance of the last layer's inputs, of shape (n_values, n_features + 1, n_features + 1).

    :param tau: step size
    :param whitening: 0 is the paper's update, and 1 removes its bias
    """

    tau: float
    whitening: float
    saved_as = "coupled"

    def validate_policy(self, policy: DQNPolicy) -> None:
        """See `Rule.validate_policy`."""
        layer, head = _get_output_layer(policy.q_net), find_head(policy.q_net, get_action_encoder(policy))
        n_values, width = head.action_encoder.n_values, layer.in_features + 1
        if layer.out_features != head.output_size:
            raise ValueError(f"CQL needs one output per action: expected {head.output_size}, got {layer.out_features}")
        if n_values * width**2 > MAX_COVARIANCE_ENTRIES:
            raise ValueError(
                f"CQL keeps a {width} x {width} covariance for each of {n_values} actions, "
                "which is more than 2 GB. End net_arch with a narrower layer."
            )
        outputs = th.linspace(-2.0, 3.0, head.output_size, dtype=th.float64)[None]
        q_values = head.decode(outputs)
        encoded = th.tensor(head.encode_weights(q_values.T.numpy()).T)
        if encoded.shape != outputs.shape or not th.allclose(head.decode(-2 * encoded), -2 * q_values):
            raise ValueError(f"CQL needs a linear head whose encode_weights inverts decode, got {type(head).__name__}")

    def update(self, learner: Learner, state: np.ndarray | None, context: TargetUpdateContext) -> np.ndarray:
        """See `Rule.update`."""
        online, target = _get_output_layer(learner.policy.q_net), _get_output_layer(learner.policy.q_net_target)
        covariances, head = self._update_covariances(state, learner, online, context), learner.network_head
        weights = _decode_weights(target, head)
        for covariance, online_row, row in zip(covariances, _decode_weights(online, head), weights, strict=True):
            row += self.tau * (project_weights(covariance, online_row, self.whitening) - row)
        learner.polyak(self.tau)
        weights = head.encode_weights(weights)
        target.weight.detach().copy_(th.from_numpy(weights[:, :-1]))
        target.bias.detach().copy_(th.from_numpy(weights[:, -1]))
        return covariances

    def _update_covariances(
        self, state: np.ndarray | None, learner: Learner, layer: nn.Linear, context: TargetUpdateContext
    ) -> np.ndarray:
        batch = context.sample_batch(COVARIANCE_BATCH_SIZE)
        features = np.ones((len(batch.actions), layer.in_features + 1))
        features[:, :-1] = learner.compute_head_inputs(batch.observations, layer)
        if any(p is not layer.weight and p is not layer.bias for p in learner.parameters):
            features *= np.einsum("ij,ij->i", features, features).max() ** -0.5  # learned features have no fixed scale
        # Averaging matters only where the covariance is inverted, so whitening=0 uses this batch alone.
        decay = 0.0 if state is None else COVARIANCE_DECAY * self.whitening
        if state is None:
            state = np.zeros((learner.action_encoder.n_values, features.shape[1], features.shape[1]))
        update_covariances(state, features, learner.action_encoder.list_value_indices(batch.actions), decay)
        return state


def _get_output_layer(network: nn.Module) -> nn.Linear:
    if (layer := find_output_layer(network)) is None or layer.bias is None:
        raise ValueError("CQL needs a Q-network that ends in a linear layer with a bias")
    return layer


def _decode_weights(layer: nn.Linear, head: ValueHead) -> np.ndarray:
    """Return the weights and the bias of each Q-value, of shape (n_values, n_features + 1)."""
    weights = th.cat([layer.weight, layer.bias[:, None]], dim=1).detach().cpu().double()
    return np.ascontiguousarray(head.decode(weights.T).T)
