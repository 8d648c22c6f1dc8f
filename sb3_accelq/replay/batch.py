"""The training batch, common to all replay buffers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

BatchObservation = Any  # a tree of arrays or of tensors, or a FrameView


class Batch(NamedTuple):
    """Transitions whose TD target is `rewards + discounts * V(next_observations)`.

    In a batch of sequences, the rewards, discounts, next observations and next masks have a row for every position of
    every sequence, position by position. The other fields cover only the leading rows, which are trained on.
    """

    observations: BatchObservation  # (batch_size, *observation_space.shape)
    actions: np.ndarray  # (batch_size, *action_space.shape)
    rewards: np.ndarray  # (batch_size,) n-step returns
    discounts: np.ndarray  # (batch_size,), 0 after a terminal state
    next_observations: BatchObservation
    weights: np.ndarray  # (batch_size,) importance weights
    masks: np.ndarray | None = None  # (batch_size, n_outputs), True for legal actions
    next_masks: np.ndarray | None = None
    slots: np.ndarray | None = None  # (batch_size,) flat buffer indices `row * n_envs + env`
    shifts: np.ndarray | None = None  # pixel offsets of the random shift augmentation
    sequence_actions: np.ndarray | None = None  # the actions at every position
    continues: np.ndarray | None = None  # (length, n_sequences), 1 where the next position is the next step

    def map_observations(self, function: Callable[[BatchObservation], BatchObservation]) -> "Batch":
        """Transform the observations and the next observations.

        :param function: takes and returns a tree of observations
        :return: a new batch
        """
        return self._replace(
            observations=function(self.observations), next_observations=function(self.next_observations)
        )
