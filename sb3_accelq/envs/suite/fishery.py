"""Harvesting of a fish stock that collapses if it is overfished."""

import gymnasium as gym
import numpy as np

HARVEST_FRACTIONS = (0.0, 0.05, 0.1, 0.2, 0.4)
CAPACITY, CRITICAL_BIOMASS, GROWTH_RATE = 50_000.0, 5_000.0, 0.6  # tonnes, tonnes, per year
MEAN_PRICE, EFFORT_COST = 2.0, 10_000.0  # per tonne; per unit of harvest fraction


class FisheryEnv(gym.Env):
    """Select each year's harvest to maximize profit. The observation (2,) is the biomass in tonnes and the price."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, np.inf, (2,))
        self.action_space = gym.spaces.Discrete(len(HARVEST_FRACTIONS))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start an episode.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation, of shape (2,), and an empty info dict
        """
        super().reset(seed=seed)
        self.biomass, self.price = self.np_random.uniform(0.3, 0.8) * CAPACITY, MEAN_PRICE
        return np.array([self.biomass, self.price], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Harvest, and advance by a year. Growth is negative below `CRITICAL_BIOMASS`.

        :param action: index into `HARVEST_FRACTIONS`
        :return: the (2,) observation, the profit, terminated and truncated (both False), and an empty info dict
        """
        fraction = HARVEST_FRACTIONS[action]
        profit, remaining = fraction * (self.price * self.biomass - EFFORT_COST), (1 - fraction) * self.biomass
        growth = GROWTH_RATE * (1 - remaining / CAPACITY) * (remaining - CRITICAL_BIOMASS) / CAPACITY
        self.biomass = remaining * self.np_random.lognormal(growth, 0.05)
        self.price = MEAN_PRICE * (self.price / MEAN_PRICE) ** 0.7 * self.np_random.lognormal(0, 0.2)
        return np.array([self.biomass, self.price], np.float32), profit, False, False, {}
