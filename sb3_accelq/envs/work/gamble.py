"""A two-armed bandit that tests whether a learner accounts for a rare, large loss."""

import gymnasium as gym
import numpy as np

SAFE, RISKY = range(2)


class GambleEnv(gym.Env):
    """Action 0 pays 0. Action 1 pays -1,000 with probability 0.01 and otherwise 1, for an expected reward of -9.01.

    Every episode terminates after one step.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start an episode.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation, a constant of shape (1,), and an empty info dict
        """
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Play one arm and terminate.

        :param action: `SAFE` or `RISKY`
        :return: the observation, the payout, terminated, truncated and an empty info dict
        """
        payout = -1000.0 if self.np_random.random() < 0.01 else 1.0
        return np.ones(1, np.float32), payout if action == RISKY else 0.0, True, False, {}
