"""Detection of Q-values that the observed rewards cannot explain."""

import math
from dataclasses import dataclass

import numpy as np

from sb3_accelq.errors import DivergenceError
from sb3_accelq.spaces.tree import Observation, get_leaves

TOLERATED_FACTOR = 100  # healthy runs overshoot several times over, and recover
ADVICE = (
    "Lower learning_rate, raise target_update_interval or set layer_norm=True in policy_kwargs. "
    "With momentum, keep safeguard=True or lower the betas."
)


def create_non_finite_error(quantity: str, step: int) -> DivergenceError:
    """Create the error for NaN or infinity in training.

    :param quantity: what is non-finite, in the plural
    :param step: the env step
    :return: the error to raise
    """
    return DivergenceError(f"Training diverged: the {quantity} are non-finite at step {step}. {ADVICE}")


@dataclass
class DivergenceDetector:
    """Compares the Q-values with the largest possible return. The order of the fields is part of the saved format."""

    max_reward: float = 0.0
    max_return: float = 0.0  # it never decreases, because values learned under an earlier discount decay slowly
    baseline: float = 0.0  # |Q| that is due to the user's weights or to large inputs
    latest_q: float = 0.0

    def update_baseline(self, mean_abs_q: float) -> None:
        """Allow for weights that the user has set. Only a jump counts, or small edits would hide a steady increase.

        :param mean_abs_q: magnitude of their Q-values
        """
        if math.isfinite(mean_abs_q) and mean_abs_q > 4 * self.latest_q:
            self.baseline = max(self.baseline, mean_abs_q)

    def update_return_bound(self, reward: float, gamma: float, step: int) -> None:
        """Allow for a reward.

        :param reward: the largest absolute reward of the latest batches
        :param gamma: the discount factor
        :param step: the env step, which bounds the horizon
        """
        self.max_reward = max(self.max_reward, reward)
        horizon = min(1 / (1 - gamma) if gamma < 1 else math.inf, max(step, 1000))
        self.max_return = max(self.max_return, self.max_reward * horizon)

    def check_q_values(self, mean_abs_q: float, observations: Observation, step: int, value_scale: float) -> None:
        """Raise `DivergenceError` if the Q-values are too large.

        :param mean_abs_q: their magnitude
        :param observations: the batch that they were computed on
        :param step: the env step
        :param value_scale: magnitude of an untrained network's values. Unless it is 1, the inputs are normalized.
        """
        if not math.isfinite(mean_abs_q):
            raise create_non_finite_error("Q-values", step)
        self.latest_q = mean_abs_q
        if mean_abs_q <= TOLERATED_FACTOR * max(self.max_return, self.baseline, value_scale):
            return
        raw_inputs = [leaf for leaf in get_leaves(observations).values() if leaf.dtype != np.uint8 and value_scale == 1]
        self.baseline = max([self.baseline, *(float(np.abs(leaf).max()) for leaf in raw_inputs)])
        if mean_abs_q > TOLERATED_FACTOR * self.baseline:
            raise DivergenceError(
                f"Training diverged: mean |Q| is {mean_abs_q:.3g} at step {step}, but rewards of at most "
                f"{self.max_reward:.3g} add up to no more than {self.max_return:.3g}. {ADVICE}"
            )
