"""Proportional prioritized replay (Schaul et al., 2016) on a sum tree."""

import numpy as np

from sb3_accelq.compilation import kernel

PRIORITY_FLOOR = 1e-6  # gives a transition with zero error a nonzero probability


class SumTree:
    """Sample slot i with probability proportional to `(abs(error_i) + PRIORITY_FLOOR) ** exponent`.

    :param capacity: number of slots
    :param exponent: priority exponent
    """

    def __init__(self, capacity: int, exponent: float) -> None:
        self.exponent = exponent
        self.max_priority = 1.0
        # Node k sums nodes 2k and 2k + 1; the second half holds the leaves.
        self.tree = np.zeros(2 << (capacity - 1).bit_length())

    @property
    def leaves(self) -> np.ndarray:
        """The priority of each slot, (capacity rounded up to a power of 2,)."""
        return self.tree[len(self.tree) // 2 :]

    def insert_range(self, start: int, count: int) -> None:
        """Give new transitions the maximum priority so far, so that each is sampled soon.

        :param start: first slot
        :param count: number of consecutive slots
        """
        _fill_range(self.tree, start, count, self.max_priority)

    def set_leaves(self, leaves: np.ndarray) -> None:
        """Set the priorities of the first slots.

        :param leaves: (n_slots,) priorities
        """
        _set_leaves(self.tree, leaves)

    def update_priorities(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Set priorities from TD errors. Non-finite errors are skipped.

        :param slots: (batch_size,) int64
        :param errors: (batch_size,) TD errors
        """
        self.max_priority = max(self.max_priority, _update_priorities(self.tree, slots, errors, self.exponent))

    def sample_slots(self, uniforms: np.ndarray, importance_exponent: float) -> tuple[np.ndarray, np.ndarray]:
        """Sample one slot from each of `batch_size` equal strata of the total priority.

        :param uniforms: (batch_size,) random numbers in [0, 1)
        :param importance_exponent: exponent of the importance weights
        :return: the slots, and importance weights with a maximum of 1, each (batch_size,)
        """
        weights = np.empty(len(uniforms), np.float32)
        return _sample_slots(self.tree, uniforms, importance_exponent, weights), weights


@kernel
def _set_leaf(tree: np.ndarray, slot: int, priority: float) -> None:
    node = len(tree) // 2 + slot
    tree[node] = priority
    while node > 1:
        priority += tree[node ^ 1]  # recomputed from the children, so rounding errors never accumulate
        node >>= 1
        tree[node] = priority


@kernel
def _fill_range(tree: np.ndarray, start: int, count: int, priority: float) -> None:
    for slot in range(start, start + count):
        _set_leaf(tree, slot, priority)


@kernel
def _set_leaves(tree: np.ndarray, leaves: np.ndarray) -> None:
    for slot, priority in enumerate(leaves):
        _set_leaf(tree, slot, priority)


@kernel
def _update_priorities(tree: np.ndarray, slots: np.ndarray, errors: np.ndarray, exponent: float) -> float:
    if len(errors) != len(slots) or slots.min() < 0 or slots.max() >= len(tree) // 2:
        raise ValueError("errors must have one entry for each of slots, and slots must lie within the buffer")
    max_priority = 0.0
    for i, slot in enumerate(slots):
        if np.isfinite(errors[i]):
            priority = (abs(errors[i]) + PRIORITY_FLOOR) ** exponent
            max_priority = max(max_priority, priority)
            _set_leaf(tree, slot, priority)
    return max_priority


@kernel
def _sample_slots(
    tree: np.ndarray, uniforms: np.ndarray, importance_exponent: float, weights: np.ndarray
) -> np.ndarray:
    count, first_leaf = len(uniforms), len(tree) // 2
    mass = (np.arange(count) + uniforms) * (tree[1] / count)
    nodes = np.ones(count, np.int64)
    # All samples descend together, so their cache misses overlap.
    while nodes[0] < first_leaf:
        for i in range(count):
            left = 2 * nodes[i]
            go_right = (mass[i] >= tree[left]) & (tree[left + 1] > 0)
            mass[i] -= go_right * tree[left]
            nodes[i] = left + go_right
    priorities = tree[nodes]
    min_priority = priorities.min()
    for i in range(count):
        weights[i] = (min_priority / priorities[i]) ** importance_exponent
    return nodes - first_leaf
