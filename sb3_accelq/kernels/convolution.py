"""Forward and backward passes of Conv2d and ReLU layers on flat float32 arrays, with one channel per SIMD lane.

In game frames most pixels are background, and most hidden units are inactive. Each block of LANES images therefore has
a *reference* image, which is convolved once. For each sample, a layer reads only the *entries*: the inputs that can
differ from the reference's. Output positions whose window has no entry are skipped.

Entries and outputs are ordered by row, column and channel, so each row of a window is one range of entries.
"""

import numpy as np
from numpy import ndarray, uint64

from sb3_accelq.kernels.blocks import allocate_aligned, fill_array, transpose
from sb3_accelq.kernels.decorators import ZERO, f32, kernel, non_allocating_kernel
from sb3_accelq.kernels.linking import call_kernel
from sb3_accelq.kernels.matmul import LANES
from sb3_accelq.kernels.task_queue import parallel_task
from sb3_accelq.kernels.vectors import (
    broadcast,
    find_lowest_bit,
    get_nonzero_bits,
    has_different_lane,
    load_converted,
    load_unit,
    select_if_positive,
    store_unit,
)

# Columns of `layers`, which has one row per convolution. CHANNELS is a multiple of LANES.
IN_CHANNELS, IN_WIDTH, IN_POSITIONS, KERNEL_HEIGHT, KERNEL_WIDTH, ROW_STRIDE, COLUMN_STRIDE = range(7)
CHANNELS, WIDTH, POSITIONS, WEIGHT, BIAS = range(7, 12)
FIRST_ENTRY, FIRST_START, FIRST_OUTPUT, FIRST_POSITION = range(12, 16)  # a layer's offsets into a `Tape`
# Of one image: the entries' input indices and values, each input position's first entry, the pre-activations,
# which output positions were computed, and a list of those with their windows' origins that ends in -1.
Tape = tuple[ndarray, ndarray, ndarray, ndarray, ndarray, ndarray]
BLOCK_ROWS = LANES + 1  # tapes of a block, of which the reference's is the first
_CHUNK_SIZE = 16  # samples per task of the backward pass; constant, so that no sum depends on the number of threads


@kernel
def allocate_tapes(layers: ndarray, row_count: int) -> Tape:
    """Allocate uninitialized tapes.

    :param layers: (layer_count, 16) layer table
    :param row_count: number of tapes
    :return: a `Tape` with a leading axis of that length
    """
    last = layers[-1]
    entry_shape = row_count, last[FIRST_ENTRY] + last[IN_POSITIONS] * last[IN_CHANNELS] + 1
    return (
        np.empty(entry_shape, np.int32),
        np.empty(entry_shape, np.float32),
        np.empty((row_count, last[FIRST_START] + last[IN_POSITIONS] + 1), np.int32),
        allocate_aligned(row_count * _count_outputs(layers)).reshape(row_count, _count_outputs(layers)),
        np.empty((row_count, last[FIRST_POSITION] + last[POSITIONS]), np.bool_),
        np.empty((row_count, last[FIRST_POSITION] + last[POSITIONS] + 1, 2), np.int32),
    )


@non_allocating_kernel
def _count_outputs(layers: ndarray) -> int:
    return layers[-1, FIRST_OUTPUT] + layers[-1, POSITIONS] * layers[-1, CHANNELS]


@kernel
def _get_tape(tapes: Tape, row: int) -> Tape:
    return tapes[0][row], tapes[1][row], tapes[2][row], tapes[3][row], tapes[4][row], tapes[5][row]


@kernel
def _reorder_parameters(parameters: ndarray, order: ndarray) -> ndarray:
    result = allocate_aligned(len(order))
    for index in range(len(order)):
        result[index] = parameters[uint64(order[index])]
    return result


@non_allocating_kernel
def _list_pixels(layer: ndarray, image: ndarray, base: ndarray, scale: f32, deltas: ndarray, tape: Tape) -> None:
    """Write the first layer's entries, for `image - base`. `deltas` is a buffer of one vector per channel."""
    inputs, values, starts, channels, size = tape[0], tape[1], tape[2], layer[IN_CHANNELS], layer[IN_POSITIONS]
    count = 0
    for start in range(0, size, LANES):
        first, bits, differs = min(start, size - LANES), 0, False  # the last run overlaps the previous
        for channel in range(channels):
            differs |= has_different_lane(image, base, channel * size + first)
        for channel in range(channels * differs):
            delta = load_converted(image, channel * size + first) - load_converted(base, channel * size + first)
            store_unit(deltas, channel, delta * broadcast(scale))
            bits |= get_nonzero_bits(delta)
        if not bits and first == start:
            for lane in range(LANES):
                starts[uint64(first + lane)] = count
            continue
        for lane in range(start - first, LANES):
            starts[uint64(first + lane)] = count
            for channel in range(channels if bits >> lane & 1 else 0):
                number = deltas[uint64(channel * LANES + lane)]
                inputs[uint64(count)], values[uint64(count)] = (first + lane) * channels + channel, number
                count += number != 0
    starts[size] = count


