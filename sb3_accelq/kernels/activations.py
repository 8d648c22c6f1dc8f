"""Activation functions and layer normalization on blocks."""

import numpy as np
from numpy import ndarray

from sb3_accelq.kernels.blocks import fill_array
from sb3_accelq.kernels.decorators import HALF, ONE, TWO, ZERO, f32, kernel, ordered_kernel
from sb3_accelq.kernels.matmul import LANES
from sb3_accelq.kernels.vectors import broadcast, load_unit, store_unit, sum_lanes

IDENTITY, RELU, LEAKY_RELU, ELU, TANH, SIGMOID, SILU, GELU = range(8)
NORM_EPS, LEAKY_SLOPE = 1e-5, 0.01  # torch's defaults


@ordered_kernel
def _exp(x: np.float32) -> np.float32:
    """Compute exp to float32 precision. A libm call would prevent vectorization of the calling loop."""
    x = min(max(x, f32(-80)), f32(80))
    n = np.floor(x * f32(1.442695041) + HALF)
    r = x - n * f32(0.693359375) + n * f32(2.12194440e-4)  # ln 2 in two parts
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = ONE + r * (ONE + r * (HALF + r * (f32(1 / 6) + r * tail)))
    return series * np.int32((np.int32(n) + 127) << 23).view(np.float32)


@ordered_kernel
def apply_activation(kind: int, values: ndarray, derivatives: ndarray) -> None:
    """Apply an activation function in place and store its derivative.

    :param kind: one of the constants IDENTITY to GELU
    :param values: (size,) pre-activations, replaced by the activations
    :param derivatives: (size,) output; not written for IDENTITY
    """
    if kind == RELU or kind == LEAKY_RELU:  # noqa: SIM109 (Numba is faster without the tuple)
        negative_slope = ZERO if kind == RELU else f32(LEAKY_SLOPE)
        for i in range(len(values)):
            derivatives[i] = derivative = ONE if values[i] > 0 else negative_slope
            values[i] *= derivative
    elif kind == ELU:
        for i in range(len(values)):
            x = values[i]
            derivatives[i] = derivative = _exp(min(x, ZERO))
            values[i] = derivative - ONE if x <= 0 else x
    elif kind == TANH:
        for i in range(len(values)):
            values[i] = y = ONE - TWO / (_exp(TWO * values[i]) + ONE)
            derivatives[i] = ONE - y * y
    elif kind == SIGMOID:
        for i in range(len(values)):
            values[i] = y = ONE / (ONE + _exp(-values[i]))
            derivatives[i] = y * (ONE - y)
    elif kind == SILU:
        for i in range(len(values)):
            gate = ONE / (ONE + _exp(-values[i]))
            values[i] = y = values[i] * gate
            derivatives[i] = gate + y * (ONE - gate)
    elif kind == GELU:
        for i in range(len(values)):
            x = values[i]
            # Tail probability of the normal distribution: Abramowitz and Stegun, 26.2.17.
            density, t = f32(0.3989422804) * _exp(-HALF * x * x), ONE / (ONE + f32(0.2316419) * abs(x))
            high_order = f32(1.781477937) + t * (f32(-1.821255978) + t * f32(1.330274429))
            tail = density * t * (f32(0.319381530) + t * (f32(-0.356563782) + t * high_order))
            gate = ONE - tail if x > 0 else tail
            values[i], derivatives[i] = x * gate, gate + x * density


@kernel
def apply_layer_norm(values: ndarray, affine: ndarray, normalized: ndarray, inverse_std: ndarray, lanes: int) -> None:
    """Apply layer normalization in place.

    :param values: (size * lanes,) inputs, replaced by the outputs
    :param affine: `size` gains followed by `size` biases
    :param normalized: (size * lanes,) output, the values before the affine transform
    :param inverse_std: output; its first `lanes` elements receive each sample's inverse standard deviation
    :param lanes: number of samples, 1 or LANES
    """
    size = len(values) // lanes
    x, y, mean = values.reshape(size, lanes), normalized.reshape(size, lanes), np.zeros(lanes, np.float32)
    fill_array(inverse_std[:lanes], ZERO)
    for unit in range(size):
        for lane in range(lanes):
            mean[lane] += x[unit, lane]
    mean /= f32(size)
    for unit in range(size):
        for lane in range(lanes):
            inverse_std[lane] += (x[unit, lane] - mean[lane]) ** 2
    for lane in range(lanes):
        inverse_std[lane] = ONE / np.sqrt(inverse_std[lane] / f32(size) + f32(NORM_EPS))
    for unit in range(size):
        gain, bias = affine[unit], affine[size + unit]
        for lane in range(lanes):
            y[unit, lane] = standardized = (x[unit, lane] - mean[lane]) * inverse_std[lane]
            x[unit, lane] = standardized * gain + bias


@kernel
def backward_layer_norm(
    grads: ndarray, affine: ndarray, grad_affine: ndarray, normalized: ndarray, inverse_std: ndarray
) -> None:
    """Backpropagate through layer normalization in place.

    :param grads: (size * LANES,) gradient with respect to the outputs, replaced by that with respect to the inputs
    :param affine: `size` gains followed by `size` biases
    :param grad_affine: (2 * size,) accumulator of the gradient with respect to `affine`
    :param normalized: (size * LANES,) from `apply_layer_norm`
    :param inverse_std: (LANES,) from `apply_layer_norm`
    """
    size = len(grads) // LANES
    total = dot = broadcast(ZERO)
    for unit in range(size):
        grad, value, gain = load_unit(grads, unit), load_unit(normalized, unit), broadcast(affine[unit])
        grad_affine[unit] += sum_lanes(grad * value)
        grad_affine[size + unit] += sum_lanes(grad)
        total, dot = total + grad * gain, dot + grad * gain * value
    weight, scale = broadcast(ONE / f32(size)), load_unit(inverse_std, 0)
    for unit in range(size):
        grad = load_unit(grads, unit) * broadcast(affine[unit])
        store_unit(grads, unit, scale * (grad - weight * (total + load_unit(normalized, unit) * dot)))
