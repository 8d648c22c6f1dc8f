"""The puddle world of Sutton (1996): noisy navigation with a cost per step."""

import gymnasium as gym
import numpy as np

MOVES = np.array([[-0.05, 0], [0.05, 0], [0, -0.05], [0, 0.05]])
NOISE_STD, GOAL_SUM = 0.01, 1.9
# Each puddle is the set of points within 0.1 of an axis-aligned segment, given by its two ends.
_PUDDLE_LOWS, _PUDDLE_HIGHS = np.array([[0.1, 0.75], [0.45, 0.4]]), np.array([[0.45, 0.75], [0.45, 0.8]])


def compute_step_cost(positions: np.ndarray) -> np.ndarray:
    """Compute the cost of arriving at positions: 1, plus 400 times the depth in each puddle.

    :param positions: (..., 2)
    :return: (...)
    """
    positions = positions[..., None, :]
    offsets = positions - positions.clip(_PUDDLE_LOWS, _PUDDLE_HIGHS)
    return 1 + 400 * np.maximum(0.1 - np.hypot(offsets[..., 0], offsets[..., 1]), 0).sum(-1)


class PuddleWorldEnv(gym.Env):
    """Move to the corner (1, 1) of the unit square, and avoid two puddles. The observation (2,) is the position."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (2,))
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start an episode at a uniformly random position.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation, of shape (2,), and an empty info dict
        """
        super().reset(seed=seed)
        self.position = self.np_random.random(2)
        return self.position.astype(np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Move by 0.05, with Gaussian noise.

        :param action: index into `MOVES`
        :return: the (2,) observation, the negative cost, terminated, truncated and an empty info dict
        """
        self.position = (self.position + MOVES[action] + self.np_random.normal(0, NOISE_STD, 2)).clip(0, 1)
        reward, terminated = -float(compute_step_cost(self.position)), bool(self.position.sum() >= GOAL_SUM)
        return self.position.astype(np.float32), reward, terminated, False, {}
