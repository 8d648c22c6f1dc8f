"""The kernels' representation of features.

Weights have shape (n_blocks, width), and phi(x, a) is zero outside one block. A state's features are either one row
shared by all actions, with one block per action, or one row per action, all in block 0. They are computed from a code:
the float64 vector that the replay buffer stores for an observation.

The kernels take `phi`, a (n_slots, n_rows, width) buffer in which each slot holds the features of one state.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_accelq.compilation import compiler

ONE_HOT, GAUSSIAN, TABLE, PRECOMPUTED = range(4)

# Reassociation lets sums use vector instructions, and unlike full fastmath it preserves NaN and infinity.
kernel = compiler("linear", "envs", math="reordered", allocates=False)
inline_kernel = compiler("linear", "envs", inline=True)


class Encoding(NamedTuple):
    """The map from codes to features.

    :param kind: `ONE_HOT`, `GAUSSIAN`, `TABLE`, or `PRECOMPUTED` if the code already is the features
    :param n_actions: number of actions
    :param n_blocks: number of weight blocks
    :param n_rows: feature rows per state: 1 or `n_actions`
    :param width: number of weights per block
    :param table: (n_states, n_rows, width) features for `TABLE`, or (2, n_dimensions, n_cells) centers and inverse
        standard deviations for `GAUSSIAN`
    """

    kind: int
    n_actions: int
    n_blocks: int
    n_rows: int
    width: int
    table: np.ndarray

    def is_one_hot(self) -> bool:
        """Check whether each state-action pair selects at most one weight.

        :return: True for `ONE_HOT`, and for a table of one-hot rows
        """
        if self.kind == TABLE:
            return bool(np.isin(self.table, (0, 1)).all() and (self.table.sum(axis=-1) <= 1).all())
        return self.kind == ONE_HOT


@inline_kernel
def compute_features(encoding: Encoding, codes: np.ndarray, index: int, phi: np.ndarray, slot: int) -> int:
    """Write the features of `codes[index]` to `phi[slot]`.

    :param encoding: the feature map
    :param codes: (n, code_size) codes
    :param index: row of `codes`
    :param phi: (n_slots, n_rows, width) output buffer
    :param slot: slot of `phi`
    :return: index of the state's first weight block
    """
    table, first_block = encoding.table, 0
    if encoding.kind == ONE_HOT:
        phi[slot, 0, 0] = 1.0
        first_block = int(codes[index, 0]) * encoding.n_actions
    elif encoding.kind == GAUSSIAN:
        _compute_gaussian_features(table, codes, index, phi, slot)
    elif encoding.kind == TABLE:
        state = int(codes[index, 0])
        for row in range(encoding.n_rows):
            for k in range(encoding.width):
                phi[slot, row, k] = table[state, row, k]
    else:
        for row in range(encoding.n_rows):
            for k in range(encoding.width):
                phi[slot, row, k] = codes[index, row * encoding.width + k]
    return first_block


@kernel
def _compute_gaussian_features(table: np.ndarray, codes: np.ndarray, index: int, phi: np.ndarray, slot: int) -> None:
    """Build the grid as an outer product of one-dimensional Gaussians, which needs few exponentials."""
    n_cells, size, squared_norm = table.shape[2], 1, 1.0
    phi[slot, 0, 0] = 1.0
    for axis in range(table.shape[1] - 1, -1, -1):
        value, min_distance, sum_of_squares = codes[index, axis], np.inf, 0.0
        for cell in range(n_cells):
            min_distance = min(min_distance, ((value - table[0, axis, cell]) * table[1, axis, cell]) ** 2)
        for cell in range(n_cells - 1, -1, -1):
            # Relative to the nearest center, so that the features of a distant state do not underflow to zero.
            factor = math.exp((min_distance - ((value - table[0, axis, cell]) * table[1, axis, cell]) ** 2) / 2)
            sum_of_squares += factor * factor
            offset = np.uint64(cell * size)
            for k in range(np.uint64(size)):
                phi[slot, 0, offset + k] = factor * phi[slot, 0, k]
        size *= n_cells
        squared_norm *= sum_of_squares
    scale = 1 / math.sqrt(squared_norm)
    for k in range(size):
        phi[slot, 0, k] *= scale


@inline_kernel
def _get_row_and_block(phi: np.ndarray, first_block: int, action: int) -> tuple[int, int]:
    return (0, first_block + action) if phi.shape[1] == 1 else (action, first_block)


@inline_kernel
def compute_q_value(weights: np.ndarray, vector: int, phi: np.ndarray, slot: int, block: int, action: int) -> float:
    """Compute `weights[vector] . phi(x, action)`.

    :param weights: (n_vectors, n_blocks, width) weights
    :param vector: index of the weight vector
    :param phi: (n_slots, n_rows, width) features
    :param slot: the slot that holds state x
    :param block: index of the state's first weight block
    :param action: action index
    :return: the dot product
    """
    row, action_block = _get_row_and_block(phi, block, action)
    total = 0.0
    for k in range(phi.shape[2]):
        total += weights[vector, action_block, k] * phi[slot, row, k]
    return total


@inline_kernel
def add_features(
    out: np.ndarray, vector: int, phi: np.ndarray, slot: int, block: int, action: int, scale: float
) -> None:
    """Compute `out[vector] += scale * phi(x, action)` in place.

    :param out: (n_vectors, n_blocks, width) weights
    :param vector: index of the weight vector
    :param phi: (n_slots, n_rows, width) features
    :param slot: the slot that holds state x
    :param block: index of the state's first weight block
    :param action: action index
    :param scale: scalar multiplier
    """
    row, action_block = _get_row_and_block(phi, block, action)
    for k in range(phi.shape[2]):
        out[vector, action_block, k] += scale * phi[slot, row, k]


@compiler()
def compute_q_values(encoding: Encoding, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the Q-values of a batch of codes.

    :param encoding: the feature map
    :param codes: (n, code_size) codes
    :param weights: (n_vectors, n_blocks, width) weights, of which the first vector is used
    :return: (n, n_actions) Q-values
    """
    phi, q = np.empty((1, encoding.n_rows, encoding.width)), np.empty((len(codes), encoding.n_actions))
    for index in range(len(codes)):
        first_block = compute_features(encoding, codes, index, phi, 0)
        for action in range(encoding.n_actions):
            q[index, action] = compute_q_value(weights, 0, phi, 0, first_block, action)
    return q


@compiler()
def compute_dense_features(encoding: Encoding, codes: np.ndarray) -> np.ndarray:
    """Compute the full feature vectors of a batch of codes.

    :param encoding: the feature map
    :param codes: (n, code_size) codes
    :return: (n, n_actions, n_blocks * width) features
    """
    phi = np.empty((1, encoding.n_rows, encoding.width))
    dense = np.zeros((len(codes), encoding.n_actions, encoding.n_blocks, encoding.width))
    for index in range(len(codes)):
        first_block = compute_features(encoding, codes, index, phi, 0)
        for action in range(encoding.n_actions):
            add_features(dense[index], action, phi, 0, first_block, action, 1.0)
    return dense.reshape(len(codes), encoding.n_actions, -1)
