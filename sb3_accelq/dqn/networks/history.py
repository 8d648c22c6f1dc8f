"""The memory of `RecurrentPolicy`: a fixed linear recurrence over an episode's observations and actions.

The state has one row for each step of a window, one for each moving average, and one for the first step. The constants
and the order of the rows and columns determine the first layer's inputs, so they are part of the saved format.
"""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_accelq.checks import parse_int
from sb3_accelq.dqn.array_ops import Array
from sb3_accelq.spaces.tree import Observation, get_leaf, get_leaves, is_dict
from sb3_accelq.spaces.validation import get_discrete_range, reshape_to_batch

HISTORY_KEY, OBSERVATION_KEY = "episode_history", "observation"  # of the network's Dict input
AVERAGE_RATES = (1 / 4, 1 / 32, 1 / 1024)  # within most episodes the last one is proportional to a count
MAX_WINDOW, WINDOW_BUDGET = 4, 128  # the default window is shorter where it would exceed this many numbers
MAX_CODE_WIDTH = 64  # a wider code is projected to this width, unless it holds floats, whose scales may differ
MAX_DISCRETE_SIZE, MAX_STATE_SIZE = 1024, 16_384


def _convert_like(constant: np.ndarray, other: Array) -> Array:
    return constant if isinstance(other, np.ndarray) else th.asarray(constant, device=other.device)


def _to_float32(array: Array) -> Array:
    return array.astype(np.float32, copy=False) if isinstance(array, np.ndarray) else array.float()


def _concatenate(arrays: list[Array], axis: int) -> Array:
    return (np.concatenate if isinstance(arrays[0], np.ndarray) else th.cat)(arrays, axis)  # type: ignore[operator]


class _LeafEncoder:
    """Converts the values of one space to rows of `width` floats: one-hot codes, or the numbers themselves."""

    def __init__(self, space: Any, is_action: bool) -> None:
        self.is_continuous = isinstance(space, spaces.Box) and space.dtype != bool
        self._size = self.width = math.prod(space.shape)
        self._levels = self._bounds = self._projection = None
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            starts, sizes = get_discrete_range(space)
            if (width := int(sizes.sum())) > MAX_DISCRETE_SIZE:
                raise ValueError(f"RecurrentPolicy supports up to {MAX_DISCRETE_SIZE:,} discrete values, got {space}")
            levels = np.concatenate([start + np.arange(size) for start, size in zip(starts, sizes, strict=True)])
            self._levels, self.width = (np.arange(len(sizes)).repeat(sizes), levels), width
        elif is_action and self.is_continuous:
            low, high = space.low.ravel().astype(np.float32), space.high.ravel().astype(np.float32)
            self._bounds = (low + high) / 2, 2 / np.where(high > low, high - low, 1)
        if self.width > MAX_CODE_WIDTH and not (self.is_continuous and space.dtype.kind == "f"):
            # NumPy guarantees this generator's sequence across versions.
            signs = np.random.RandomState(0).randint(2, size=(self.width, MAX_CODE_WIDTH), dtype=np.int8) * 2 - 1
            scale = np.float32(self._size**-0.5 / (255 if is_image_space(space) else 1))
            self._projection, self.width = signs * scale, MAX_CODE_WIDTH

    def encode(self, values: Array) -> Array:
        rows = values.reshape(-1, self._size)
        if self._levels is not None:
            rows = rows[:, _convert_like(self._levels[0], rows)] == _convert_like(self._levels[1], rows)
        rows = _to_float32(rows)
        if self._bounds is not None:
            rows = (rows - _convert_like(self._bounds[0], rows)) * _convert_like(self._bounds[1], rows)
        return rows if self._projection is None else rows @ _convert_like(self._projection, rows)


