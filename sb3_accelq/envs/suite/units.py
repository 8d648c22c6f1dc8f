"""Variations of a task, or of how it is trained on, that leave its optimal policy unchanged."""

from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

OBSERVATION_FACTOR, OBSERVATION_OFFSET = 100, 300
OUTLIER_PROBABILITY, OUTLIER_VALUE = 1e-3, 1e9


class Units(NamedTuple):
    """A variation that leaves the optimal policy unchanged.

    :param reward_factor: multiplier of every reward
    :param shifts_observations: whether float observations are multiplied by 100 and offset by 300
    :param reward_offset: added to every reward, after `reward_factor`
    :param has_outliers: whether 1 observation in 1,000 has a float component of 1e9
    :param n_envs: number of training envs that `compare` uses, or None for the config's
    :param n_learn_calls: number of `learn` calls into which `compare` divides a run
    """

    reward_factor: float = 1.0
    shifts_observations: bool = False
    reward_offset: float = 0.0
    has_outliers: bool = False
    n_envs: int | None = None
    n_learn_calls: int = 1

    def wrap_env(self, env: gym.Env) -> gym.Env:
        """Convert an env to these units.

        :param env: an env in plain units
        :return: the wrapped env, or `env` itself if the units change only the training
        """
        if self.reward_factor != 1 or self.reward_offset:
            env = gym.wrappers.TransformReward(env, lambda r: self.reward_factor * float(r) + self.reward_offset)
        if self.has_outliers:
            env = _InjectOutliers(env)
        return _ShiftFloats(env) if self.shifts_observations else env


UNITS = {
    "plain": Units(),
    "small-rewards": Units(reward_factor=1e-3),
    "large-rewards": Units(reward_factor=1e3),
    "shifted-observations": Units(shifts_observations=True),
    "outliers": Units(has_outliers=True),
    "reward-offset": Units(reward_offset=1e3),
    "64-envs": Units(n_envs=64),
    "100-learn-calls": Units(n_learn_calls=100),
}


class _InjectOutliers(gym.ObservationWrapper):
    """Keeps the declared bounds, as a faulty sensor would. A separate generator leaves the dynamics unchanged."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])
        return super().reset(seed=seed, options=options)

    def observation(self, observation: np.ndarray | dict) -> np.ndarray | dict:
        if self._rng.random() >= OUTLIER_PROBABILITY:
            return observation
        observation = deepcopy(observation)
        leaves = observation.values() if isinstance(observation, dict) else [observation]
        components = [(leaf, index) for leaf in leaves if _is_float_array(leaf) for index in range(leaf.size)]
        leaf, index = components[self._rng.integers(len(components))]
        leaf.flat[index] = OUTLIER_VALUE
        return observation


class _ShiftFloats(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = _shift_space(env.observation_space)

    def observation(self, observation: np.ndarray | dict) -> np.ndarray | dict:
        """Shift the floating-point components of an observation.

        :param observation: an array, or a dict of arrays and integers
        :return: an observation with the same structure and shapes
        """
        if isinstance(observation, dict):
            return {key: _shift_floats(value) for key, value in observation.items()}
        return _shift_floats(observation)


def _is_float_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _shift_floats(value: np.ndarray) -> np.ndarray:
    return value * OBSERVATION_FACTOR + OBSERVATION_OFFSET if _is_float_array(value) else value


def _shift_space(space: gym.Space) -> gym.Space:
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict({key: _shift_space(subspace) for key, subspace in space.items()})
    if isinstance(space, gym.spaces.Box):
        return gym.spaces.Box(_shift_floats(space.low), _shift_floats(space.high), dtype=space.low.dtype.type)
    return space