@non_allocating_kernel
def _list_activations(layer: ndarray, below: ndarray, tape: Tape, reference: Tape, is_reference: bool) -> None:
    """Write the entries of `layer`, from the pre-activations of the layer `below` it."""
    (inputs, values, starts, outputs, is_computed, _), count = tape, layer[FIRST_ENTRY]
    vector_count, first_vector = below[CHANNELS] // LANES, below[FIRST_OUTPUT] // LANES
    for position in range(below[POSITIONS]):
        starts[uint64(layer[FIRST_START] + position)] = count
        if not is_computed[uint64(below[FIRST_POSITION] + position)]:
            continue
        for vector in range(position * vector_count, (position + 1) * vector_count):
            own, base = load_unit(outputs, first_vector + vector), load_unit(reference[3], first_vector + vector)
            own, base = select_if_positive(own, own), select_if_positive(base, base)
            bits = get_nonzero_bits(own + base)
            store_unit(values[count:], 0, own if is_reference else own - base)
            first = count
            while bits:  # compacts the vector in place
                lane, bits = find_lowest_bit(bits), bits & (bits - 1)
                inputs[uint64(count)], values[uint64(count)] = vector * LANES + lane, values[uint64(first + lane)]
                count += 1
    starts[layer[FIRST_START] + below[POSITIONS]] = count


