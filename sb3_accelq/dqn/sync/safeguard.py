"""The test that decides, at each target update, whether momentum is applied."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

TOLERANCE = 0.1  # of a typical reward; while values propagate, a longer step leaves a larger residual
MAX_CONTRACTION = 0.999  # gamma = 1 guarantees no contraction, but the bound must still decay


def compute_probe_size(trained_count: int) -> int:
    """Choose the size of the batch for the test, so that frequent tests cost less than the training between them.

    :param trained_count: transitions trained on since the previous target update
    :return: the batch size
    """
    return min(max(trained_count // 8, 32), 256)


def estimate_typical_reward(rewards: np.ndarray, max_reward: float) -> float:
    """Estimate the rewards' magnitude robustly: relative to a rare large reward, every residual would look small.

    :param rewards: (batch_size,)
    :param max_reward: the largest absolute reward so far
    :return: the median magnitude of the non-zero rewards, at most `max_reward`
    """
    magnitudes = abs(rewards[rewards != 0])
    return min(float(np.median(magnitudes)), max_reward) if len(magnitudes) else max_reward


class Safeguard(NamedTuple):
    """Two tests of the accelerated target's mean absolute Bellman residual. The fields' order is part of the format.

    Its excesses over the Polyak step's residual, summed over the run, must stay within a tolerance. It must also be
    within the bound that exact value iteration obeys, which prevents harm that shows only at later updates.
    """

    typical_reward: float = 0.0  # the largest so far
    bound: float = 0.0
    total_excess: float = 0.0

    def advance_bound(self, reward: float, contraction: float) -> "Safeguard":
        """Contract the bound by one step. A new largest reward has yet to propagate, so it adds its increase.

        :param reward: the current typical reward
        :param contraction: the contraction factor of a Polyak step
        :return: the next state
        """
        increase = max(reward - self.typical_reward, 0.0)
        bound = self.bound * min(contraction, MAX_CONTRACTION) + increase
        return Safeguard(self.typical_reward + increase, bound, self.total_excess)

    def check_residual(self, residual: float, compute_plain_residual: Callable[[], float]) -> tuple[bool, "Safeguard"]:
        """Apply both tests. A better step does not reduce the total excess, or noise would keep resetting it.

        :param residual: that of the accelerated target
        :param compute_plain_residual: computes that of the Polyak step
        :return: whether momentum is accepted, and the next state
        """
        if not residual <= self.bound:
            return False, self
        total_excess = self.total_excess + max(residual - compute_plain_residual(), 0.0)
        is_accepted = total_excess <= TOLERANCE * self.typical_reward
        return is_accepted, self._replace(total_excess=total_excess) if is_accepted else self
