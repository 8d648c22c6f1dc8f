"""Inventory control with a lead time of two days."""

import gymnasium as gym
import numpy as np

PALLET_SIZE, MAX_PALLETS, CAPACITY = 100, 3, 1000
PRICE, UNIT_COST, DELIVERY_FEE, HOLDING_COST = 60.0, 35.0, 1500.0, 3.0
MEAN_DEMAND = 140.0


class InventoryEnv(gym.Env):
    """Order 0 to 3 pallets each day. The mean demand is an AR(1) process, and unmet demand is lost.

    The observation (3,) is the stock, the next day's delivery and the demand forecast, all in product units.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, CAPACITY, (3,), np.float32)
        self.action_space = gym.spaces.Discrete(MAX_PALLETS + 1)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start an episode.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation, of shape (3,), and an empty info dict
        """
        super().reset(seed=seed)
        self.stock, self.arriving, self.forecast = self.np_random.uniform(100, 400), 0.0, MEAN_DEMAND
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Advance by one day.

        :param action: number of pallets to order
        :return: the observation, the day's profit, terminated, truncated and an empty info dict
        """
        demand_noise, drift = self.np_random.standard_normal(2).tolist()
        ordered = PALLET_SIZE * int(action)
        sold = min(self.stock, max(0.0, self.forecast * (1 + 0.25 * demand_noise)))
        unsold = self.stock - sold
        profit = PRICE * sold - UNIT_COST * ordered - DELIVERY_FEE * (ordered > 0) - HOLDING_COST * unsold
        self.stock, self.arriving = min(unsold + self.arriving, CAPACITY), ordered
        self.forecast = min(max(MEAN_DEMAND + 0.95 * (self.forecast - MEAN_DEMAND) + 18 * drift, 10.0), 300.0)
        return self._get_observation(), profit, False, False, {}

    def _get_observation(self) -> np.ndarray:
        return np.array([self.stock, self.arriving, self.forecast], np.float32)
