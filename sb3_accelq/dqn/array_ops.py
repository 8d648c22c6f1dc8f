"""Batch operations that torch and Numba spell differently.

With these, heads and losses are written once: they run unchanged on tensors, and compile for NumPy arrays. The columns
of a row are divided into branches: branch `b` has those from `offsets[b]` up to `offsets[b + 1]`. An action is
an integer column in each branch, or a float position on the branch's spline.
"""

from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch as th
from numba import types
from numba.extending import overload

from sb3_accelq.compilation import compiler
from sb3_accelq.dqn import splines

Array: TypeAlias = Any  # a tensor or a NumPy array: the two share no protocol
ArrayFunction: TypeAlias = Callable[..., Any]
ARRAY_DEPENDENCIES = "dqn/array_ops.py", "dqn/splines.py", "dqn/losses", "spaces/actions.py"


def array_function(function: ArrayFunction) -> ArrayFunction:
    """Decorate a function of this module's operations, so that it is compiled whenever it gets NumPy arrays.

    :param function: its first argument is a tensor or an array
    :return: a function that dispatches on that argument
    """
    compiled = compiler(*ARRAY_DEPENDENCIES)(function)
    dispatch: Any = wraps(function)(lambda *args: compiled(*args) if type(args[0]) is np.ndarray else function(*args))
    dispatch._numba_type_ = compiled._numba_type_  # so that kernels call the compiled form
    return dispatch


def compile_as(
    loops: ArrayFunction, spline_loops: ArrayFunction | None = None, action_index: int = 1
) -> Callable[[ArrayFunction], ArrayFunction]:
    """Create a decorator that registers the form in which kernels run a function of tensors.

    :param loops: that form
    :param spline_loops: the form for float positions, if it differs
    :param action_index: index of the argument that holds the encoded actions
    :return: the decorator
    """

    @wraps(loops)
    def select_loops(*arguments: Any) -> ArrayFunction:
        return spline_loops if spline_loops and isinstance(arguments[action_index].dtype, types.Float) else loops

    def register(function: ArrayFunction) -> ArrayFunction:
        overload(function, jit_options={"error_model": "numpy"}, strict=False)(select_loops)
        return function

    return register


