"""Temperature control of an office with a slow radiator."""

import math

import gymnasium as gym
import numpy as np

STEPS_PER_DAY = 48
OPENING_HOUR, CLOSING_HOUR = 8, 18
SETPOINT = 294.0
ENERGY_COST, DISCOMFORT_COST = 6e-4, 1e-3  # per step and power level; per step and kelvin of error


class HeatingEnv(gym.Env):
    """Set the boiler's power level every half hour, to minimize energy use and deviation from 294 K in opening hours.

    The observation (4,) is the room, radiator and outdoor temperatures in kelvins, and the hour.
    """

    def __init__(self) -> None:
        low, high = np.array([[230, 230, 230, 0], [380, 380, 380, 24]], np.float32)
        self.observation_space = gym.spaces.Box(low, high)
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start an episode.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation, of shape (4,), and an empty info dict
        """
        super().reset(seed=seed)
        self.hour, self.weather = 0.0, self.np_random.uniform(272, 286)
        self.room = self.radiator = self.np_random.uniform(286, 292)
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Advance by half an hour.

        :param action: power level: 0, 1 or 2
        :return: the observation, the negative cost, terminated, truncated and an empty info dict
        """
        power, heat_flow = int(action), self.radiator - self.room
        self.room += 0.05 * heat_flow - 0.05 * (self.room - self._get_outdoor_temperature())
        self.radiator += 7 * power - 0.4 * heat_flow
        self.weather += 0.2 * self.np_random.uniform(-1, 1)
        self.hour = (self.hour + 24 / STEPS_PER_DAY) % 24
        discomfort = abs(self.room - SETPOINT) if OPENING_HOUR <= self.hour < CLOSING_HOUR else 0.0
        return self._get_observation(), -ENERGY_COST * power - DISCOMFORT_COST * discomfort, False, False, {}

    def _get_outdoor_temperature(self) -> float:
        return self.weather + 4 * math.cos(2 * math.pi * (self.hour - 15) / 24)

    def _get_observation(self) -> np.ndarray:
        return np.array([self.room, self.radiator, self._get_outdoor_temperature(), self.hour], np.float32)
