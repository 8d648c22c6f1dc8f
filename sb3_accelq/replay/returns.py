"""n-step returns over a ring buffer of transitions."""

import numpy as np

from sb3_accelq.compilation import kernel


@kernel
def compute_n_step_returns(
    slots: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    discontinuities: np.ndarray,
    row_count: int,
    newest_row: int,
    gamma: float,
    last_slots: np.ndarray,
    reward_windows: np.ndarray,
    returns: np.ndarray,
    discounts: np.ndarray,
) -> None:
    """Accumulate up to `n_steps` rewards from each slot, stopping at the end of its trajectory.

    :param slots: (batch_size,) flat indices `row * n_envs + env`
    :param rewards: (n_rows, n_envs)
    :param dones: (n_rows, n_envs)
    :param timeouts: (n_rows, n_envs)
    :param discontinuities: (n_rows, n_envs) True where the next row does not continue this one
    :param row_count: number of filled rows
    :param newest_row: index of the last row written
    :param gamma: discount factor
    :param last_slots: output (batch_size,), the last slot of each window
    :param reward_windows: output (batch_size, n_steps), zero-initialized by the caller
    :param returns: output (batch_size,), the discounted sums
    :param discounts: output (batch_size,), the bootstrap discount: 0 after a termination, but not after a timeout
    """
    (n_rows, n_envs), n_steps = rewards.shape, reward_windows.shape[1]
    if n_steps < 1 or not rewards.shape == dones.shape == timeouts.shape == discontinuities.shape:
        raise ValueError("n_steps must be positive, and the buffer's rewards, dones and timeouts must have one shape")
    for i, slot in enumerate(slots):
        row, env = divmod(slot, n_envs)
        if not 0 <= row < min(row_count, n_rows):
            raise ValueError("A sampled index lies outside the filled part of the replay buffer")
        total, discount = 0.0, 1.0
        for step in range(n_steps):
            reward_windows[i, step] = rewards[row, env]
            total += discount * rewards[row, env]
            discount *= gamma
            is_last = step == n_steps - 1 or row == newest_row
            if is_last or dones[row, env] or timeouts[row, env] or discontinuities[row, env]:
                break
            row = row + 1 if row + 1 < n_rows else 0
        last_slots[i] = row * n_envs + env
        returns[i] = total
        discounts[i] = 0.0 if dones[row, env] and not timeouts[row, env] else discount
