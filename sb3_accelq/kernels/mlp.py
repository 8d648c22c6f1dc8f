"""Forward and backward passes of an MLP on flat float32 arrays, one block of LANES samples at a time."""

import numpy as np
from numpy import ndarray

from sb3_accelq.kernels.activations import IDENTITY, apply_activation, apply_layer_norm, backward_layer_norm
from sb3_accelq.kernels.blocks import allocate_aligned, fill_array, find_active_units, transpose
from sb3_accelq.kernels.decorators import ZERO, kernel
from sb3_accelq.kernels.linking import call_kernel
from sb3_accelq.kernels.matmul import LANES, accumulate_matmul
from sb3_accelq.kernels.task_queue import get_task_count, get_task_range, parallel_task
from sb3_accelq.kernels.vectors import broadcast, load_unit, store_unit, sum_lanes

# Columns of `layers`, which has one row per linear layer: sizes, offsets into the parameters (NORM is -1 without layer
# normalization), the index of the layer's first output among all units (inputs come first), and the activation.
INPUTS, OUTPUTS, WEIGHT, BIAS, NORM, FIRST_UNIT, ACTIVATION = range(7)
# Rows of a block's tape. The forward pass writes the first four. GRADS is the gradient with respect to the outputs of
# the linear layers, SUMS that with respect to their bias and norm parameters, and TRANSPOSED their inputs by sample.
VALUES, DERIVATIVES, NORMALIZED, INVERSE_STD, GRADS, SUMS, TRANSPOSED = range(7)
_CHUNK_ROWS = 64  # rows of a weight matrix that are processed together, so that they stay in the cache


def get_tape_shape(layers: ndarray) -> tuple[int, int]:
    """Return the shape of the tape, which stores the intermediate values of one block.

    :param layers: (layer_count, 7) layer table
    :return: row count and row length
    """
    return TRANSPOSED + 1, int(layers[-1, FIRST_UNIT] + layers[-1, OUTPUTS] + len(layers) * LANES) * LANES


@parallel_task
def _multiply_rows(
    index: int, n_tasks: int, out: ndarray, weights: ndarray, strides: tuple, x: ndarray, rows: ndarray, terms: ndarray
) -> None:
    start, stop = get_task_range(index, n_tasks, len(rows))
    chunk_size = len(terms) if strides[1] < 512 else _CHUNK_ROWS
    for term in range(0, len(terms), max(chunk_size, 1)):
        chunk = terms[term : term + chunk_size]
        accumulate_matmul(out, LANES, LANES, weights, strides[0], strides[1], x, LANES, rows[start:stop], chunk)


@kernel
def _accumulate_linear(
    queue: ndarray, out: ndarray, weights: ndarray, strides: tuple[int, int], x: ndarray, rows: ndarray, terms: ndarray
) -> None:
    """Compute `out[r] += weights[r, k] * x[k]` on blocks, where `strides` are those of r and k in `weights`."""
    n_tasks = get_task_count(queue, len(rows) * len(terms) * LANES, 1)
    _multiply_rows(queue, n_tasks, (n_tasks, out, weights, strides, x, rows, terms))


@kernel
def _forward_block(
    queue: ndarray, parameters: ndarray, layers: ndarray, tape: ndarray, indices: ndarray, lanes: int
) -> ndarray:
    """Return the outputs for the `lanes` samples (1 or LANES) whose inputs are at the start of `tape[VALUES]`."""
    outputs = tape[VALUES, : layers[0, INPUTS] * lanes]
    for layer in layers:
        n_in, n_out, inputs = layer[INPUTS], layer[OUTPUTS], outputs
        start, stop = layer[FIRST_UNIT] * lanes, (layer[FIRST_UNIT] + n_out) * lanes
        outputs, weights, bias = tape[VALUES, start:stop], parameters[layer[WEIGHT] :], parameters[layer[BIAS] :]
        if lanes == 1:
            matrix = weights[: n_in * n_out].reshape(n_out, n_in)
            for unit in range(n_out):
                total = ZERO
                for term in range(n_in):
                    total += matrix[unit, term] * inputs[term]
                outputs[unit] = total + bias[unit]
        else:
            for unit in range(n_out):
                store_unit(outputs, unit, broadcast(bias[unit]))
            active = find_active_units(inputs, indices[1])
            _accumulate_linear(queue, outputs, weights, (n_in, np.int64(1)), inputs, indices[0, :n_out], active)
        if layer[NORM] >= 0:
            normalized, inverse_std = tape[NORMALIZED, start:stop], tape[INVERSE_STD, start:stop]
            apply_layer_norm(outputs, parameters[layer[NORM] :], normalized, inverse_std, lanes)
        apply_activation(layer[ACTIVATION], outputs, tape[DERIVATIVES, start:stop])
    return outputs