@non_allocating_kernel
def _select_windows(layer: ndarray, tape: Tape, is_reference: bool) -> None:
    """List the output positions whose window has an entry, or all of the reference's, with their windows' origins."""
    starts, is_computed = tape[2][layer[FIRST_START] :], tape[4][layer[FIRST_POSITION] :]
    windows, count, position = tape[5][layer[FIRST_POSITION] :], 0, 0
    in_width, height, width = layer[IN_WIDTH], layer[KERNEL_HEIGHT], layer[KERNEL_WIDTH]
    for row in range(layer[POSITIONS] // layer[WIDTH]):
        top = row * layer[ROW_STRIDE] * in_width
        has_entries = starts[uint64(top + height * in_width)] > starts[uint64(top)]
        for column in range(layer[WIDTH]):
            origin, entry_count = top + column * layer[COLUMN_STRIDE], 0
            for line in range(height * has_entries):
                first = origin + line * in_width
                entry_count += starts[uint64(first + width)] - starts[uint64(first)]
            is_computed[uint64(position)] = is_required = is_reference | (entry_count > 0)
            windows[uint64(count), 0], windows[uint64(count), 1] = position, origin
            count, position = count + is_required, position + 1
    windows[count, 0] = -1


@non_allocating_kernel
def _convolve(layer: ndarray, weights: ndarray, tape: Tape, reference: Tape, is_reference: bool) -> None:
    """Compute the listed positions' pre-activations, one kernel row at a time so that its weights stay in the cache."""
    inputs, values, starts, outputs = tape[0], tape[1], tape[2][layer[FIRST_START] :], tape[3]
    in_channels, in_width, height, width = (
        layer[IN_CHANNELS],
        layer[IN_WIDTH],
        layer[KERNEL_HEIGHT],
        layer[KERNEL_WIDTH],
    )
    vector_count, windows = layer[CHANNELS] // LANES, tape[5][layer[FIRST_POSITION] :]
    for vector in range(vector_count):
        first_output, bias = layer[FIRST_OUTPUT] // LANES + vector, load_unit(weights, layer[BIAS] // LANES + vector)
        for line in range(height):
            first_term, index = layer[WEIGHT] // LANES + (vector * height + line) * width * in_channels, 0
            while windows[uint64(index), 0] >= 0:
                output = first_output + windows[uint64(index), 0] * vector_count
                first, index = windows[uint64(index), 1] + line * in_width, index + 1
                even = bias if is_reference and not line else load_unit(outputs if line else reference[3], output)
                odd, shift = broadcast(ZERO), first_term - first * in_channels  # two sums hide the adder's latency
                entry, stop = np.int64(starts[uint64(first)]), starts[uint64(first + width)]
                while entry + 1 < stop:
                    even += broadcast(values[uint64(entry)]) * load_unit(weights, shift + inputs[uint64(entry)])
                    odd += broadcast(values[uint64(entry + 1)]) * load_unit(weights, shift + inputs[uint64(entry + 1)])
                    entry += 2
                if entry < stop:
                    even += broadcast(values[uint64(entry)]) * load_unit(weights, shift + inputs[uint64(entry)])
                store_unit(outputs, output, even + odd)


@non_allocating_kernel
def _run_layers(layers: ndarray, weights: ndarray, tape: Tape, reference: Tape, is_reference: bool) -> None:
    for depth in range(len(layers)):
        if depth:
            _list_activations(layers[depth], layers[depth - 1], tape, reference, is_reference)
        _select_windows(layers[depth], tape, is_reference)
        _convolve(layers[depth], weights, tape, reference, is_reference)


@non_allocating_kernel
def _write_features(last: ndarray, tape: Tape, reference: Tape, buffer: ndarray, out: ndarray) -> None:
    """Complete the last layer's pre-activations from the reference's, and write its activations channels first."""
    vector_count, first_vector = last[CHANNELS] // LANES, last[FIRST_OUTPUT] // LANES
    for position in range(last[POSITIONS]):
        source = tape[3] if tape[4][last[FIRST_POSITION] + position] else reference[3]
        for vector in range(position * vector_count, (position + 1) * vector_count):
            value = load_unit(source, first_vector + vector)
            store_unit(tape[3], first_vector + vector, value)
            store_unit(buffer, vector, select_if_positive(value, value))
    transpose(buffer, last[CHANNELS], out, last[POSITIONS], last[POSITIONS], last[CHANNELS])


@parallel_task
def _forward_block(index: int, first_count: int, layers: ndarray, scale: f32, passes: tuple) -> None:
    """Run one block. The first `first_count` indices belong to the first pass."""
    weights, all_images, tapes, features = passes[int(index >= first_count)]
    block, is_recorded = index - first_count * (index >= first_count), len(tapes[0]) > 0
    images, first_row = all_images[block * LANES : (block + 1) * LANES], block * BLOCK_ROWS * is_recorded
    tapes = tapes if is_recorded else allocate_tapes(layers, 2)
    first, middle, last = images[0], images[len(images) // 2], images[-1]
    background, blank = np.empty_like(first), np.zeros_like(first)
    for pixel in range(len(first)):  # the majority of three, so that no outlier costs the other samples precision
        a, b, c, zero = first[pixel], middle[pixel], last[pixel], blank[pixel]
        background[pixel] = a if (a == b) | (a == c) else b if b == c else zero
    buffer = allocate_aligned(max(features.shape[1], layers[0, IN_CHANNELS] * LANES))
    reference = _get_tape(tapes, first_row)
    for sample in range(-1, len(images)):
        tape = _get_tape(tapes, first_row + (sample + 1 if is_recorded else int(sample >= 0)))
        image, base = (background, blank) if sample < 0 else (images[sample], background)
        call_kernel(_list_pixels, (layers[0], image, base, scale, buffer, tape))
        call_kernel(_run_layers, (layers, weights, tape, reference, sample < 0))
        if sample >= 0:
            call_kernel(_write_features, (layers[-1], tape, reference, buffer, features[block * LANES + sample]))


@kernel
def forward(
    queue: ndarray, layers: ndarray, orders: ndarray, tapes: Tape, scale: f32, first: tuple, second: tuple
) -> ndarray:
    """Run one or two forward passes, as `mlp.forward` does.

    :param queue: task queue
    :param layers: (layer_count, 16) layer table
    :param orders: (2, n) indices of the convolutions' parameters, with each weight tensor in the order
        (channels // LANES, row, column, in_channel, LANES). In the second row, each (LANES, LANES) tile is transposed.
    :param tapes: BLOCK_ROWS tapes for each block, which record the first pass for `backward`; no rows to disable
    :param scale: factor applied to the pixels
    :param first: parameters (parameter_count,) and uint8 or float32 images (batch_size, n_pixels) of the first pass
    :param second: the same for the second pass, with batch_size2 images; none to skip it
    :return: (batch_size + batch_size2, n_features), in the order of `nn.Flatten`
    """
    count, count2 = len(first[1]), len(second[1])
    features = np.empty((count + count2, layers[-1, CHANNELS] * layers[-1, POSITIONS]), np.float32)
    weights = _reorder_parameters(first[0], orders[0])
    weights2 = _reorder_parameters(second[0], orders[0]) if count2 else weights
    no_tapes = tapes[0][:0], tapes[1][:0], tapes[2][:0], tapes[3][:0], tapes[4][:0], tapes[5][:0]
    passes = (weights, first[1], tapes, features[:count]), (weights2, second[1], no_tapes, features[count:])
    block_count = -(-count // LANES)
    _forward_block(queue, block_count - (-count2 // LANES), (block_count, layers, scale, passes))
    return features


@non_allocating_kernel
def _backward_relu(
    layer: ndarray, is_last: bool, tape: Tape, reference: Tape, is_reference: bool, grads: tuple
) -> None:
    """Backpropagate through a layer's ReLU, and on to the bias or to the reference's pre-activations."""
    (grad_outputs, grad_weights, grad_reference), vector_count = grads, layer[CHANNELS] // LANES
    for position in range(layer[POSITIONS]):
        for vector in range(vector_count * (is_last or tape[4][uint64(layer[FIRST_POSITION] + position)])):
            output = layer[FIRST_OUTPUT] // LANES + position * vector_count + vector
            incoming, shared = load_unit(grad_outputs, output), load_unit(grad_reference, output)
            grad = select_if_positive(load_unit(tape[3], output), incoming)
            if is_reference:
                grad, bias = grad + shared, layer[BIAS] // LANES + vector
                store_unit(grad_weights, bias, load_unit(grad_weights, bias) + grad)
            else:  # a hidden layer passes on its activations minus the reference's
                base = broadcast(ZERO) if is_last else select_if_positive(load_unit(reference[3], output), incoming)
                store_unit(grad_reference, output, shared + (grad - base))
            store_unit(grad_outputs, output, grad)


@non_allocating_kernel
def _accumulate_weight_gradient(layer: ndarray, tape: Tape, grad_outputs: ndarray, grad_weights: ndarray) -> None:
    inputs, values, starts = tape[0], tape[1], tape[2][layer[FIRST_START] :]
    in_channels, in_width, height, width = (
        layer[IN_CHANNELS],
        layer[IN_WIDTH],
        layer[KERNEL_HEIGHT],
        layer[KERNEL_WIDTH],
    )
    vector_count, windows = layer[CHANNELS] // LANES, tape[5][layer[FIRST_POSITION] :]
    for vector in range(vector_count):
        first_output = layer[FIRST_OUTPUT] // LANES + vector
        for line in range(height):
            first_term, index = layer[WEIGHT] // LANES + (vector * height + line) * width * in_channels, 0
            while windows[uint64(index), 0] >= 0:
                grad = load_unit(grad_outputs, first_output + windows[uint64(index), 0] * vector_count)
                first, index = windows[uint64(index), 1] + line * in_width, index + 1
                for entry in range(starts[uint64(first)], starts[uint64(first + width)]):
                    term = first_term - first * in_channels + inputs[uint64(entry)]
                    total = load_unit(grad_weights, term) + broadcast(values[uint64(entry)]) * grad
                    store_unit(grad_weights, term, total)


@non_allocating_kernel
def _compute_input_gradient(layer: ndarray, below: ndarray, weights: ndarray, tape: Tape, grads: ndarray) -> None:
    """Write the gradient of the activations of the layer `below`, at the positions that it computed."""
    in_count, vector_count, first_input = (
        below[CHANNELS] // LANES,
        layer[CHANNELS] // LANES,
        below[FIRST_OUTPUT] // LANES,
    )
    is_computed, windows = tape[4][below[FIRST_POSITION] :], tape[5][layer[FIRST_POSITION] :]
    height, width = layer[KERNEL_HEIGHT], layer[KERNEL_WIDTH]
    for position in range(below[POSITIONS]):
        for part in range(in_count * is_computed[position]):
            store_unit(grads, first_input + position * in_count + part, broadcast(ZERO))
    for vector in range(vector_count):
        for line in range(height):
            first_term, index = layer[WEIGHT] // LANES + (vector * height + line) * width * in_count * LANES, 0
            while windows[uint64(index), 0] >= 0:
                output = layer[FIRST_OUTPUT] // LANES + windows[uint64(index), 0] * vector_count + vector
                first, index = windows[uint64(index), 1] + line * layer[IN_WIDTH], index + 1
                all_bits = get_nonzero_bits(load_unit(grads, output))
                for column in range(width):
                    for part in range(in_count * is_computed[uint64(first + column)]):
                        unit, term = first_input + (first + column) * in_count + part, column * in_count + part
                        total, bits = load_unit(grads, unit), all_bits
                        while bits:
                            lane, bits = find_lowest_bit(bits), bits & (bits - 1)
                            row = load_unit(weights, first_term + term * LANES + lane)
                            total += broadcast(grads[uint64(output * LANES + lane)]) * row
                        store_unit(grads, unit, total)


@non_allocating_kernel
def _backward_image(
    layers: ndarray, weights: ndarray, tape: Tape, reference: Tape, is_reference: bool, grads: tuple
) -> None:
    """Backpropagate the gradient of the last layer's activations, which is in `grads[0]`.

    `grads[1]` accumulates the gradient of the parameters, and `grads[2]` that of the reference's pre-activations.
    """
    for depth in range(len(layers) - 1, -1, -1):
        _backward_relu(layers[depth], depth == len(layers) - 1, tape, reference, is_reference, grads)
        _accumulate_weight_gradient(layers[depth], tape, grads[0], grads[1])
        if depth:
            _compute_input_gradient(layers[depth], layers[depth - 1], weights, tape, grads[0])


@parallel_task
def _backward_chunk(
    index: int, are_references: bool, count: int, layers: ndarray, weights: ndarray, tapes: Tape, all_grads: tuple
) -> None:
    """Backpropagate one chunk of samples, or else the reference of one block, whose chunks must have finished."""
    (grad_y, grad_weights, grad_references), last = all_grads, layers[-1]
    chunk = index * (LANES // _CHUNK_SIZE) if are_references else index
    (block, first), channels, positions = divmod(chunk * _CHUNK_SIZE, LANES), last[CHANNELS], last[POSITIONS]
    grads = allocate_aligned(_count_outputs(layers)), grad_weights[chunk], grad_references[chunk]
    reference, top = _get_tape(tapes, block * BLOCK_ROWS), grads[0][last[FIRST_OUTPUT] :]
    if are_references:
        fill_array(top, ZERO)
        for other in range(chunk + 1, min(chunk + LANES // _CHUNK_SIZE, len(grad_references))):
            _add_array(grads[2], grad_references[other])
        call_kernel(_backward_image, (layers, weights, reference, reference, are_references, grads))
        return
    fill_array(grads[1], ZERO)
    fill_array(grads[2], ZERO)
    size, by_sample = channels * positions, allocate_aligned(_CHUNK_SIZE * channels * positions)
    for position in range(positions):
        source = grad_y[block, position * LANES + first :]
        transpose(source, positions * LANES, by_sample[position * channels :], size, channels, _CHUNK_SIZE)
    for sample in range(min(_CHUNK_SIZE, count - chunk * _CHUNK_SIZE)):
        for vector in range(size // LANES):
            store_unit(top, vector, load_unit(by_sample, sample * size // LANES + vector))
        tape = _get_tape(tapes, block * BLOCK_ROWS + 1 + first + sample)
        call_kernel(_backward_image, (layers, weights, tape, reference, are_references, grads))


@non_allocating_kernel
def _add_array(total: ndarray, values: ndarray) -> None:
    for index in range(len(total)):
        total[index] += values[index]


@kernel
def backward(
    queue: ndarray,
    layers: ndarray,
    orders: ndarray,
    tapes: Tape,
    count: int,
    parameters: ndarray,
    grad_y: ndarray,
    out: ndarray,
) -> None:
    """Backpropagate through the pass that `forward` recorded.

    :param queue: task queue
    :param layers: (layer_count, 16) layer table
    :param orders: as for `forward`
    :param tapes: as written by `forward`
    :param count: that pass's number of images
    :param parameters: (parameter_count,)
    :param grad_y: (block_count, n_features * LANES) gradient of the loss with respect to the features
    :param out: (parameter_count,) its leading elements receive the gradient with respect to the convolutions
    """
    chunk_count, order = -(-count // _CHUNK_SIZE), orders[0]
    grad_weights = allocate_aligned(chunk_count * len(order)).reshape(chunk_count, len(order))
    grad_references = allocate_aligned(chunk_count * _count_outputs(layers)).reshape(chunk_count, -1)
    arguments = (
        count,
        layers,
        _reorder_parameters(parameters, orders[1]),
        tapes,
        (grad_y, grad_weights, grad_references),
    )
    for phase in range(2):
        _backward_chunk(queue, len(grad_y) if phase else chunk_count, (phase == 1, *arguments))
    total = grad_weights[0]
    for chunk in range(1, chunk_count):
        _add_array(total, grad_weights[chunk])
    for index in range(len(order)):
        out[uint64(order[index])] = total[index]
