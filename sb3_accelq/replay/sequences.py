"""Sequences of consecutive rows of a replay buffer."""

import numpy as np

from sb3_accelq.compilation import kernel


@kernel
def expand_sequences(
    first_slots: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    discontinuities: np.ndarray,
    row_count: int,
    newest_row: int,
    continues: np.ndarray,
) -> np.ndarray:
    """List the slots of sequences of fixed length.

    A sequence runs on across the end of an episode and wraps around at the newest row, so that uniform first slots
    cover all rows equally at every position. `continues` marks those boundaries.

    :param first_slots: (n_sequences,) flat indices `row * n_envs + env`
    :param dones: (n_rows, n_envs)
    :param timeouts: (n_rows, n_envs)
    :param discontinuities: (n_rows, n_envs) True where the next row does not continue this one
    :param row_count: number of filled rows
    :param newest_row: index of the last row written
    :param continues: output (length, n_sequences), 1 where the next position is the same trajectory's next step
    :return: (length * n_sequences,) slots, position by position
    """
    (length, n_sequences), n_envs = continues.shape, dones.shape[1]
    slots = np.empty(length * n_sequences, np.int64)
    for sequence, first_slot in enumerate(first_slots):
        row, env = divmod(first_slot, n_envs)
        for position in range(length):
            slots[position * n_sequences + sequence] = row * n_envs + env
            is_last = position == length - 1 or row == newest_row
            continues[position, sequence] = not (
                is_last or dones[row, env] or timeouts[row, env] or discontinuities[row, env]
            )
            row = row + 1 if row + 1 < row_count else 0
    return slots
