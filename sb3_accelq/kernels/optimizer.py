"""Gradient norm, Adam and the Polyak update on flat parameter vectors."""

import math

import numpy as np
from numpy import ndarray

from sb3_accelq.kernels.decorators import ONE, ZERO, f32, kernel
from sb3_accelq.kernels.task_queue import parallel_task

_CHUNK_SIZE = 8192  # parameters per task


@parallel_task
def _sum_squares(index: int, gradient: ndarray, sums: ndarray) -> None:
    chunk, total = gradient[index * _CHUNK_SIZE : (index + 1) * _CHUNK_SIZE], ZERO
    for i in range(len(chunk)):
        total += chunk[i] * chunk[i]
    sums[index] = total


@kernel
def compute_gradient_norm(queue: ndarray, gradient: ndarray) -> float:
    """Compute the L2 norm of a gradient.

    :param queue: task queue
    :param gradient: (parameter_count,)
    :return: the norm, which does not depend on the number of threads
    """
    sums = np.empty(-(-len(gradient) // _CHUNK_SIZE), np.float32)
    _sum_squares(queue, len(sums), (gradient, sums))
    return math.sqrt(sums.sum())


@parallel_task
def _update_chunk(index: int, vectors: tuple[ndarray, ...], scalars: tuple[np.float32, ...]) -> None:
    clip, step_size, correction, l2, decay, epsilon, weight1, beta2, weight2 = scalars
    chunk = slice(index * _CHUNK_SIZE, (index + 1) * _CHUNK_SIZE)
    parameters, gradient = vectors[0][chunk], vectors[1][chunk]
    exp_avg, exp_avg_sq = vectors[2][chunk], vectors[3][chunk]
    for i in range(len(gradient) if clip < 1 else 0):
        gradient[i] *= clip
    for i in range(len(parameters)):
        g = gradient[i] + l2 * parameters[i]
        m = exp_avg[i] + weight1 * (g - exp_avg[i])
        v = beta2 * exp_avg_sq[i] + weight2 * g * g
        # Flush to zero: an inactive unit's moments would decay into subnormal numbers, which are slow.
        exp_avg[i] = m = ZERO if abs(m) < f32(1e-30) else m
        exp_avg_sq[i] = v = ZERO if v < f32(1e-34) else v
        parameters[i] = parameters[i] * decay - step_size * m / (np.sqrt(v) * correction + epsilon)


@kernel
def apply_adam_step(
    queue: ndarray,
    parameters: ndarray,
    gradient: ndarray,
    exp_avg: ndarray,
    exp_avg_sq: ndarray,
    steps: ndarray,
    clip: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    coupled_decay: float,
    decoupled_decay: float,
) -> None:
    """Clip the gradient and apply one step of `torch.optim.Adam`. All arrays are updated in place.

    :param queue: task queue
    :param parameters: (parameter_count,)
    :param gradient: (parameter_count,)
    :param exp_avg: (parameter_count,) first moment
    :param exp_avg_sq: (parameter_count,) second moment
    :param steps: (tensor_count,) step counters, all equal
    :param clip: factor on the gradient, at most 1
    :param lr: learning rate
    :param beta1: decay rate of the first moment
    :param beta2: decay rate of the second moment
    :param eps: term added to the denominator
    :param coupled_decay: L2 penalty, as in Adam's `weight_decay`
    :param decoupled_decay: weight decay, as in AdamW
    """
    steps += ONE
    step = np.float64(steps[0])
    step_size, correction = f32(lr / (1 - beta1**step)), f32(1 / math.sqrt(1 - beta2**step))
    l2, decay, epsilon = f32(coupled_decay), f32(1 - lr * decoupled_decay), f32(eps)
    scalars = f32(clip), step_size, correction, l2, decay, epsilon, f32(1 - beta1), f32(beta2), f32(1 - beta2)
    _update_chunk(queue, -(-len(parameters) // _CHUNK_SIZE), ((parameters, gradient, exp_avg, exp_avg_sq), scalars))


@kernel
def apply_clipped_step(
    queue: ndarray, parameters: ndarray, state: tuple[ndarray, ...], options: tuple[float, ...], max_norm: float
) -> float:
    """Clip the gradient by its norm, and apply an Adam step if that is finite.

    :param queue: task queue
    :param parameters: (parameter_count,)
    :param state: the arguments of `apply_adam_step` from `gradient` to `steps`
    :param options: those from `lr` on
    :param max_norm: the gradient is clipped to this L2 norm
    :return: the norm before clipping
    """
    norm = compute_gradient_norm(queue, state[0])
    if math.isfinite(norm):
        apply_adam_step(queue, parameters, *state, min(max_norm / (norm + 1e-6), 1.0), *options)
    return norm


@kernel
def update_polyak(target: ndarray, online: ndarray, tau: float) -> None:
    """Compute `target += tau * (online - target)` in place.

    :param target: (parameter_count,)
    :param online: (parameter_count,)
    :param tau: interpolation coefficient
    """
    weight = f32(tau)
    for i in range(len(target)):
        target[i] += weight * (online[i] - target[i])
