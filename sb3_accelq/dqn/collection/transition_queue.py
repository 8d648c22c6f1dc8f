"""Realignment of transitions when some envs of a vector step have none."""

from typing import Any

import numpy as np
import optree

CAPACITY = 32  # rows that one env may be ahead of the slowest


class TransitionQueue:
    """One FIFO queue for each env, because a replay buffer's row needs a transition from every env.

    :param n_envs: number of envs
    """

    def __init__(self, n_envs: int) -> None:
        self._tails, self._head = np.zeros(n_envs, np.int64), 0
        self._structure: optree.PyTreeSpec | None = None
        self._rings: list[np.ndarray] = []

    def exchange_row(self, row: Any, is_valid: np.ndarray) -> Any:
        """Enqueue the valid entries of a row, and dequeue the oldest complete row.

        An env whose queue is full loses its entry, whatever that holds, so the loss adds no bias.

        :param row: nested tuples and dicts of arrays of shape (n_envs, ...)
        :param is_valid: (n_envs,) False for each env that has no transition
        :return: a row of the same structure, or None if an env's queue is empty
        """
        leaves, structure = optree.tree_flatten(row)
        if structure != self._structure:
            self._structure, self._tails[:] = structure, self._head
            self._rings = [np.empty((CAPACITY, *leaf.shape), leaf.dtype) for leaf in leaves]
        envs = np.flatnonzero(is_valid & (self._tails < self._head + CAPACITY))
        for ring, leaf in zip(self._rings, leaves, strict=True):
            ring[self._tails[envs] % CAPACITY, envs] = leaf[envs]
        self._tails[envs] += 1
        if self._tails.min() == self._head:
            return None
        index, self._head = self._head % CAPACITY, self._head + 1
        return structure.unflatten(ring[index].copy() for ring in self._rings)
