"""Detection of Q-values that exceed the bound implied by the rewards and the initial weights."""

import math
from dataclasses import dataclass

import numpy as np

from sb3_accelq.linear.kernels import MAX_REWARD, MAX_SQUARED_NORM, MAX_VALUE, LearnerState


@dataclass
class DivergenceMonitor:
    """Compares the Q-values of each chunk of updates with their expected bound. The field names are saved in files.

    :param given_norm: the largest norm of weights that the user set
    :param last_norm: the norm of the weights after the previous chunk
    :param largest_return: the largest bound on the absolute return, over all values of `gamma` so far
    """

    given_norm: float = 0.0
    last_norm: float = 0.0
    largest_return: float = 0.0

    def begin_chunk(self, state: LearnerState) -> None:
        """Reset the maximum Q-value, and treat any change of the weights since the previous chunk as the user's.

        :param state: the learner's state before the updates
        """
        if (norm := _compute_max_block_norm(state.weights)) != self.last_norm:
            self.given_norm, self.last_norm = max(self.given_norm, norm), norm
        state.maxima[MAX_VALUE] = 0

    def end_chunk(self, state: LearnerState) -> None:
        """Record the norm of the weights.

        :param state: the learner's state after the updates and any rollback
        """
        self.last_norm = _compute_max_block_norm(state.weights)

    def compute_value_ratio(self, state: LearnerState, gamma: float) -> float:
        """Compare the chunk's largest absolute Q-value with the bound.

        :param state: the learner's state after the updates
        :param gamma: the chunk's discount factor
        :return: that value divided by the bound, or infinity if the weights are not finite
        """
        if not np.isfinite(state.weights).all():
            return math.inf
        value, reward, squared_norm = state.maxima[[MAX_VALUE, MAX_REWARD, MAX_SQUARED_NORM]].tolist()
        # An update adds at most one reward to a value, so the update count bounds the horizon even if gamma is 1.
        horizon = min(1 / (1 - gamma) if gamma < 1 else math.inf, int(state.n_updates[0]))
        self.largest_return = max(self.largest_return, reward * horizon)
        bound = self.largest_return + self.given_norm * math.sqrt(squared_norm)
        return value / bound if bound else 0.0


def _compute_max_block_norm(weights: np.ndarray) -> float:
    """Return the largest norm of a weight block, which bounds the Q-value of unit-norm features."""
    with np.errstate(over="ignore"):
        return math.sqrt(np.einsum("ijk,ijk->ij", weights, weights).max())
