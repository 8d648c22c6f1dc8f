"""Value heads, which define the meaning of a Q-network's last linear layer."""

import math

import numpy as np
import torch as th
from torch import nn

from sb3_accelq.dqn import splines
from sb3_accelq.dqn.array_ops import Array, append_row_sums, argmax_per_branch, array_function, center_branches
from sb3_accelq.dqn.networks.normalization import ValueTransform
from sb3_accelq.spaces.actions import ActionEncoder


class ValueHead(nn.Module):
    """The head whose outputs are the Q-values: one for each action, or for each level of each branch.

    For a continuous action they are the control points of each branch's spline.

    A subclass overrides `output_size`, `decode` and `backpropagate`. Its methods get tensors from the torch learners
    and float32 NumPy arrays from the fused learner. A head has no parameters, and its results depend only on its
    arguments.

    :param action_encoder: determines the Q-values' number and branches
    """

    requires_exact_rescale = True  # whether a `rescale` that changes the Q-values in the user's units is undone

    def __init__(self, action_encoder: ActionEncoder) -> None:
        super().__init__()
        self.action_encoder, self.branch_offsets = action_encoder, action_encoder.branch_offsets

    @property
    def output_size(self) -> int:
        """The number of outputs of the last linear layer."""
        return self.action_encoder.n_values

    @property
    def has_own_loss(self) -> bool:
        """Whether a subclass overrides `compute_loss_gradient`."""
        return type(self).compute_loss_gradient is not ValueHead.compute_loss_gradient

    def forward(self, outputs: th.Tensor) -> th.Tensor:
        """Call `decode`, as the last module of a network."""
        return self.decode(outputs)

    def decode(self, outputs: Array) -> Array:
        """Convert the last layer's outputs to Q-values.

        :param outputs: (batch_size, output_size)
        :return: (batch_size, n_values)
        """
        return outputs

    def backpropagate(self, grad_q: Array, outputs: Array) -> Array:
        """Backpropagate through `decode`, for the fused learner, which has no autograd.

        :param grad_q: (batch_size, n_values) gradient of the loss with respect to the Q-values
        :param outputs: (batch_size, output_size) the argument of `decode`
        :return: (batch_size, output_size) gradient with respect to `outputs`
        """
        return grad_q

    def compute_loss_gradient(self, outputs: Array, actions: Array, errors: Array, weights: Array) -> Array:
        """Differentiate a loss that replaces the TD loss. It is called only if a subclass overrides it.

        :param outputs: (batch_size, output_size)
        :param actions: (batch_size, n_branches) the encoded actions
        :param errors: (batch_size,) the actions' Q-values minus their targets
        :param weights: (batch_size,) importance weights
        :return: (batch_size, output_size) gradient with respect to `outputs`
        """
        raise NotImplementedError

    def compute_scores(self, outputs: Array) -> Array:
        """Compute numbers that differ from the Q-values by a constant in each row and branch.

        :param outputs: (batch_size, output_size)
        :return: (batch_size, n_values or more); further columns are ignored
        """
        return self.decode(outputs)

    def select_greedy(self, scores: Array, masks: Array | None = None) -> Array:
        """Select the legal action with the highest score in each branch.

        :param scores: Q-values, or the result of `compute_scores`
        :param masks: (batch_size, n_values) True for each legal action
        :return: (batch_size, *action_space.shape) actions for the env
        """
        encoder, is_array = self.action_encoder, isinstance(scores, np.ndarray)
        if scores.shape[1] != encoder.n_values:
            scores = scores[:, : encoder.n_values]
        if masks is not None:
            scores = (np if is_array else th).where(masks, scores, -math.inf)
        if encoder.is_identity:
            return scores.argmax(1)
        scores = np.ascontiguousarray(scores, float) if is_array else scores
        select = _select_positions if encoder.is_continuous else _select_indices
        return encoder.decode_actions(select(scores, self.branch_offsets))

    def select_value_scale(
        self, transform: ValueTransform, estimate: float, is_calibrated: bool, rewards: np.ndarray
    ) -> float:
        """Select the unit of the Q-values, for `auto_scale`.

        :param transform: the current value transform
        :param estimate: the normalizer's estimate of the value scale
        :param is_calibrated: whether the current scale has been fitted to rewards
        :param rewards: (batch_size,) in the user's units
        :return: the value scale to use from now on
        """
        return estimate

    def rescale(self, layer: nn.Linear, factor: float) -> None:
        """Modify the last layer in place, so that the Q-values are multiplied by `factor`.

        The caller verifies the result, and undoes it for a head that is not homogeneous.

        :param layer: the last linear layer
        :param factor: a positive number
        """
        for parameter in layer.parameters():
            parameter.detach().mul_(factor)

    def encode_weights(self, weights: np.ndarray) -> np.ndarray:
        """Invert a linear `decode` for the last layer's weights. Only CQL needs this.

        :param weights: (n_values, n_features) the weights that each Q-value is to have
        :return: (output_size, n_features)
        """
        return weights


class DuelingHead(ValueHead):
    """`Q = V + A - mean(A)` in each branch, with the state value V as the last output (Wang et al., 2016, eq. 9)."""

    @property
    def output_size(self) -> int:
        """One advantage for each Q-value, and the state value."""
        return self.action_encoder.n_values + 1

    def decode(self, outputs: Array) -> Array:
        """See `ValueHead.decode`."""
        return decode_dueling(outputs, self.branch_offsets)

    def backpropagate(self, grad_q: Array, outputs: Array) -> Array:
        """See `ValueHead.backpropagate`."""
        return backpropagate_dueling(grad_q, self.branch_offsets)

    def compute_scores(self, outputs: Array) -> Array:
        """Return the advantages, which need no decoding, unless a subclass has changed `decode`."""
        return outputs if type(self).decode is DuelingHead.decode else self.decode(outputs)

    def encode_weights(self, weights: np.ndarray) -> np.ndarray:
        """See `ValueHead.encode_weights`."""
        branches = np.split(weights, self.branch_offsets[1:-1])
        means = [branch.mean(0) for branch in branches]
        return np.vstack([*map(np.subtract, branches, means), np.mean(means, 0)])


@array_function
def _select_indices(scores: Array, offsets: np.ndarray) -> Array:
    return argmax_per_branch(scores, offsets)


@array_function
def _select_positions(scores: Array, offsets: np.ndarray) -> Array:
    return splines.maximize_tensors(scores, offsets)


@array_function
def decode_dueling(outputs: Array, offsets: np.ndarray) -> Array:
    """Compute `DuelingHead.decode`, given the branch offsets."""
    return center_branches(outputs, offsets) + outputs[..., -1:]


@array_function
def backpropagate_dueling(grad_q: Array, offsets: np.ndarray) -> Array:
    """Compute `DuelingHead.backpropagate`, given the branch offsets."""
    return append_row_sums(center_branches(grad_q, offsets), grad_q)
