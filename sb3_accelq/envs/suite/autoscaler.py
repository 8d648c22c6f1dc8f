"""Scaling of a server pool whose request backlog has no upper bound."""

import gymnasium as gym
import numpy as np

MAX_SERVERS, SERVER_CAPACITY, MEAN_ARRIVAL_RATE = 20, 100, 600.0  # the last two in requests per step
SERVER_COST, STARTUP_COST, WAITING_COST = 1.0, 2.0, 0.02  # per server and step; per start; per request and step


class AutoscalerEnv(gym.Env):
    """Stop or start one server per step. The observation (3,) is the backlog, the server count and the arrival rate."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, np.inf, (3,))
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start an episode with an empty backlog.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation, of shape (3,), and an empty info dict
        """
        super().reset(seed=seed)
        self.backlog, self.n_servers, self.arrival_rate = 0, int(self.np_random.integers(4, 9)), MEAN_ARRIVAL_RATE
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Serve one step's requests. The action takes effect in the next step.

        :param action: 0 stops a server, 1 changes nothing, and 2 starts a server
        :return: the (3,) observation, the negative cost, terminated and truncated (both False), and an empty info dict
        """
        self.backlog = max(
            self.backlog + self.np_random.poisson(self.arrival_rate) - SERVER_CAPACITY * self.n_servers, 0
        )
        cost = SERVER_COST * self.n_servers + STARTUP_COST * (int(action) == 2) + WAITING_COST * self.backlog
        self.n_servers = min(max(self.n_servers + int(action) - 1, 0), MAX_SERVERS)
        relative_rate = (self.arrival_rate / MEAN_ARRIVAL_RATE) ** 0.95 * self.np_random.lognormal(0, 0.08)
        self.arrival_rate = MEAN_ARRIVAL_RATE * relative_rate
        return self._get_observation(), -cost, False, False, {}

    def _get_observation(self) -> np.ndarray:
        return np.array([self.backlog, self.n_servers, self.arrival_rate], np.float32)
