"""Q-values of a continuous action: a uniform quadratic B-spline in each branch.

A branch's columns are its control points. An action is a float *position*: the branch's first column, plus the number
of segments below the action. Each operation has a form for tensors and a form for Numba, as in `array_ops`.
"""

from typing import Any, TypeAlias

import numpy as np
import torch as th
from numba.extending import register_jitable

from sb3_accelq.spaces.actions import CONTROL_POINT_COUNT, SEGMENT_COUNT

Number: TypeAlias = Any  # a tensor, an array or, in a kernel, one float
_MIN_CURVATURE = 1e-30


@register_jitable
def _compute_basis(fraction: Number) -> tuple[Number, Number, Number]:
    """Return the weights of a segment's three control points, at a fraction of its length."""
    return (1 - fraction) ** 2 / 2, 0.5 + fraction * (1 - fraction), fraction**2 / 2


@register_jitable
def _maximize_segment(first: Number, second: Number, third: Number) -> tuple[Number, Number]:
    """Return the fraction of a segment's length at which it is largest, and its value there."""
    slope, concavity = second - first, (second - first) - (third - second)
    is_interior = (slope > 0) & (slope < concavity)
    is_rising = ~is_interior & (third > first)
    fraction = is_interior * slope / (abs(concavity) + _MIN_CURVATURE) + is_rising
    return fraction, first + slope / 2 + fraction * (slope - fraction * concavity / 2)


@register_jitable
def _locate_segment(position: float, branch: int) -> tuple[int, float]:
    column = min(int(position), branch * CONTROL_POINT_COUNT + SEGMENT_COUNT - 1)
    return column, position - column


def maximize_arrays(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """See `maximize_tensors`."""
    positions = np.empty((len(values), len(offsets) - 1), np.float32)
    for row in range(len(values)):
        for branch in range(len(offsets) - 1):
            highest, positions[row, branch] = -np.inf, offsets[branch]
            for column in range(offsets[branch], offsets[branch] + SEGMENT_COUNT):
                fraction, value = _maximize_segment(
                    values[row, column], values[row, column + 1], values[row, column + 2]
                )
                if value > highest:
                    highest, positions[row, branch] = value, column + fraction
    return positions


def maximize_tensors(values: th.Tensor, offsets: np.ndarray) -> th.Tensor:
    """Find the position of each branch's maximum, in closed form.

    :param values: (batch_size, n_values or more) control points
    :param offsets: (n_branches + 1,)
    :return: (batch_size, n_branches) float32
    """
    points = values[:, : int(offsets[-1])].reshape(-1, len(offsets) - 1, CONTROL_POINT_COUNT)
    fractions, maxima = _maximize_segment(*(points[..., start : start + SEGMENT_COUNT] for start in range(3)))
    segments = maxima.argmax(2, keepdim=True)
    positions = (segments + fractions.gather(2, segments))[..., 0]
    return (positions + _list_first_columns(positions)).float()


def evaluate_arrays(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """See `evaluate_tensors`."""
    means = np.empty(len(positions), np.float32)
    for row in range(len(positions)):
        total = 0.0
        for branch in range(positions.shape[1]):
            column, fraction = _locate_segment(positions[row, branch], branch)
            for index, weight in enumerate(_compute_basis(fraction)):
                total += weight * values[row, column + index]
        means[row] = total / positions.shape[1]
    return means


def evaluate_tensors(values: th.Tensor, positions: th.Tensor) -> th.Tensor:
    """Evaluate each branch's spline, and average over the branches.

    :param values: (batch_size, n_values or more) control points
    :param positions: (batch_size, n_branches)
    :return: (batch_size,)
    """
    columns, weights = _expand_positions(positions)
    return (values.gather(1, columns) * weights).sum(1)


def backpropagate_arrays(grad_means: np.ndarray, positions: np.ndarray, values: np.ndarray) -> np.ndarray:
    """See `backpropagate_tensors`."""
    gradient = np.zeros(values.shape, np.float32)
    for row in range(len(positions)):
        for branch in range(positions.shape[1]):
            column, fraction = _locate_segment(positions[row, branch], branch)
            for index, weight in enumerate(_compute_basis(fraction)):
                gradient[row, column + index] = weight * grad_means[row] / positions.shape[1]
    return gradient


def backpropagate_tensors(grad_means: th.Tensor, positions: th.Tensor, values: th.Tensor) -> th.Tensor:
    """Backpropagate through `evaluate_tensors`.

    :param grad_means: (batch_size,) gradient with respect to its result
    :param positions: (batch_size, n_branches)
    :param values: (batch_size, n_columns), of which only the shape and dtype are used
    :return: (batch_size, n_columns) gradient with respect to `values`
    """
    columns, weights = _expand_positions(positions)
    return th.zeros_like(values).scatter_(1, columns, (grad_means[:, None] * weights).to(values.dtype))


def evaluate_levels(values: Number) -> Number:
    """Evaluate each branch's spline at `CONTROL_POINT_COUNT` evenly spaced actions, from bound to bound.

    :param values: (batch_size, n_values) control points, as an array or a tensor
    :return: (batch_size, n_values)
    """
    basis = _LEVEL_BASIS if isinstance(values, np.ndarray) else values.new_tensor(_LEVEL_BASIS)
    return (values.reshape(-1, CONTROL_POINT_COUNT) @ basis).reshape(values.shape)


def _list_first_columns(positions: th.Tensor) -> th.Tensor:
    return th.arange(positions.shape[1], device=positions.device) * CONTROL_POINT_COUNT


def _expand_positions(positions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return the columns (batch_size, 3 * n_branches) that the positions depend on, and their weights in the mean."""
    first = _list_first_columns(positions)
    columns = positions.long().clamp(first, first + SEGMENT_COUNT - 1)  # even for NaN
    weights = th.cat(_compute_basis(positions - columns), 1) / positions.shape[1]
    return th.cat([columns, columns + 1, columns + 2], 1), weights


_LEVEL_POSITIONS = np.linspace(0, SEGMENT_COUNT, CONTROL_POINT_COUNT)[:, None]
_LEVEL_BASIS = backpropagate_arrays(np.ones(CONTROL_POINT_COUNT), _LEVEL_POSITIONS, np.eye(CONTROL_POINT_COUNT)).T
