"""The conservative term of offline training."""

import numpy as np
import torch as th
from numba.extending import register_jitable

from sb3_accelq.dqn.array_ops import Array, compile_as, find_greedy, scatter_gradient
from sb3_accelq.spaces.actions import CONTROL_POINT_COUNT, SEGMENT_COUNT


@register_jitable
def _compute_squared_distance(column: Array, position: Array) -> Array:
    """Return a control point of the squared distance from `position`, as a fraction of the range, up to a constant."""
    return ((column - 0.5 - position) / SEGMENT_COUNT) ** 2


def _compute_level_distances(values: np.ndarray, actions: np.ndarray) -> np.ndarray:
    distances = np.ones(values.shape, np.float32)
    for row in range(len(actions)):
        for column in actions[row]:
            distances[row, column] = 0
    return distances


def _compute_spline_distances(values: np.ndarray, actions: np.ndarray) -> np.ndarray:
    distances = np.zeros(values.shape, np.float32)
    for row in range(len(actions)):
        for column in range(values.shape[1]):
            distances[row, column] = _compute_squared_distance(column, actions[row, column // CONTROL_POINT_COUNT])
    return distances


@compile_as(_compute_level_distances, _compute_spline_distances)
def _compute_distances(values: Array, actions: Array) -> Array:
    """Return the distance of every action from the given ones, in the layout of `values` (batch_size, n_values)."""
    if not actions.is_floating_point():
        return th.ones_like(values).scatter_(1, actions, 0.0)
    columns = th.arange(values.shape[1], device=values.device)
    return _compute_squared_distance(columns, actions[:, columns // CONTROL_POINT_COUNT])


@register_jitable
def compute_conservative_gradient(
    scores: Array, actions: Array, weights: Array, offsets: np.ndarray, coefficient: float, margin: float
) -> Array:
    """Compute the gradient of the large-margin loss (Hester et al., 2018) with respect to Q.

    The loss is `max_a [Q(a) + margin * d(a)] - Q(logged)`. In each branch, `d` is 1 for any other level than the logged
    one, and for a continuous action the squared distance from the logged one, as a fraction of the range. The gradient
    sums to 0 in each row, so it doesn't bias the mean TD error, which the value offset integrates.

    :param scores: (batch_size, n_values or more)
    :param actions: (batch_size, n_branches) the encoded logged actions
    :param weights: (batch_size,) importance weights
    :param offsets: (n_branches + 1,) branch offsets
    :param coefficient: weight of this loss
    :param margin: lead of the logged action at which the gradient becomes zero
    :return: (batch_size, n_values)
    """
    values, grad_losses = scores[:, : offsets[-1]], weights * coefficient / len(weights)
    highest = find_greedy(values + margin * _compute_distances(values, actions), offsets, actions)
    return scatter_gradient(grad_losses, highest, values) - scatter_gradient(grad_losses, actions, values)
