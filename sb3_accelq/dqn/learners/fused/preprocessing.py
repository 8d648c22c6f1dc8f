"""Conversion of observations to the float32 rows that the fused MLP reads."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_accelq.compilation import compiler
from sb3_accelq.dqn.networks.normalization import ObservationNormalizer, standardize
from sb3_accelq.dqn.networks.robust_normalization import QuantileNormalizer, compress
from sb3_accelq.spaces.tree import Key, get_leaves
from sb3_accelq.spaces.validation import get_discrete_range

Preprocessor = Callable[[Any], np.ndarray]
_MIN_LOOP_LENGTH = 64


def create_preprocessor(
    space: spaces.Space, normalize_images: bool, normalizers: Mapping[Key, ObservationNormalizer]
) -> Preprocessor:
    """Create the NumPy equivalent of SB3's `preprocess_obs` followed by flattening.

    :param space: observation space
    :param normalize_images: whether to divide images by 255
    :param normalizers: the normalizers by the key of their leaf
    :return: a function from a batch of observations to a float32 array (batch_size, n_features)
    """
    leaves = get_leaves(space).items()
    functions = {key: _create_leaf_preprocessor(leaf, normalize_images, normalizers.get(key)) for key, leaf in leaves}
    return functions.get(None) or (lambda batch: np.concatenate([functions[key](batch[key]) for key in functions], 1))


def _create_leaf_preprocessor(
    space: spaces.Space, normalize_images: bool, normalizer: ObservationNormalizer | QuantileNormalizer | None
) -> Preprocessor:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts, sizes = get_discrete_range(space)
        value_count = int(sizes.sum())

        def encode_batch(batch: np.ndarray) -> np.ndarray:
            values = np.ascontiguousarray(batch, np.int64).reshape(-1, len(sizes))
            _write_one_hot(values, starts, sizes, result := np.zeros((len(values), value_count), np.float32))
            return result

        return encode_batch
    width = math.prod(space.shape or ())
    if isinstance(normalizer, QuantileNormalizer):
        median, coefficients = (
            tensor.numpy().reshape(-1, width) for tensor in (normalizer.median, normalizer.coefficients)
        )

        def compress_batch(batch: np.ndarray) -> np.ndarray:
            rows = np.ascontiguousarray(batch, np.float32 if batch.dtype.type is np.float32 else np.float64)
            rows = rows if rows.shape[1:] == (width,) else rows.reshape(-1, width)
            _compress_rows(rows, median, coefficients, result := np.empty(rows.shape, np.float32))
            return result

        return compress_batch
    if normalizer is not None:
        mean, gain = (
            normalizer.mean.numpy().ravel(),
            normalizer.gain.numpy().ravel(),
        )  # views, so they track later updates

        def standardize_batch(batch: np.ndarray) -> np.ndarray:
            _standardize_rows(rows := np.array(batch, np.float32, order="C").reshape(-1, width), mean, gain)
            return rows

        return standardize_batch
    if normalize_images and is_image_space(space):
        return lambda batch: np.ascontiguousarray(batch, np.float32).reshape(-1, width) / 255
    return lambda batch: np.ascontiguousarray(batch, np.float32).reshape(-1, width)


@compiler("dqn/networks/normalization.py", allocates=False)
def _standardize_rows(rows: np.ndarray, mean: np.ndarray, gain: np.ndarray) -> None:
    for row in range(len(rows)):
        for column in range(len(mean)):
            rows[row, column] = standardize(rows[row, column], mean[column], gain[column])


@compiler("dqn/networks/robust_normalization.py", "dqn/array_ops.py")
def _compress_rows(rows: np.ndarray, median: np.ndarray, coefficients: np.ndarray, result: np.ndarray) -> None:
    width = rows.shape[1]
    # Several narrow rows are processed as one, so that the inner loop fills the vector registers.
    table = np.empty((5, width * min(max(len(rows), 1), -(-_MIN_LOOP_LENGTH // width))), np.float32)
    for index in range(len(table)):
        source = median[index] if index < 2 else coefficients[index - 2]
        for start in range(0, table.shape[1], width):
            for column in range(width):
                table[index, start + column] = source[column]
    high, low, inverse_knee, lower_gain, upper_gain = table[0], table[1], table[2], table[3], table[4]
    for start in range(0, rows.size, len(high)):
        values, outputs = rows.ravel()[start : start + len(high)], result.ravel()[start:]
        for column in range(len(values)):
            deviation = np.float32(values[column] - high[column]) - low[column]
            outputs[column] = compress(deviation, inverse_knee[column], lower_gain[column], upper_gain[column])


@compiler(allocates=False)
def _write_one_hot(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray, rows: np.ndarray) -> None:
    for row in range(len(values)):
        offset = 0
        for column, size in enumerate(sizes):
            index = values[row, column] - starts[column]
            if not 0 <= index < size:
                raise ValueError("A discrete observation is outside the observation space's range [start, start + n)")
            rows[row, offset + index] = 1
            offset += size
