"""The feature types of the linear learners, and the conversion of observations to codes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_accelq import checks
from sb3_accelq.datasets import columns
from sb3_accelq.envs import get_discrete_range
from sb3_accelq.envs.arrays import parse_finite_array
from sb3_accelq.envs.stepper import flatten_observation
from sb3_accelq.linear.encoding import GAUSSIAN, ONE_HOT, PRECOMPUTED, TABLE, Encoding

_EMPTY_TABLE = np.zeros((0, 0, 0))
_MAX_GAUSSIANS = 10**6
_WIDTH_IN_CELLS = 2 / 3  # a width of one cell oversmooths the mountain car's values, and lowers its return by over 20


@dataclass(frozen=True)
class OneHot:
    """One weight per state-action pair, for Discrete observations."""

    def create_encoding(self, space: gym.Space, n_actions: int) -> Encoding:
        """Create the kernels' representation of these features.

        :param space: a Discrete observation space
        :param n_actions: number of actions
        :return: the encoding
        """
        n_blocks = len(get_discrete_range("observation", space)) * n_actions
        return Encoding(ONE_HOT, n_actions, n_blocks, 1, 1, _EMPTY_TABLE)


@dataclass(frozen=True)
class GaussianGrid:
    """Gaussian radial basis functions on a regular grid, normalized to unit norm, with separate weights per action.

    :param size: number of cells per dimension (the coupled paper's l)
    :param width: standard deviation as a fraction of each dimension's range (the paper's eta); None is 2/3 of a cell
    :param low: lower bounds of the grid, with the observation's shape; None takes the observation space's
    :param high: upper bounds of the grid, likewise
    """

    size: int = 8
    width: float | None = None
    low: ArrayLike | None = None
    high: ArrayLike | None = None

    def __post_init__(self) -> None:
        for name in ("low", "high"):  # copied, so that later changes by the caller do not affect a saved file
            if getattr(self, name) is not None:
                object.__setattr__(self, name, parse_finite_array(name, getattr(self, name)).tolist())

    def create_encoding(self, space: gym.Space, n_actions: int) -> Encoding:
        """Create the kernels' representation of these features.

        :param space: a Box observation space
        :param n_actions: number of actions
        :return: the encoding
        """
        if not isinstance(space, gym.spaces.Box):
            raise ValueError(f"GaussianGrid requires a Box observation space, got {space}")
        size = checks.parse_int("size", self.size, 1)
        width = _WIDTH_IN_CELLS / size if self.width is None else self.width
        width = checks.parse_float("width", width, 0, open_low=True, open_high=True)
        if (self.low is None and not space.bounded_below.all()) or (
            self.high is None and not space.bounded_above.all()
        ):
            raise ValueError(f"the observation space {space} is unbounded: pass low and high to GaussianGrid")
        low = parse_finite_array("low", space.low if self.low is None else self.low, space.shape).reshape(-1, 1)
        high = parse_finite_array("high", space.high if self.high is None else self.high, space.shape).reshape(-1, 1)
        if (high <= low).any():
            raise ValueError(f"high must exceed low in every dimension, got low={low.ravel()} and high={high.ravel()}")
        if size ** len(low) > _MAX_GAUSSIANS:
            raise ValueError(f"size={size} gives {size}^{len(low)} Gaussians, but the limit is {_MAX_GAUSSIANS:,}")
        centers = low + (high - low) * (np.arange(size) + 0.5) / size
        table = np.stack(np.broadcast_arrays(centers, 1 / (width * (high - low))))
        return Encoding(GAUSSIAN, n_actions, n_actions, 1, size ** len(low), np.ascontiguousarray(table))


@dataclass(frozen=True)
class FeatureTable:
    """K features for each of S Discrete states, as an array.

    :param table: (S, A, K) features with weights shared by the actions, or (S, K) with separate weights per action
    """

    table: ArrayLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "table", parse_finite_array("features", self.table))

    def create_encoding(self, space: gym.Space, n_actions: int) -> Encoding:
        """Create the kernels' representation of these features.

        :param space: a Discrete observation space
        :param n_actions: number of actions
        :return: the encoding
        """
        table, n = np.asarray(self.table), len(get_discrete_range("observation", space))
        if table.shape[:-1] not in ((n,), (n, n_actions)) or table.size == 0:
            raise ValueError(f"features must have shape ({n}, {n_actions}, K) or ({n}, K), got {table.shape}")
        return _create_dense_encoding(TABLE, n_actions, table[0], table.reshape(n, -1, table.shape[-1]))


@dataclass(frozen=True)
class FeatureFunction:
    """K features computed by a Python function.

    :param function: maps an observation to (A, K) features with weights shared by the actions, or to (K,) features
        with separate weights per action
    """

    function: Callable[[Any], ArrayLike]

    def create_encoding(self, observation: object, n_actions: int) -> Encoding:
        """Create the kernels' representation of these features.

        :param observation: an example observation, which determines the features' shape
        :param n_actions: number of actions
        :return: the encoding
        """
        phi = np.atleast_1d(parse_finite_array("features", self.function(observation)))
        if phi.shape[:-1] not in ((), (n_actions,)) or phi.size == 0:
            raise ValueError(f"features must have shape ({n_actions}, K) or (K,), got {phi.shape}")
        return _create_dense_encoding(PRECOMPUTED, n_actions, phi, _EMPTY_TABLE)


Features = OneHot | GaussianGrid | FeatureTable | FeatureFunction
FeaturesLike: TypeAlias = Features | ArrayLike | Callable[[Any], ArrayLike] | None


def _create_dense_encoding(kind: int, n_actions: int, example: np.ndarray, table: np.ndarray) -> Encoding:
    n_blocks, n_rows = (n_actions, 1) if example.ndim == 1 else (1, n_actions)
    return Encoding(kind, n_actions, n_blocks, n_rows, example.shape[-1], table)


def resolve_features(features: FeaturesLike, space: gym.Space) -> Features:
    """Convert a learner's `features` argument to a feature object.

    :param features: a feature object, an array, a function or None. None is `OneHot` for a Discrete space, and
        otherwise a `GaussianGrid` with 2 to 8 cells per dimension and, if possible, at most 4,096 in total
    :param space: the observation space
    :return: the feature object
    """
    if features is None:
        size = max((size for size in range(2, 9) if size ** math.prod(space.shape or ()) <= 4096), default=2)
        return OneHot() if isinstance(space, gym.spaces.Discrete) else GaussianGrid(size)
    if isinstance(features, type | str):
        raise ValueError(f"features must be OneHot(), GaussianGrid(...), an array or a function, got {features!r}")
    if isinstance(features, Features):
        return features
    return FeatureFunction(features) if callable(features) else FeatureTable(features)


def encode_observation(features: Features, encoding: Encoding, space: gym.Space, observation: object) -> np.ndarray:
    """Validate one observation and convert it to a code.

    :param features: the feature object
    :param encoding: its encoding
    :param space: the observation space
    :param observation: the observation
    :return: (code_size,) flattened features for a `FeatureFunction`, otherwise the flattened observation
    """
    if not isinstance(features, FeatureFunction):
        return flatten_observation(space, observation)
    if isinstance(space, gym.spaces.Discrete):  # the function may use it as an index, where -1 would raise no error
        observation = int(flatten_observation(space, observation)[0] + space.start)
    return parse_finite_array("features", features.function(observation), (encoding.n_rows, encoding.width)).ravel()


def encode_batch(
    features: Features, encoding: Encoding, space: gym.Space, name: str, batch: columns.Column
) -> np.ndarray:
    """Convert a validated batch of observations to codes.

    :param features: the feature object
    :param encoding: its encoding
    :param space: the observation space
    :param name: the parameter's name, for the error message
    :param batch: n observations, as `read_column` returns them
    :return: (n, code_size) codes
    """
    if not isinstance(features, FeatureFunction):
        codes = batch.reshape(len(batch), math.prod(space.shape or ())).astype(np.float64)
        return codes - space.start if isinstance(space, gym.spaces.Discrete) else codes
    rows = []
    for index, observation in enumerate(columns.iterate_rows(batch)):
        try:
            rows.append(encode_observation(features, encoding, space, observation))
        except ValueError as error:
            raise ValueError(f"row {index} of {name}: {error}") from error
    return np.reshape(rows, (len(rows), encoding.n_rows * encoding.width))
