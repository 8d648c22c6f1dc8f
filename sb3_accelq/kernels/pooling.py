"""Global max pooling of a convolution's features, appended to those features."""

import numpy as np
from numpy import ndarray

from sb3_accelq.kernels.decorators import f32, kernel
from sb3_accelq.kernels.matmul import LANES


@kernel
def forward(features: ndarray, channels: int, gain: f32) -> tuple[ndarray, ndarray]:
    """Append each channel's maximum.

    :param features: (batch_size, n_features), channels first
    :param channels: number of channels
    :param gain: factor on the maxima
    :return: (batch_size, n_features + channels), and the maxima's indices among the features (batch_size, channels)
    """
    count, size = features.shape
    result, indices = np.empty((count, size + channels), np.float32), np.empty((count, channels), np.int64)
    positions = size // channels
    for sample in range(count):
        row, out = features[sample], result[sample]
        for index in range(size):
            out[index] = row[index]
        for channel in range(channels):
            best, maximum = channel * positions, row[channel * positions]
            for index in range(best + 1, best + positions):
                value = row[np.uint64(index)]
                best, maximum = (index, value) if value > maximum else (best, maximum)
            indices[sample, channel], out[size + channel] = best, gain * maximum
    return result, indices


@kernel
def backward(grads: ndarray, indices: ndarray, gain: f32) -> None:
    """Add the gradient of the maxima to that of the features.

    :param grads: (block_count, (n_features + channels) * LANES), modified in place
    :param indices: as from `forward`
    :param gain: as for `forward`
    """
    count, channels = indices.shape
    size = grads.shape[1] // LANES - channels
    for sample in range(count):
        block, lane = divmod(sample, LANES)
        for channel in range(channels):
            grads[block, indices[sample, channel] * LANES + lane] += (
                gain * grads[block, (size + channel) * LANES + lane]
            )
