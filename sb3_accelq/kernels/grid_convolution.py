"""Forward and backward passes of one convolution with ReLU and global max pooling, for sparse grids.

Each nonzero input adds its weights to the output cells around it. The cells are stored channels last, with padding on
every side. An input's *origin* is the index of the first padded cell that it contributes to.
"""

import numpy as np
from numpy import ndarray

from sb3_accelq.kernels.blocks import allocate_aligned, fill_array, transpose
from sb3_accelq.kernels.decorators import ZERO, f32, kernel, non_allocating_kernel
from sb3_accelq.kernels.matmul import LANES
from sb3_accelq.kernels.task_queue import get_task_count, get_task_range, parallel_task

FILTERS, CHANNELS, ROWS, COLUMNS, WINDOW = range(5)  # elements of `sizes`; FILTERS is a multiple of LANES, WINDOW odd
CHANNEL, ORIGIN = range(2)  # rows of `indices`, which has one column per input


@kernel
def _find_nonzero(values: ndarray, out: ndarray) -> ndarray:
    count = 0
    for i in range(len(values)):
        out[np.uint64(count)] = i
        count += values[i] != 0
    return out[:count]


@kernel
def _flip_weights(parameters: ndarray, sizes: ndarray) -> ndarray:
    """Return the weights as (channels, window, window, filters), flipped along both spatial axes."""
    filters, area = sizes[FILTERS], sizes[WINDOW] ** 2
    n_terms = sizes[CHANNELS] * area
    by_term, flipped = allocate_aligned(n_terms * filters), allocate_aligned(n_terms * filters)
    transpose(parameters, n_terms, by_term, filters, filters, n_terms)
    for term in range(n_terms):
        source, out = by_term[(term + area - 1 - 2 * (term % area)) * filters :], flipped[term * filters :]
        for i in range(filters):
            out[i] = source[i]
    return flipped


@non_allocating_kernel
def _scatter(cells: ndarray, flipped: ndarray, grid: ndarray, units: ndarray, sizes: ndarray, indices: ndarray) -> None:
    """Add to `cells` the contributions of the inputs `grid[units]`."""
    filters, window = sizes[FILTERS], sizes[WINDOW]
    stride, length = (sizes[COLUMNS] + window - 1) * filters, window * filters
    for unit in units:
        value, start, offset = grid[unit], indices[ORIGIN, unit] * filters, indices[CHANNEL, unit] * window * length
        for row in range(window):
            out, source = np.uint64(start + row * stride), np.uint64(offset + row * length)
            for i in range(np.uint64(length)):
                cells[out + i] += value * flipped[source + i]


@non_allocating_kernel
def _apply_max_pool(cells: ndarray, bias: ndarray, sizes: ndarray, gain: float, out: ndarray, argmax: ndarray) -> None:
    filters, padding = sizes[FILTERS], sizes[WINDOW] // 2
    stride = sizes[COLUMNS] + 2 * padding
    for i in range(filters):
        out[i], argmax[i] = -bias[i], -1  # the ReLU's threshold
    for row in range(padding, padding + sizes[ROWS]):
        for cell in range(row * stride + padding, row * stride + padding + sizes[COLUMNS]):
            start = np.uint64(cell * filters)
            for i in range(np.uint64(filters)):
                value, best = cells[start + i], out[i]
                out[i], argmax[i] = best if value <= best else value, argmax[i] if value <= best else np.int32(cell)
    for i in range(filters):
        out[i] = gain * (out[i] + bias[i])


