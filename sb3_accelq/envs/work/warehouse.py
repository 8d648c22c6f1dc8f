"""Inventory control of seven products that share one truck."""

import gymnasium as gym
import numpy as np

from sb3_accelq.envs.work.inventory import CAPACITY, InventoryEnv

N_PRODUCTS, TRUCK_CAPACITY, EXTRA_PALLET_FEE = 7, 12, 800.0


class WarehouseEnv(gym.Env):
    """Order 0 to 3 pallets of each product, for 16,384 joint actions. Pallets above the truck's capacity incur a fee.

    The observation (21,) concatenates one `InventoryEnv` observation per product.
    """

    def __init__(self) -> None:
        self.products = [InventoryEnv() for _ in range(N_PRODUCTS)]
        self.observation_space = gym.spaces.Box(0, CAPACITY, (3 * N_PRODUCTS,), np.float32)
        self.action_space = gym.spaces.MultiDiscrete([4] * N_PRODUCTS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start an episode.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation, of shape (21,), and an empty info dict
        """
        super().reset(seed=seed)
        for product in self.products:
            product.np_random = self.np_random
        return np.concatenate([product.reset()[0] for product in self.products]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Advance by one day.

        :param action: (7,) number of pallets to order of each product
        :return: the observation, the total profit, terminated, truncated and an empty info dict
        """
        steps = [product.step(pallets) for product, pallets in zip(self.products, action, strict=True)]
        profit = sum(step[1] for step in steps) - EXTRA_PALLET_FEE * max(int(sum(action)) - TRUCK_CAPACITY, 0)
        return np.concatenate([step[0] for step in steps]), profit, False, False, {}
