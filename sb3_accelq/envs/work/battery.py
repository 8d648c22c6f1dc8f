"""Energy arbitrage with a grid battery."""

import math

import gymnasium as gym
import numpy as np

HOLD, CHARGE, DISCHARGE = range(3)
POWER, CAPACITY = 100.0, 400.0  # MW and MWh
EFFICIENCY = 0.85


class BatteryEnv(gym.Env):
    """Each hour, hold, buy 100 MWh if there is free capacity, or sell 100 MWh if there is charge.

    The observation is a Dict of `charge` (1,), `price` (1,) and `hour`. The price has two daily peaks plus AR(1) noise.
    An illegal action is treated as `HOLD`.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Dict(
            charge=gym.spaces.Box(0, CAPACITY, (1,), np.float32),
            hour=gym.spaces.Discrete(24),
            price=gym.spaces.Box(-np.inf, np.inf, (1,), np.float32),
        )
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        """Start an episode.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation, a dict of charge, hour and price, and an empty info dict
        """
        super().reset(seed=seed)
        self.charge, self.hour, self.premium = 0.0, 0, 15 * self.np_random.standard_normal()
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        """Advance by one hour.

        :param action: `HOLD`, `CHARGE` or `DISCHARGE`
        :return: the observation, the cash flow, terminated, truncated and an empty info dict
        """
        cash_flow = 0.0
        if action == CHARGE and self.charge < CAPACITY:
            self.charge, cash_flow = self.charge + POWER, -POWER * self._compute_price()
        elif action == DISCHARGE and self.charge > 0:
            self.charge, cash_flow = self.charge - POWER, EFFICIENCY * POWER * self._compute_price()
        self.hour = (self.hour + 1) % 24
        self.premium = 0.8 * self.premium + 9 * self.np_random.standard_normal()
        return self._get_observation(), cash_flow, False, False, {}

    def action_masks(self) -> np.ndarray:
        """Get the action mask of the current state.

        :return: (3,) booleans, true for legal actions
        """
        return np.array([True, self.charge < CAPACITY, self.charge > 0])

    def _compute_price(self) -> float:
        phase = 2 * math.pi * (self.hour - 19) / 24
        return 80 + 12 * math.cos(phase) + 25 * math.cos(2 * phase) + self.premium

    def _get_observation(self) -> dict[str, np.ndarray | int]:
        charge, price = np.array([[self.charge], [self._compute_price()]], np.float32)
        return {"charge": charge, "hour": self.hour, "price": price}
