"""Setpoint loops with a continuous actuator, and the PID controllers that are their references."""

import math
from abc import ABC, abstractmethod

import gymnasium as gym
import numpy as np


class SetpointEnv(gym.Env, ABC):
    """A plant whose observation starts with the process value and the setpoint. Each episode has one setpoint."""

    action_space: gym.spaces.Box
    pid_gains: tuple[float, float, float]  # proportional, integral and derivative, which minimize the episode's cost

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start an episode.

        :param seed: seed of the env's random number generator
        :param options: unused
        :return: the observation and an empty info dict
        """
        super().reset(seed=seed)
        self.state = self._sample_state()
        return np.array(self.state, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Advance by one control period.

        :param action: (1,) the actuator's position, which is clipped to the action space
        :return: the observation, the negative cost, terminated, truncated and an empty info dict
        """
        position = min(max(float(action[0]), float(self.action_space.low[0])), float(self.action_space.high[0]))
        self.state, cost = self._advance_state(position)
        return np.array(self.state, np.float32), -cost, False, False, {}

    @abstractmethod
    def _sample_state(self) -> tuple[float, ...]: ...

    @abstractmethod
    def _advance_state(self, position: float) -> tuple[tuple[float, ...], float]: ...


class HeaterEnv(SetpointEnv):
    """A steam valve, from 0 to 100%, heats a vessel through its jacket. The cost is the squared error in kelvins.

    The observation (4,) is the vessel's temperature, the setpoint, and the jacket's and the ambient temperature.
    """

    pid_gains = 85.0, 6.2, 120.0

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(250, 450, (4,))
        self.action_space = gym.spaces.Box(0, 100, (1,))

    def _sample_state(self) -> tuple[float, ...]:
        setpoint, offset, ambient = self.np_random.uniform([318, -3, 285], [328, 3, 300]).tolist()
        return setpoint + offset, setpoint, setpoint + offset + 0.25 * (setpoint + offset - ambient), ambient

    def _advance_state(self, position: float) -> tuple[tuple[float, ...], float]:
        vessel, setpoint, jacket, ambient = self.state
        heat_flow = jacket - vessel
        vessel += 0.08 * heat_flow - 0.02 * (vessel - ambient)
        jacket += 0.045 * position - 0.3 * heat_flow
        ambient += 0.02 * self.np_random.uniform(-1, 1)
        return (vessel, setpoint, jacket, ambient), (vessel - setpoint) ** 2


class TankEnv(SetpointEnv):
    """A pump, from 0 to 20 l/s, fills a tank that drains by gravity. The cost is the absolute error in metres.

    The observation (4,) is the level, the setpoint, the pump's lagging flow, and the drain's opening.
    """

    pid_gains = 260.0, 89.0, 100.0

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 25, (4,))
        self.action_space = gym.spaces.Box(0, 20, (1,))

    def _sample_state(self) -> tuple[float, ...]:
        level, setpoint, opening = self.np_random.uniform([0.8, 1.0, 0.5], [2.2, 2.0, 0.9]).tolist()
        return level, setpoint, 10 * opening * math.sqrt(level), opening

    def _advance_state(self, position: float) -> tuple[tuple[float, ...], float]:
        level, setpoint, flow, opening = self.state
        flow += 0.5 * (position - flow)
        level = min(max(level + 0.01 * (flow - 10 * opening * math.sqrt(level)), 0.0), 4.0)
        opening = min(max(opening + 0.004 * self.np_random.uniform(-1, 1), 0.3), 1.0)
        return (level, setpoint, flow, opening), abs(level - setpoint)


class PIDController:
    """A PID controller for one episode of a `SetpointEnv`. It stops integrating while the actuator is saturated.

    :param env: the env, for its action space
    :param gains: proportional, integral and derivative; by default the env's tuned ones
    """

    def __init__(self, env: SetpointEnv, gains: tuple[float, float, float] | None = None) -> None:
        self.gains, self.bounds = gains or env.pid_gains, (env.action_space.low[0], env.action_space.high[0])
        self.integral, self.previous_error = float(sum(self.bounds)) / 2, math.nan

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        """Compute the next action.

        :param observation: the env's observation
        :return: (1,) the actuator's position
        """
        error = float(observation[1] - observation[0])
        change, self.previous_error = 0.0 if math.isnan(self.previous_error) else error - self.previous_error, error
        output = self.gains[0] * error + self.integral + self.gains[2] * change
        position = min(max(output, self.bounds[0]), self.bounds[1])
        self.integral += self.gains[1] * error * (position == output)
        return np.array([position], np.float32)