class HistoryEncoder:
    """Summarizes the previous steps of an episode, on NumPy arrays or on tensors. A state of zeros starts an episode.

    :param observation_space: the env's observation space
    :param action_space: its action space
    :param window: number of previous steps that are kept exactly; by default `MAX_WINDOW`, or fewer for wide spaces
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, window: int | None = None) -> None:
        leaves = get_leaves(observation_space)
        if HISTORY_KEY in leaves:
            raise ValueError(f"RecurrentPolicy reserves the observation key {HISTORY_KEY!r}: rename it")
        self.observation_space, self.action_space = observation_space, action_space
        self._encoders = {key: _LeafEncoder(leaf, False) for key, leaf in leaves.items()}
        self._action_encoder = _LeafEncoder(action_space, True)
        is_continuous = np.concatenate([[each.is_continuous] * each.width for each in self._encoders.values()])
        self._code_width = len(is_continuous)
        width = self._code_width + self._action_encoder.width + 1  # the last column is 1 for each step taken
        default = min(max(WINDOW_BUDGET // width, 1), MAX_WINDOW)
        self.window = window = default if window is None else parse_int("memory_window", window, 1)
        self.state_size = (window + len(AVERAGE_RATES) + 1) * width
        if self.state_size > MAX_STATE_SIZE:
            raise ValueError(
                f"RecurrentPolicy supports a state of up to {MAX_STATE_SIZE:,} numbers, but memory_window={window} "
                f"with {width:,} numbers per step needs {self.state_size:,}"
            )
        rates = np.array([1] * window + [*AVERAGE_RATES, 0], np.float32)[:, None]
        # Each row follows a row of [the current step, *state]: its predecessor in the window, or the current step.
        self._sources = np.array([*range(window), *[0] * (len(rates) - window)])
        self._rates, self._shape = rates, (-1, len(rates), width)
        # A continuous value has no neutral element, so its rows start at the first observation. The network reads them
        # relative to their source, because a velocity is too small a part of two positions to be learned from those.
        self._is_relative = np.zeros(self._shape[1:], np.float32)
        self._is_relative[:-1, : self._code_width] = is_continuous
        self._is_initialized = self._is_relative.copy()
        self._is_initialized[-1, : self._code_width] = 1
        self._gains = np.where(self._is_relative, 1, np.where(rates, rates, 1) ** -0.5).astype(np.float32)
        history_space = spaces.Box(-np.inf, np.inf, (self.state_size,))
        named_leaves = [(OBSERVATION_KEY if key is None else key, leaf) for key, leaf in leaves.items()]
        self.input_space = spaces.Dict([*named_leaves, (HISTORY_KEY, history_space)])

    def read_state(self, state: Any, episode_start: Any, batch_size: int) -> np.ndarray:
        """Validate the arguments of `predict`.

        :param state: what the previous call returned, or None
        :param episode_start: (batch_size,) True for each observation that starts an episode, or None
        :param batch_size: number of observations
        :return: (batch_size, state_size), with zeros where an episode starts
        """
        if state is None:
            return np.zeros((batch_size, self.state_size), np.float32)
        array = state[0] if isinstance(state, tuple | list) and len(state) == 1 else state
        array = _to_float32(reshape_to_batch("state", array, self.input_space[HISTORY_KEY], batch_size))
        if episode_start is not None:
            is_start = reshape_to_batch("episode_start", episode_start, np.empty(()), batch_size)
            array = np.where(is_start[:, None], np.float32(0), array)
        if not np.isfinite(array).all():
            raise ValueError("state is not finite: pass what predict() returned, or None")
        return array

    def observe(self, observations: Observation, state: Array) -> tuple[dict[str, Array], Array]:
        """Compute the network's inputs.

        :param observations: a batch
        :param state: (batch_size, state_size)
        :return: a batch of `input_space`, and the argument of `advance`
        """
        rows = state.reshape(self._shape)
        codes = [encoder.encode(get_leaf(observations, key)) for key, encoder in self._encoders.items()]
        step = _concatenate([*codes, 0 * rows[:, 0, self._code_width :]], 1)[:, None]
        rows = rows + (1 - rows[:, :1, -1:]) * _convert_like(self._is_initialized, rows) * step
        stack = _concatenate([step, rows], 1)
        sources = stack[:, _convert_like(self._sources, rows)]
        features = rows * _convert_like(self._gains, rows) - sources * _convert_like(self._is_relative, rows)
        return self.create_inputs(observations, features.reshape(-1, self.state_size)), stack

    @staticmethod
    def create_inputs(observations: Any, features: Array) -> dict[str, Array]:
        """Combine observations with the features of their histories.

        :param observations: a batch
        :param features: (batch_size, state_size)
        :return: a batch of `input_space`
        """
        return (observations if is_dict(observations) else {OBSERVATION_KEY: observations}) | {HISTORY_KEY: features}

    def advance(self, stack: Array, actions: Array) -> Array:
        """Compute the state after a step.

        :param stack: the second result of `observe`, for the observations that the actions were taken in
        :param actions: (batch_size, *action_space.shape)
        :return: (batch_size, state_size)
        """
        rows, code = stack[:, 1:], stack[:, 0, : self._code_width]
        step = _concatenate([code, self._action_encoder.encode(actions), stack[:, 0, -1:] + 1], 1)
        sources = _concatenate([step[:, None], rows], 1)[:, _convert_like(self._sources, rows)]
        rates = _convert_like(self._rates, rows)
        return (rows * (1 - rates) + sources * rates).reshape(-1, self.state_size)
