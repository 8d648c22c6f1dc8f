"""The optimizer step of an embedding table, whose cost depends only on the rows that a batch uses."""

import numpy as np
from numpy import ndarray

from sb3_accelq.kernels.decorators import ZERO, f32, kernel
from sb3_accelq.kernels.matmul import LANES


@kernel
def update_rows(
    table: ndarray,
    exp_avg_sq: ndarray,
    indices: ndarray,
    order: ndarray,
    grad_blocks: ndarray,
    options: tuple[float, ...],
) -> None:
    """Move each used row at once by all that Adam's momentum would spread over the following steps.

    :param table: (row_count, width), updated in place
    :param exp_avg_sq: (row_count, width) second moment, which decays only when its row is used
    :param indices: (batch_size,) rows, which may repeat
    :param order: (batch_size,) the permutation that sorts them
    :param grad_blocks: (block_count, width * LANES) gradient with respect to the looked-up rows
    :param options: the arguments of `apply_adam_step` from `lr` on. Weight decay doesn't apply.
    """
    lr, beta2, eps, width = f32(options[0]), f32(options[2]), f32(options[3]), table.shape[1]
    gradient = np.zeros(width, np.float32)
    for rank, sample in enumerate(order):
        for column in range(width):
            gradient[column] += grad_blocks[sample // LANES, column * LANES + sample % LANES]
        row = indices[sample]
        if rank + 1 < len(order) and indices[order[rank + 1]] == row:
            continue
        for column in range(width):
            exp_avg_sq[row, column] = v = beta2 * exp_avg_sq[row, column] + (1 - beta2) * gradient[column] ** 2
            table[row, column] -= lr * gradient[column] / (np.sqrt(v) + eps)
            gradient[column] = ZERO