@parallel_task
def _forward_task(index: int, n_tasks: int, sizes: ndarray, indices: ndarray, gain: float, passes: tuple) -> None:
    """Run one of the `n_tasks` parts of pass `index // n_tasks`."""
    (parameters, grids), features, argmax = passes[index // n_tasks]
    filters, _, rows, columns, window = sizes
    flipped, buffer = _flip_weights(parameters, sizes), np.empty(grids.shape[1], np.int64)
    cells = allocate_aligned((rows + window - 1) * (columns + window - 1) * filters)
    for sample in range(*get_task_range(index % n_tasks, n_tasks, len(grids))):
        grid, copy = grids[sample], features[sample, filters:]
        fill_array(cells, ZERO)
        _scatter(cells, flipped, grid, _find_nonzero(grid, buffer), sizes, indices)
        _apply_max_pool(cells, parameters[len(flipped) :], sizes, gain, features[sample], argmax[sample])
        for i in range(len(grid)):
            copy[i] = grid[i]


@kernel
def forward(
    queue: ndarray, sizes: ndarray, indices: ndarray, gain: float, first: tuple, second: tuple, argmax: ndarray
) -> ndarray:
    """Run one or two forward passes, as `mlp.forward` does.

    `argmax` is an output argument because Numba turns a KeyboardInterrupt into a SystemError if it arrives while a
    tuple of arrays is being returned to Python.

    :param queue: task queue
    :param sizes: (5,) FILTERS to WINDOW
    :param indices: (2, n_inputs) channel and origin of each input
    :param gain: factor applied to the pooled values
    :param first: parameters (parameter_count,) and grids (batch_size, n_inputs) of the first pass
    :param second: the same for the second pass, with batch_size2 grids; none to skip it
    :param argmax: (batch_size + batch_size2, filters) int32; receives each maximum's cell, or -1 if the output is 0
    :return: (batch_size + batch_size2, filters + n_inputs) the pooled values, followed by the inputs
    """
    (count, n_inputs), filters = first[1].shape, sizes[FILTERS]
    features = np.empty((len(argmax), filters + n_inputs), np.float32)
    n_tasks = max(min(get_task_count(queue, count * n_inputs * filters, 1), count), 1)
    passes = (first, features[:count], argmax[:count]), (second, features[count:], argmax[count:])
    _forward_task(queue, n_tasks * (1 + (len(argmax) > count)), (n_tasks, sizes, indices, gain, passes))
    return features


@kernel
def backward(
    sizes: ndarray, indices: ndarray, gain: float, grids: ndarray, argmax: ndarray, grad_y: ndarray, out: ndarray
) -> None:
    """Backpropagate through the first pass of `forward`.

    :param sizes: (5,) FILTERS to WINDOW
    :param indices: (2, n_inputs) channel and origin of each input
    :param gain: factor applied to the pooled values
    :param grids: (batch_size, n_inputs)
    :param argmax: as written by `forward`
    :param grad_y: (block_count, filters * LANES) gradient of the loss with respect to the pooled values
    :param out: (parameter_count,) its leading elements receive the gradient with respect to the convolution
    """
    filters, channels, rows, columns, window = sizes
    stride, n_terms = columns + window - 1, channels * window * window
    plane_size, center_offset = (rows + window - 1) * stride, window // 2 * (stride + 1)
    offsets, padded = np.empty(n_terms, np.uint32), np.zeros(channels * plane_size, np.float32)
    for term in range(n_terms):
        offsets[term] = term // window**2 * plane_size + term // window % window * stride + term % window
    padded_indices = (indices[CHANNEL] * plane_size + indices[ORIGIN] + center_offset).astype(np.uint32)
    fill_array(out[: (n_terms + 1) * filters], ZERO)
    for sample in range(len(grids)):
        for unit in range(len(padded_indices)):
            padded[padded_indices[unit]] = grids[sample, unit]
        for i in range(filters):
            if argmax[sample, i] >= 0:
                grad = f32(gain) * grad_y[sample // LANES, i * LANES + sample % LANES]
                origin, start = np.uint64(argmax[sample, i] - center_offset), np.uint64(i * n_terms)
                out[n_terms * filters + i] += grad
                for term in range(np.uint64(n_terms)):
                    out[start + term] += grad * padded[origin + offsets[term]]
