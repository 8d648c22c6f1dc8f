"""Writing of one row of a replay buffer's columns."""

import numpy as np

from sb3_accelq.compilation import compiler

_kernel = compiler(allocates=False)


@_kernel
def write_outcomes(
    row: int,
    reward: np.ndarray,
    done: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    discontinuities: np.ndarray,
) -> None:
    """Store each env's reward and episode end, and clear the row's other flags.

    :param row: index of the row
    :param reward: (n_envs,) float32
    :param done: (n_envs,) bool
    :param rewards: (n_rows, n_envs)
    :param dones: (n_rows, n_envs)
    :param timeouts: (n_rows, n_envs)
    :param discontinuities: (n_rows, n_envs)
    """
    if not (rewards.shape == dones.shape == timeouts.shape == discontinuities.shape and 0 <= row < len(rewards)):
        raise ValueError("The buffer's rewards, dones and timeouts must have one shape, and contain the row pos")
    if not len(reward) == len(done) == rewards.shape[1]:
        raise ValueError("reward and done must have one value for each env")
    for env in range(len(reward)):
        rewards[row, env], dones[row, env] = reward[env], done[env]
        timeouts[row, env], discontinuities[row, env] = 0, False


@_kernel
def mark_discontinuities(row: int, signatures: np.ndarray, discontinuities: np.ndarray) -> None:
    """Mark the previous row wherever its next observation differs from a row's observation.

    :param row: index of the row, which `write_outcomes` has accepted
    :param signatures: (2, n_rows, n_envs, byte_count) uint8, which identify the observations and the next observations
    :param discontinuities: (n_rows, n_envs)
    """
    if signatures.shape[1:3] != discontinuities.shape:
        raise ValueError("The buffer's observations and rewards must have the same numbers of rows and envs")
    for env in range(signatures.shape[2]):
        current, previous, difference = signatures[0, row, env], signatures[1, row - 1, env], np.uint8(0)
        for index in range(len(current)):
            difference |= current[index] ^ previous[index]
        if difference:
            discontinuities[row - 1, env] = True