@kernel
def _allocate_indices(layers: ndarray) -> ndarray:
    """Allocate three rows of indices: row 0 is an arange, and rows 1 and 2 are buffers for `find_active_units`."""
    indices = np.empty((3, max(LANES, layers[0, INPUTS], layers[:, OUTPUTS].max())), np.int64)
    for i in range(indices.shape[1]):
        indices[0, i] = i
    return indices


@parallel_task
def _forward_task(index: int, n_tasks: int, queue: ndarray, layers: ndarray, passes: tuple) -> None:
    """Run one of the `n_tasks` parts of pass `index // n_tasks`."""
    parameters, features, tapes, result = passes[index // n_tasks]
    (batch_size, n_in), n_out = features.shape, layers[-1, OUTPUTS]
    lanes = 1 if batch_size <= 4 and not len(tapes) else LANES
    size = (layers[-1, FIRST_UNIT] + n_out) * lanes
    scratch, indices = allocate_aligned(0 if len(tapes) else 4 * size), _allocate_indices(layers)
    for block in range(*get_task_range(index % n_tasks, n_tasks, -(-batch_size // lanes))):
        tape, start = tapes[block] if len(tapes) else scratch.reshape(4, size), block * lanes
        sample_count = min(lanes, batch_size - start)
        if sample_count < lanes:
            fill_array(tape[VALUES, : n_in * lanes], ZERO)
        transpose(features[start:].reshape(-1), n_in, tape[VALUES], lanes, sample_count, n_in)
        outputs = call_kernel(_forward_block, (queue, parameters, layers, tape, indices, lanes))
        transpose(outputs, lanes, result[start:].reshape(-1), n_out, n_out, sample_count)


@kernel
def forward(
    queue: ndarray, layers: ndarray, tapes: ndarray, parameters: ndarray, x: ndarray, parameters2: ndarray, x2: ndarray
) -> ndarray:
    """Run one or two forward passes. With two threads each runs one, so no weights move between their caches.

    The caller must check that the inputs have `layers[0, INPUTS]` columns.

    :param queue: task queue
    :param layers: (layer_count, 7) layer table
    :param tapes: (block_count, *get_tape_shape(layers)) records the first pass for `backward`; no rows to disable
    :param parameters: (parameter_count,) parameters of the first pass
    :param x: (batch_size, in_features) inputs of the first pass
    :param parameters2: (parameter_count,) parameters of the second pass
    :param x2: (batch_size2, in_features) inputs of the second pass; no rows to skip it
    :return: (batch_size + batch_size2, out_features)
    """
    batch_size = len(x)
    result = np.empty((batch_size + len(x2), layers[-1, OUTPUTS]), np.float32)
    n_tasks = max(min(get_task_count(queue, batch_size * len(parameters), 4), -(-batch_size // LANES)), 1)
    passes = (parameters, x, tapes, result[:batch_size]), (parameters2, x2, tapes[:0], result[batch_size:])
    _forward_task(queue, n_tasks * (1 + (len(x2) > 0)), (n_tasks, queue, layers, passes))
    return result


@kernel
def _get_transposed(tape: ndarray, layers: ndarray, depth: int, column: int) -> ndarray:
    """Return the storage of layer `depth`'s inputs from `column` on, as (LANES, LANES) tiles with a row per sample."""
    start = layers[depth, FIRST_UNIT] - layers[depth, INPUTS] + depth * LANES + column
    return tape[TRANSPOSED, start * LANES :]


@parallel_task
def _backward_block(
    block: int, queue: ndarray, parameters: ndarray, layers: ndarray, tapes: ndarray, grad_y: ndarray, grad_x: ndarray
) -> None:
    """Write the rows GRADS, SUMS and TRANSPOSED of one block's tape."""
    tape, indices, first_row = tapes[block], _allocate_indices(layers), block * LANES
    last_grads, width = tape[GRADS, layers[-1, FIRST_UNIT] * LANES :], layers[-1, OUTPUTS]
    fill_array(last_grads[: width * LANES], ZERO)
    transpose(grad_y[first_row:].reshape(-1), width, last_grads, LANES, min(LANES, len(grad_y) - first_row), width)
    for depth in range(len(layers) - 1, -1, -1):
        layer = layers[depth]
        n_in, n_out, start = layer[INPUTS], layer[OUTPUTS], layer[FIRST_UNIT] * LANES
        in_start, stop = start - n_in * LANES, start + n_out * LANES
        grads, sums = tape[GRADS, start:stop], tape[SUMS, start : start + 3 * n_out]
        fill_array(sums, ZERO)
        if layer[ACTIVATION] != IDENTITY:
            derivatives = tape[DERIVATIVES, start:stop]
            for i in range(len(grads)):
                grads[i] *= derivatives[i]
        if layer[NORM] >= 0:
            normalized, inverse_std = tape[NORMALIZED, start:stop], tape[INVERSE_STD, start:]
            backward_layer_norm(grads, parameters[layer[NORM] :], sums[n_out:], normalized, inverse_std)
        active = find_active_units(grads, indices[1])
        for unit in active:
            sums[unit] = sum_lanes(load_unit(grads, unit))
        for column in range(0, n_in, LANES):
            inputs, tile = tape[VALUES, in_start + column * LANES :], _get_transposed(tape, layers, depth, column)
            transpose(inputs, LANES, tile, LANES, min(LANES, n_in - column), LANES)
        if depth or len(grad_x):
            out = tape[GRADS, in_start:start] if depth else grad_x[block]
            fill_array(out, ZERO)
            rows = find_active_units(tape[DERIVATIVES if depth else VALUES, in_start : in_start + len(out)], indices[2])
            _accumulate_linear(queue, out, parameters[layer[WEIGHT] :], (np.int64(1), n_in), grads, rows, active)


@parallel_task
def _reduce_gradient(index: int, layers: ndarray, tapes: ndarray, gradient: ndarray) -> None:
    """Sum over all blocks the gradient of the weights, bias and norm parameters of one chunk of units."""
    depth, first = 0, index * _CHUNK_ROWS
    while first >= layers[depth, OUTPUTS]:
        first, depth = first - _count_chunks(layers[depth, OUTPUTS]) * _CHUNK_ROWS, depth + 1
    layer = layers[depth]
    n_in, n_out, start = layer[INPUTS], layer[OUTPUTS], layer[FIRST_UNIT] * LANES
    n_units = min(_CHUNK_ROWS, n_out - first)
    for section, offset in enumerate((layer[BIAS], layer[NORM], layer[NORM] + n_out)):
        if section == 0 or layer[NORM] >= 0:
            total = gradient[offset + first : offset + first + n_units]
            fill_array(total, ZERO)
            for block in range(len(tapes)):
                sums = tapes[block, SUMS, start + section * n_out + first :]
                for unit in range(n_units):
                    total[unit] += sums[unit]
    grad_weights = gradient[layer[WEIGHT] + first * n_in : layer[WEIGHT] + (first + n_units) * n_in]
    fill_array(grad_weights, ZERO)
    all_lanes, buffer = np.arange(LANES), np.empty(_CHUNK_ROWS, np.int64)
    for block in range(len(tapes)):
        grads = tapes[block, GRADS, start + first * LANES : start + (first + n_units) * LANES]
        active, tiles = find_active_units(grads, buffer), _get_transposed(tapes[block], layers, depth, 0)
        for column in range(0, n_in, LANES):
            width, inputs = min(LANES, n_in - column), tiles[column * LANES :]
            accumulate_matmul(grad_weights[column:], n_in, width, grads, LANES, 1, inputs, LANES, active, all_lanes)


@kernel
def _count_chunks(unit_count: int) -> int:
    return -(-unit_count // _CHUNK_ROWS)


@kernel
def backward(
    queue: ndarray, layers: ndarray, tapes: ndarray, parameters: ndarray, grad_y: ndarray, out: ndarray, grad_x: ndarray
) -> None:
    """Backpropagate through the pass that `forward` recorded.

    :param queue: task queue
    :param layers: (layer_count, 7) layer table
    :param tapes: as written by `forward`
    :param parameters: (parameter_count,)
    :param grad_y: (batch_size, out_features) gradient of the loss with respect to the outputs
    :param out: (parameter_count,) receives the gradient with respect to the parameters of `layers`
    :param grad_x: (block_count, n * LANES) receives the gradient with respect to the first n inputs, or zero for an
        input that is zero in the whole block; no rows to skip it
    """
    block_count, chunk_count = -(-len(grad_y) // LANES), 0
    for layer in layers:
        chunk_count += _count_chunks(layer[OUTPUTS])
    _backward_block(queue, block_count, (queue, parameters, layers, tapes, grad_y, grad_x))
    _reduce_gradient(queue, chunk_count, (layers, tapes[:block_count], out))
