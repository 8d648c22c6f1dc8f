"""The interface of a learner, and the code that all learners share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from itertools import accumulate
from types import ModuleType
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from sb3_accelq.dqn import splines
from sb3_accelq.dqn.array_ops import Array
from sb3_accelq.dqn.learners.change_detection import NetworkSnapshot, OptimizerSnapshot
from sb3_accelq.dqn.networks.normalization import PopArtNormalizer, ValueTransform
from sb3_accelq.dqn.networks.q_network import (
    ExtendedQNetwork,
    find_head,
    find_output_layer,
    get_action_encoder,
    list_dense_parameters,
)
from sb3_accelq.dqn.networks.value_heads import ValueHead
from sb3_accelq.dqn.policies import RecurrentPolicy
from sb3_accelq.replay import Batch
from sb3_accelq.spaces.tree import Observation, map_leaves

UpdateFunction = Callable[[Any, Batch, Any], tuple[Array, Any]]


class Learner(ABC):
    """Evaluates and trains a policy's networks in place.

    `head` decodes its *outputs* to Q-values before the `ValueTransform`. That is the network's own head,
    `network_head`, unless the learner has already applied it.

    :param policy: the policy
    """

    xp: ModuleType = th  # the library of its arrays
    assembles_frames = False  # whether `run_update` takes a batch of `FrameView`s
    owns_gradients = False  # whether it writes into the parameters' `grad` instead of replacing it

    def __init__(self, policy: DQNPolicy) -> None:
        network, target = policy.q_net, policy.q_net_target
        self.policy, self.action_encoder = policy, get_action_encoder(policy)
        self.head: ValueHead = find_head(network, self.action_encoder)
        self.network_head = self.head
        self.parameters, self.target_parameters = list(network.parameters()), list_dense_parameters(target)
        self.dense_parameters = list_dense_parameters(network)  # the counterparts of `target_parameters`
        self.is_greedy = (  # False for a custom policy that selects actions in its own way
            type(policy).predict in (BasePolicy.predict, RecurrentPolicy.predict)
            and type(policy)._predict is DQNPolicy._predict
            and getattr(type(network), "_predict", None) in (QNetwork._predict, ExtendedQNetwork._predict)
            and not {"predict", "_predict"} & {*vars(policy), *vars(network)}
        )
        is_normalized = getattr(network, "auto_scale", False)
        self.normalizer: PopArtNormalizer | None = getattr(network, "scaling", None) if is_normalized else None
        self._normalizer_buffers = [
            list(each.get_submodule("scaling").buffers()) for each in (target, network) if self.normalizer is not None
        ]
        self._batch_statistics = [get_parameters_by_name(each, ["running_"]) for each in (network, target)]
        self._module_attributes = [vars(module) for module in (policy, *network.modules())]
        self._network_snapshot = NetworkSnapshot(policy)
        self._optimizer_snapshot: OptimizerSnapshot | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__} on {self.policy.device}"

    def get_value_transform(self) -> ValueTransform:
        """Read the map from decoded outputs to Q-values in the rewards' units.

        :return: its current parameters
        """
        return ValueTransform() if self.normalizer is None else self.normalizer.get_value_transform()

    def set_value_offset(self, offset: float) -> None:
        """Set the offset of both networks' `RobustNormalizer`.

        :param offset: in the rewards' units
        """
        for network in (self.policy.q_net, self.policy.q_net_target):
            network.get_buffer("scaling.transform")[0] = offset

    def is_current(self, policy: DQNPolicy, for_training: bool) -> bool:
        """Check that the user has changed nothing that this learner is bound to.

        :param policy: the model's current policy
        :param for_training: whether to check the optimizer too
        :return: False if a new learner is needed
        """
        if policy is not self.policy or not self._network_snapshot.is_current():
            return False
        return not (for_training and self._optimizer_snapshot) or self._optimizer_snapshot.is_current()

    def snapshot_optimizer(self) -> None:
        """Bind this learner to the optimizer as it is now."""
        self._optimizer_snapshot = OptimizerSnapshot(self.policy, self.parameters, self.owns_gradients)

    def set_training(self, mode: bool) -> None:
        """Set the online network's mode, at a hundredth of the cost of SB3's `set_training_mode`.

        :param mode: True for training, False for evaluation
        """
        for attributes in self._module_attributes:
            attributes["training"] = mode

    def run_update(self, update: UpdateFunction, batch: Batch, constants: Hashable) -> tuple[Array, Any]:
        """Call `update(self, batch, constants)`. A learner may record and replay that call.

        :param update: returns an array (batch_size,) and a named tuple of scalars
        :param batch: the transitions
        :param constants: everything else that the call depends on
        :return: its result
        """
        return update(self, batch, constants)

    def select_greedy_actions(
        self, observations: Observation, masks: np.ndarray | None, parameters: np.ndarray | None
    ) -> np.ndarray:
        """Select the legal actions with the highest online Q-values.

        :param observations: a batch
        :param masks: (batch_size, n_values) True for each legal action
        :param parameters: (parameter_count,) an earlier copy of the online weights, which only `FusedLearner` uses
        :return: (batch_size, *action_space.shape)
        """
        scores = self.head.compute_scores(self.compute_outputs(observations))
        return self.head.select_greedy(self.to_numpy(scores), masks)

    def compute_q_values(self, observations: Observation, target: bool = False) -> np.ndarray:
        """Compute Q-values in the rewards' units, and keep the network's mode.

        :param observations: a batch
        :param target: whether to use the target network
        :return: (batch_size, n_values), for a continuous action at evenly spaced levels
        """
        is_training, outputs = self.policy.training, self.compute_outputs(observations, target)
        self.set_training(is_training)
        values = self.to_numpy(self.head.decode(outputs))
        values = splines.evaluate_levels(values) if self.action_encoder.is_continuous else values
        return self.get_value_transform().decode_values(values)

    def forward_with_target(self, observations: Observation, next_observations: Observation) -> tuple[Array, Array]:
        """Call `forward`, and run the target network. A learner may do both at once.

        :param observations: batch for the online network
        :param next_observations: batch for the target network
        :return: the online and the target outputs
        """
        target_outputs = self.compute_outputs(next_observations, target=True)
        return self.forward(observations), target_outputs

    def update_normalizer(self, batch: Batch, before_rescale: Callable[[], None]) -> tuple[list[slice], float]:
        """Update both networks' normalizers, and preserve their Q-values if the value scale changes.

        :param batch: transitions in the user's units
        :param before_rescale: called before any access to the weights
        :return: the slices of the flat parameters that were multiplied, and the factor
        """
        assert self.normalizer is not None
        scale, preserves_values = self.normalizer.update_statistics(batch)
        old_scale, slices = self.normalizer.unit.item(), []
        scale = self.network_head.select_value_scale(self.get_value_transform(), scale, preserves_values, batch.rewards)
        if scale != old_scale and preserves_values:
            before_rescale()
            slices = self._rescale(self.normalizer, map_leaves(np.asarray, batch.observations), scale)
        else:
            self.normalizer.unit.fill_(scale)
        for target_buffer, buffer in zip(*self._normalizer_buffers, strict=True):
            target_buffer.copy_(buffer)
        return slices, old_scale / scale

    def _rescale(self, normalizer: PopArtNormalizer, observations: Observation, scale: float) -> list[slice]:
        """Change the value scale, unless a custom network has no output layer that can compensate for it."""
        layers = [layer for each in (self.policy.q_net, self.policy.q_net_target) if (layer := find_output_layer(each))]
        tensors = [normalizer.unit, *(parameter.detach() for layer in layers for parameter in layer.parameters())]
        backup, (old_scale, offset, *_) = [tensor.clone() for tensor in tensors], self.get_value_transform()
        expected, factor = self.compute_q_values(observations), old_scale / scale
        for layer in layers:
            self.network_head.rescale(layer, factor)
        normalizer.unit.fill_(scale)
        if self.network_head.requires_exact_rescale and not (
            layers
            and np.abs(self.compute_q_values(observations) - expected).max() <= 0.01 * abs(expected - offset).max()
        ):
            for tensor, saved in zip(tensors, backup, strict=True):
                tensor.copy_(saved)
            return []
        parameters, rescaled = self.dense_parameters, set(layers[0].parameters())
        stops = accumulate(p.numel() for p in parameters)
        return [slice(stop - p.numel(), stop) for p, stop in zip(parameters, stops, strict=True) if p in rescaled]

    def copy_batch_statistics(self) -> None:
        """Copy batch normalization's running statistics to the target network."""
        if self._batch_statistics[0]:
            polyak_update(self._batch_statistics[0], self._batch_statistics[1], 1.0)

    def get_adam_states(self) -> list[dict[str, th.Tensor]]:
        """Get Adam's state, and initialize it as its first step would.

        :return: one dict for each parameter
        """
        states = [self.policy.optimizer.state[parameter] for parameter in self.parameters]
        for parameter, state in zip(self.parameters, states, strict=True):
            if not state:
                zeros = th.zeros_like(parameter)
                state.update(step=th.zeros((), dtype=th.float32), exp_avg=zeros, exp_avg_sq=zeros.clone())
            state["step"] = state["step"].to(parameter.device)  # as the fused Adam kernel requires
        return states

    @abstractmethod
    def asarray(self, array: Array) -> Array:
        """Convert to this learner's array type.

        :param array: a NumPy array, or one of that type
        :return: an array of `xp`
        """

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray:
        """Convert from this learner's array type.

        :param array: an array of `xp`
        :return: a NumPy array, which may share its memory
        """

    @abstractmethod
    def compute_outputs(self, observations: Observation, target: bool = False) -> Array:
        """Run a network in evaluation mode.

        :param observations: a batch
        :param target: whether to use the target network
        :return: (batch_size, head.output_size)
        """

    @abstractmethod
    def compute_head_inputs(self, observations: Observation, layer: nn.Linear) -> np.ndarray:
        """Compute the inputs of the online network's last linear layer, in evaluation mode.

        :param observations: a batch
        :param layer: that layer
        :return: (batch_size, layer.in_features)
        """

    @abstractmethod
    def forward(self, observations: Observation) -> Array:
        """Run the online network in training mode, and record the pass for `apply_gradient_step`.

        :param observations: a batch
        :return: (batch_size, head.output_size)
        """

    @abstractmethod
    def apply_gradient_step(self, grad_outputs: Array, max_grad_norm: float) -> Array:
        """Backpropagate through the recorded pass, and take an optimizer step if the gradient is finite.

        :param grad_outputs: (batch_size, head.output_size) gradient of the loss with respect to the outputs
        :param max_grad_norm: the gradient is clipped to this L2 norm
        :return: the gradient's norm before clipping
        """

    @abstractmethod
    def get_flat_parameters(self, target: bool = False) -> Array:
        """Copy a network's parameters, without batch normalization's statistics or a shared embedding table.

        :param target: whether to use the target network
        :return: (parameter_count,)
        """

    @abstractmethod
    def set_target_parameters(self, parameters: Array) -> None:
        """Overwrite the target network's parameters.

        :param parameters: (parameter_count,)
        """

    @abstractmethod
    def compute_checksums(self) -> tuple[int, int]:
        """Compute checksums that depend on every parameter.

        :return: those of the online and the target network
        """

    @abstractmethod
    def polyak(self, tau: float) -> None:
        """Move the target network's parameters toward the online network's.

        :param tau: step size; 1 copies them
        """
