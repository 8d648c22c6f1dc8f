"""Validation of spaces, and of arrays against them, fast enough for every step. Kernels rely on these checks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import maybe_transpose
from stable_baselines3.common.utils import is_vectorized_observation

from sb3_accelq.compilation import compiler, kernel
from sb3_accelq.spaces.tree import Observation, get_leaves, is_dict

FLOAT32_MAX = float(np.finfo(np.float32).max)
LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def validate_observation_space(space: spaces.Space) -> None:
    """Check that the networks support an observation space.

    :param space: the observation space
    :raises NotImplementedError: for an empty, nested or unknown space
    """
    for key, leaf in (get_leaves(space) or {None: space}).items():
        name = "The observation space" if key is None else f"The observation space's entry {key!r}"
        if not isinstance(leaf, LEAF_SPACES):
            raise NotImplementedError(
                f"{name}, {leaf}, is not supported. Use Box, Discrete, MultiDiscrete, MultiBinary or one Dict of them, "
                "for example with Gymnasium's FlattenObservation or FilterObservation wrapper."
            )
        if 0 in (shape := leaf.shape or ()) or (isinstance(leaf, spaces.MultiDiscrete) and len(shape) != 1):
            raise NotImplementedError(f"{name}, {leaf}, is empty or a MultiDiscrete with several axes: flatten it")


def get_discrete_range(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    """Get the range of each dimension of a discrete space.

    :param space: the space
    :return: the first value and the number of values, each (n_dimensions,) int64
    """
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.array(space.start, np.int64).ravel(), np.array(sizes, np.int64).ravel()


def create_batch_validator(space: Any, strict: bool = False) -> Callable[[Any], int]:
    """Create a function that finds the first row that is not finite or is outside a discrete space.

    :param space: the space of one row
    :param strict: whether to also enforce the bounds of a Box or a MultiBinary, which many envs exceed
    :return: a function from a batch (batch_size, *space.shape) to that row's index, or to -1
    """
    if is_dict(space):
        validators = {key: create_batch_validator(leaf) for key, leaf in space.items()}
        return lambda batch: max(validate(batch[key]) for key, validate in validators.items())
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts, sizes = get_discrete_range(space)
        return partial(_find_row_outside, starts, starts + sizes - 1, True)
    if not strict:
        return find_non_finite_row
    if isinstance(space, spaces.MultiBinary):
        return create_batch_validator(spaces.MultiDiscrete(np.full(space.shape, 2)))
    low, high = (bound.ravel().astype(float) for bound in (space.low, space.high))
    tolerance = 1e-6 * np.maximum(abs(low), abs(high))  # for rounding to float32
    return partial(_find_row_outside, low - tolerance, high + tolerance, False)


def find_non_finite_row(batch: np.ndarray) -> int:
    """Find the first row that is not finite as float32.

    :param batch: (batch_size, ...)
    :return: its index, or -1
    """
    if batch.dtype.kind != "f":
        return -1
    return _scan_for_non_finite(batch if batch.itemsize in (4, 8) else batch.astype(float))


def reshape_to_batch(name: str, values: Any, space: Any, batch_size: int) -> Any:
    """Convert values to a batch. Rows may be flattened, and axes of length 1 may be missing or extra.

    :param name: name of the values in error messages
    :param values: an array-like, or a dict of them for a Dict space
    :param space: the space of one row, or anything else with its `shape`
    :param batch_size: expected number of rows
    :return: a numeric array (batch_size, *space.shape), or a dict of such arrays
    """
    if is_dict(space):
        _validate_keys(name, values, space)
        return {key: reshape_to_batch(f"{name}[{key!r}]", values[key], space[key], batch_size) for key in space}
    array, shape = _to_numeric_array(name, values), (batch_size, *space.shape)
    if array.shape == shape:
        return array
    flat_shape = (batch_size, math.prod(shape[1:]))  # as SB3's buffers store actions
    if np.squeeze(array).shape not in (tuple(size for size in each if size != 1) for each in (shape, flat_shape)):
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array.reshape(shape)


def add_batch_axis(observation: Any, space: Any) -> tuple[Observation, int | None]:
    """Convert the argument of `predict` to a batch.

    :param observation: one observation or a batch
    :param space: the observation space
    :return: the batch, and its size, or None if `observation` had no batch axis
    """
    if type(observation) is np.ndarray and type(space) is spaces.Box and observation.dtype == space.dtype:
        if observation.shape == space.shape:
            return observation[None], None
        if observation.shape[1:] == space.shape:
            return observation, len(observation)
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError(
            "You have passed a tuple to the predict() function. Gymnasium's reset() returns (obs, info): pass obs."
        )
    if is_dict(space):
        _validate_keys("The observation", observation, space)
        batches, sizes = zip(*(add_batch_axis(observation[key], space[key]) for key in space), strict=True)
        if len(lengths := set(map(len, batches))) > 1:
            raise ValueError(f"The observation's entries have different batch sizes: {sorted(lengths)}")
        return dict(zip(space, batches, strict=True)), next((size for size in sizes if size is not None), None)
    array = _to_numeric_array("The observation", observation)
    array = maybe_transpose(array, space) if array.ndim in (3, 4) else array
    is_batch = is_vectorized_observation(array, space)
    batch = array.reshape(-1, *space.shape)
    return batch, len(batch) if is_batch else None


def _validate_keys(name: str, values: object, space: spaces.Dict) -> None:
    if not isinstance(values, dict) or not values.keys() >= space.keys():
        received = list(values) if isinstance(values, dict) else type(values).__name__
        raise ValueError(f"{name} must be a dict with the keys {list(space)}, got {received}")


def _to_numeric_array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
        return array if array.dtype.kind in "biuf" and array.dtype.isnative else array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None


def _find_row_outside(low: np.ndarray, high: np.ndarray, is_integer: bool, batch: np.ndarray) -> int:
    rows = batch if batch.dtype == np.int64 else batch.astype(float)
    return _scan_bounds(rows.reshape(len(batch), len(low)), low, high, is_integer)


@kernel
def _scan_for_non_finite(batch: np.ndarray) -> int:
    values = batch.ravel()
    width = len(values) // max(len(batch), 1)
    for row in range(len(batch)):
        is_finite, row_values = True, values[row * width : (row + 1) * width]
        for column in range(width):
            is_finite &= abs(row_values[column]) <= FLOAT32_MAX
        if not is_finite:
            return row
    return -1


@compiler(allocates=False)
def _scan_bounds(rows: np.ndarray, low: np.ndarray, high: np.ndarray, is_integer: bool) -> int:
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            value = rows[row, column]
            if not low[column] <= value <= high[column] or (is_integer and value != int(value)):
                return row
    return -1