def _argmax_per_branch(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    indices = np.empty((len(values), len(offsets) - 1), np.int64)
    for row in range(len(values)):
        for branch in range(len(offsets) - 1):
            best = offsets[branch]
            for column in range(best + 1, offsets[branch + 1]):
                best = column if values[row, column] > values[row, best] else best
            indices[row, branch] = best
    return indices


@compile_as(_argmax_per_branch)
def argmax_per_branch(values: Array, offsets: np.ndarray) -> Array:
    """Find the column of each branch's largest value.

    :param values: (batch_size, n_columns)
    :param offsets: (n_branches + 1,)
    :return: (batch_size, n_branches)
    """
    return th.stack([values[:, start:stop].argmax(1) + start for start, stop in pairwise(map(int, offsets))], 1)


compile_as(splines.maximize_arrays)(splines.maximize_tensors)


@compile_as(
    lambda scores, offsets, actions: argmax_per_branch(scores, offsets),
    lambda scores, offsets, actions: splines.maximize_tensors(scores, offsets),
    action_index=2,
)
def find_greedy(scores: Array, offsets: np.ndarray, actions: Array) -> Array:
    """Find the action with the highest score in each branch.

    :param scores: (batch_size, n_columns)
    :param offsets: (n_branches + 1,)
    :param actions: any encoded actions, of which only the dtype is used
    :return: (batch_size, n_branches) in the encoding of `actions`
    """
    return (splines.maximize_tensors if actions.is_floating_point() else argmax_per_branch)(scores, offsets)


def _gather_mean(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    means = np.zeros(len(indices), np.float32)
    for row in range(len(indices)):
        for column in indices[row]:
            means[row] += values[row, column]
        means[row] /= np.float32(indices.shape[1])
    return means


@compile_as(_gather_mean, splines.evaluate_arrays)
def gather_mean(values: Array, indices: Array) -> Array:
    """Average each row over the selected columns or positions.

    :param values: (batch_size, n_columns)
    :param indices: (batch_size, n_branches)
    :return: (batch_size,)
    """
    if indices.is_floating_point():
        return splines.evaluate_tensors(values, indices)
    return values.gather(1, indices).mean(1)


def _scatter_gradient(grad_means: np.ndarray, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    gradient = np.zeros(values.shape, np.float32)
    for row in range(len(indices)):
        for column in indices[row]:
            gradient[row, column] = grad_means[row] / indices.shape[1]
    return gradient


@compile_as(_scatter_gradient, splines.backpropagate_arrays)
def scatter_gradient(grad_means: Array, indices: Array, values: Array) -> Array:
    """Backpropagate through `gather_mean`.

    :param grad_means: (batch_size,) gradient with respect to its result
    :param indices: (batch_size, n_branches)
    :param values: (batch_size, n_columns), of which only the shape and dtype are used
    :return: (batch_size, n_columns) gradient with respect to `values`
    """
    if indices.is_floating_point():
        return splines.backpropagate_tensors(grad_means, indices, values)
    gradient = (grad_means / indices.shape[1]).to(values.dtype)
    return th.zeros_like(values).scatter_(1, indices, gradient[:, None].expand(indices.shape))


def _center_branches(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    result = np.empty((len(values), offsets[-1]), np.float32)
    for row in range(len(values)):
        for branch in range(len(offsets) - 1):
            mean = np.float32(0)
            for column in range(offsets[branch], offsets[branch + 1]):
                mean += values[row, column]
            mean /= np.float32(offsets[branch + 1] - offsets[branch])
            for column in range(offsets[branch], offsets[branch + 1]):
                result[row, column] = values[row, column] - mean
    return result


@compile_as(_center_branches)
def center_branches(values: Array, offsets: np.ndarray) -> Array:
    """Subtract each branch's mean, and drop the columns after the last branch.

    :param values: (batch_size, n_columns)
    :param offsets: (n_branches + 1,)
    :return: (batch_size, offsets[-1])
    """
    branches = (values[..., start:stop] for start, stop in pairwise(map(int, offsets)))
    return th.cat([branch - branch.mean(-1, keepdim=True) for branch in branches], -1)


def _append_row_sums(values: np.ndarray, summands: np.ndarray) -> np.ndarray:
    result = np.zeros((len(values), values.shape[1] + 1), np.float32)
    for row in range(len(values)):
        for column in range(values.shape[1]):
            result[row, column] = values[row, column]
            result[row, -1] += summands[row, column]
    return result


@compile_as(_append_row_sums)
def append_row_sums(values: Array, summands: Array) -> Array:
    """Append a column that holds the row sums of another array.

    :param values: (batch_size, n_columns)
    :param summands: (batch_size, n_columns)
    :return: (batch_size, n_columns + 1)
    """
    return th.cat([values, summands.sum(1, keepdim=True)], 1)


@compile_as(lambda values: np.abs(values))
def absolute(values: Array) -> Array:
    """Compute absolute values.

    :param values: any shape
    :return: the same shape
    """
    return values.abs()


@compile_as(lambda values: np.sinh(values))
def sinh(values: Array) -> Array:
    """Compute the hyperbolic sine.

    :param values: any shape
    :return: the same shape
    """
    return values.sinh()


def _log1p(value: np.float32) -> np.float32:
    """A libm call would prevent vectorization of the calling loop."""
    one = np.float32(1)
    bits = np.float32(one + min(value, np.float32(1e38))).view(np.int32)
    exponent = np.int32(bits - np.int32(0x3F3504F3)) >> np.int32(23)  # which leaves a mantissa within sqrt(2) of 1
    mantissa = np.int32(bits - (exponent << np.int32(23))).view(np.float32)
    ratio = (mantissa - one) / (mantissa + one)
    square = ratio * ratio
    series = one + square * (np.float32(1 / 3) + square * (np.float32(1 / 5) + square * np.float32(1 / 7)))
    return np.float32(exponent) * np.float32(0.6931471806) + np.float32(2) * ratio * series


@compile_as(_log1p)
def log1p(value: Array) -> Array:
    """Compute `log(1 + value)`.

    :param value: non-negative; a tensor, or in a kernel one float32
    :return: the same shape
    """
    return value.clamp(max=1e38).log1p()
