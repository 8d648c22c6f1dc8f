"""Encoding of an action space as indices of Q-values, or as positions between them.

An action has one or more dimensions, each with a few levels. If their combinations are few, each has its own Q-value.
Otherwise each dimension is a branch with one Q-value for each level, and an action's value is the mean over the
branches (Seyde et al., 2023, "Solving Continuous Control via Q-learning"). A continuous dimension is
always a branch, whose Q-values are the control points of a spline.
"""

import math
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_accelq.checks import parse_int
from sb3_accelq.compilation import kernel
from sb3_accelq.spaces.validation import LEAF_SPACES, create_batch_validator

# Combinations. They determine the last layer's size, so they are part of the saved format.
JOINT_LIMIT, DISCRETE_JOINT_LIMIT = 32, 64
DEFAULT_BINS = 3
CONTROL_POINT_COUNT = 5
SEGMENT_COUNT = CONTROL_POINT_COUNT - 2

Bins = int | tuple[int, ...] | None

Array = TypeVar("Array", np.ndarray, th.Tensor)


def validate_action_space(space: spaces.Space) -> None:
    """Check that an action space can be encoded.

    :param space: the action space
    :raises ValueError: for an empty, unbounded or composite space
    """
    if not isinstance(space, LEAF_SPACES):
        raise ValueError(f"The action space must be Discrete, MultiDiscrete, MultiBinary or Box, not {space}")
    if 0 in (space.shape or ()):
        raise ValueError(f"The action space, {space}, is empty")
    if isinstance(space, spaces.Box) and not (space.is_bounded() and np.abs([space.low, space.high]).max() < 1e9):
        raise ValueError(f"The action space, {space}, is unbounded. Set low and high to the range of useful actions.")


def parse_bins(name: str, value: Any) -> Bins:
    """Validate a number of levels.

    :param name: the argument's name, for error messages
    :param value: None, an integer, or an array or nested sequence of integers
    :return: None, the integer, or a flat tuple
    """
    if value is None or not np.ndim(value):
        return None if value is None else parse_int(name, value, 2)
    return tuple(parse_int(name, count, 2) for count in np.ravel(value).tolist())


def create_action_encoder(space: spaces.Space, n_bins: Bins, network_version: int) -> "ActionEncoder":
    """Create the encoder of a model's actions.

    :param space: the action space
    :param n_bins: the model's `action_bins`
    :param network_version: the model's option of that name
    :return: a `SplineEncoder` for a Box of floats without `n_bins`
    """
    if n_bins is None and isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f":
        return SplineEncoder(space)
    is_discrete = network_version > 1 and not isinstance(space, spaces.Box)
    return ActionEncoder(space, n_bins, DISCRETE_JOINT_LIMIT if is_discrete else JOINT_LIMIT)


def flatten_mask(mask: Any) -> Any:
    """Concatenate Gymnasium's form of a MultiDiscrete mask, a nested tuple with one array for each dimension.

    :param mask: a mask in any form
    :return: the arrays concatenated along their last axis, or `mask` if it is not such a tuple
    """
    if isinstance(mask, tuple) and mask and all(isinstance(part, tuple | list | np.ndarray) for part in mask):
        return np.concatenate([flatten_mask(part) for part in mask], -1)
    return mask


class ActionEncoder:
    """Converts between the env's actions and indices of Q-values.

    There are `n_values` Q-values, and branch `b` has those from `branch_offsets[b]` up to `branch_offsets[b + 1]`.

    :param space: the action space
    :param n_bins: number of levels of all Box dimensions, or of each; by default `DEFAULT_BINS`
    :param joint_limit: largest number of combinations that each get their own Q-value
    """

    is_continuous = False

    def __init__(self, space: spaces.Space, n_bins: Bins = None, joint_limit: int = JOINT_LIMIT) -> None:
        levels = _list_levels(space, DEFAULT_BINS if n_bins is None else n_bins)
        sizes = [len(values) for values in levels]
        self.space, self.shape, self.n_dimensions, self.mask_width = space, space.shape or (), len(levels), sum(sizes)
        self._levels, self._level_offsets = np.concatenate(levels), np.cumsum([0, *sizes])
        self._midpoints = np.append((self._levels[1:].astype(float) + self._levels[:-1]) / 2, math.inf)
        self._find_invalid_row = create_batch_validator(space, strict=True)
        self._combinations = None  # (n_values, n_dimensions) indices into `_levels`
        if self.n_dimensions > 1 and math.prod(sizes) <= joint_limit:
            self._combinations = np.indices(sizes).reshape(len(sizes), -1).T + self._level_offsets[:-1]
            self._strides = np.cumprod([1, *sizes[:0:-1]])[::-1]
        is_joint = self._combinations is not None
        self.branch_offsets = np.array([0, math.prod(sizes)]) if is_joint else self._level_offsets
        self.n_values, self.n_branches = int(self.branch_offsets[-1]), len(self.branch_offsets) - 1
        self.is_identity = isinstance(space, spaces.Discrete) and not space.start and space.dtype == np.int64

    def encode_actions(self, actions: np.ndarray) -> np.ndarray:
        """Validate actions and convert them to indices. A Box action gets the nearest level.

        :param actions: (batch_size, *space.shape)
        :return: (batch_size, n_branches) int64
        """
        self._validate_actions(actions)
        if self.is_identity:
            return np.ascontiguousarray(actions, np.int64).reshape(-1, 1)
        values = actions.reshape(len(actions), -1).astype(float)
        indices = _find_nearest_levels(values, self._midpoints, self._level_offsets)
        if self._combinations is None:
            return indices
        return ((indices - self._level_offsets[:-1]) @ self._strides)[:, None]

    def _validate_actions(self, actions: np.ndarray) -> None:
        if (row := self._find_invalid_row(actions)) >= 0:
            raise ValueError(f"The action {actions[row]} is not in the action space, {self.space}")

    def list_value_indices(self, encoded: np.ndarray) -> np.ndarray:
        """List the Q-values that each action's value depends on.

        :param encoded: the result of `encode_actions`
        :return: (batch_size, index_count) int64
        """
        return encoded

    def decode_actions(self, indices: Array) -> Array:
        """Convert indices to actions.

        :param indices: (batch_size, n_branches)
        :return: (batch_size, *space.shape)
        """
        table: Any = self._levels if self._combinations is None else self._levels[self._combinations]
        table = table if isinstance(indices, np.ndarray) else th.asarray(table, device=indices.device)
        return table[indices].reshape(-1, *self.shape)

    def encode_masks(self, masks: Any, batch_size: int, context: str = "", first_env: int = 0) -> np.ndarray:
        """Validate action masks and convert them to masks of Q-values.

        :param masks: (batch_size, mask_width), with the dimensions' masks concatenated as in sb3-contrib. A row may
            also be Gymnasium's tuple, or None to allow every action.
        :param batch_size: expected number of rows
        :param context: appended to the cause in error messages
        :param first_env: index of the first row's env, for error messages
        :return: (batch_size, n_values) bool
        """
        shape = batch_size, self.mask_width
        try:
            if isinstance(masks, list):
                masks = [np.ones(self.mask_width, bool) if mask is None else flatten_mask(mask) for mask in masks]
            masks = np.array(flatten_mask(masks) if self.n_dimensions > 1 else masks)
        except ValueError:
            raise ValueError(f"action_masks has rows of several lengths, but must have shape {shape}") from None
        if masks.size != batch_size * self.mask_width or (self.n_dimensions == 1 and masks.shape[-1:] != shape[1:]):
            raise ValueError(f"action_masks has shape {masks.shape}, but must have shape {shape}")
        if masks.dtype != bool and not ((masks == 0) | (masks == 1)).all():  # such as logits
            raise ValueError(f"action_masks must hold True or 1 for each legal action, and else False or 0{context}")
        masks = masks.astype(bool, copy=False).reshape(shape)
        if not (has_action := np.logical_or.reduceat(masks, self._level_offsets[:-1], 1)).all():
            env, dimension = np.argwhere(~has_action)[0]
            context = f" in dimension {dimension}" * (self.n_dimensions > 1) + context
            raise ValueError(f"Env {first_env + env} has no legal action{context}, in a state that is not terminal")
        return self.combine_masks(masks)

    def combine_masks(self, masks: Array) -> Array:
        """Convert valid action masks to masks of Q-values.

        :param masks: (batch_size, mask_width) bool
        :return: (batch_size, n_values) bool
        """
        return masks if self._combinations is None else masks[:, self._combinations].all(-1)  # type: ignore[index, return-value]


class SplineEncoder(ActionEncoder):
    """Converts between a Box's exact actions and float positions: see `sb3_accelq.dqn.splines`.

    :param space: a bounded Box of floats
    """

    is_continuous = True

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(spaces.MultiDiscrete(np.full(space.low.size, CONTROL_POINT_COUNT)), joint_limit=0)
        self.space, self.shape, self._find_invalid_row = space, space.shape, create_batch_validator(space, strict=True)
        low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
        self._table = np.stack([self.branch_offsets[:-1], (high - low) / SEGMENT_COUNT, low, high])
        self._dtype = np.dtype(space.dtype)

    def encode_actions(self, actions: np.ndarray) -> np.ndarray:
        """Validate actions and convert them to positions.

        :param actions: (batch_size, *space.shape)
        :return: (batch_size, n_branches) float32
        """
        self._validate_actions(actions)
        return _compute_positions(actions.reshape(len(actions), -1).astype(float), self._table)

    def list_value_indices(self, encoded: np.ndarray) -> np.ndarray:
        """See `ActionEncoder.list_value_indices`."""
        first = np.minimum(encoded.astype(np.int64), self.branch_offsets[:-1] + SEGMENT_COUNT - 1)
        return np.hstack([first, first + 1, first + 2])

    def decode_actions(self, indices: Array) -> Array:
        """Convert positions to actions.

        :param indices: (batch_size, n_branches) positions
        :return: (batch_size, *space.shape) within the bounds
        """
        if isinstance(indices, np.ndarray):
            return _compute_actions(indices, self._table).astype(self._dtype).reshape(-1, *self.shape)
        dtype = getattr(th, self._dtype.name)
        table = th.asarray(self._table, dtype=th.promote_types(dtype, th.float32), device=indices.device)
        actions = (table[2] + (indices - table[0]) * table[1]).maximum(table[2]).minimum(table[3])
        return actions.to(dtype).reshape(-1, *self.shape)

    def add_noise(self, actions: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Perturb actions, and clip them to the bounds.

        :param actions: (batch_size, *space.shape)
        :param noise: (batch_size, n_branches) fractions of each dimension's range
        :return: (batch_size, *space.shape)
        """
        positions = _compute_positions(actions.reshape(noise.shape).astype(float), self._table)
        return self.decode_actions(positions + (SEGMENT_COUNT * noise).astype(np.float32))

    def encode_masks(self, masks: Any, batch_size: int, context: str = "", first_env: int = 0) -> np.ndarray:
        """Raise `ValueError`, as `combine_masks` does."""
        return self.combine_masks(masks)

    def combine_masks(self, masks: Array) -> Array:
        """Raise `ValueError`, because a mask applies only to levels."""
        raise ValueError(f"Action masks need levels, but {self.space} is continuous: pass action_bins")


def _list_levels(space: Any, n_bins: int | tuple[int, ...]) -> list[np.ndarray]:
    """Return each dimension's values in ascending order."""
    if isinstance(space, spaces.Box):
        if np.ndim(n_bins) and np.size(n_bins) != space.low.size:
            raise ValueError(f"action_bins has {np.size(n_bins)} entries, but {space} has {space.low.size} dimensions")
        counts = np.broadcast_to(np.ravel(n_bins), space.low.size)
        grids = map(np.linspace, space.low.ravel().astype(float), space.high.ravel().astype(float), counts)
        return [np.unique((grid if space.dtype.kind == "f" else grid.round()).astype(space.dtype)) for grid in grids]
    sizes = np.full(space.shape, 2) if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
    starts, sizes = np.broadcast_arrays(getattr(space, "start", 0), space.n if sizes is None else sizes)
    return [(int(start) + np.arange(n)).astype(space.dtype) for start, n in zip(starts.flat, sizes.flat, strict=True)]


@kernel
def _find_nearest_levels(actions: np.ndarray, midpoints: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    indices = np.empty(actions.shape, np.int64)
    for dimension in range(len(offsets) - 1):
        boundaries = midpoints[offsets[dimension] : offsets[dimension + 1] - 1]
        for row in range(len(actions)):
            indices[row, dimension] = offsets[dimension] + np.searchsorted(boundaries, actions[row, dimension])
    return indices


@kernel
def _compute_positions(actions: np.ndarray, table: np.ndarray) -> np.ndarray:
    positions = np.empty(actions.shape, np.float32)
    for dimension in range(actions.shape[1]):
        first_column, segment_length, low, _ = table[:, dimension]
        for row in range(len(actions)):
            segments = (actions[row, dimension] - low) / segment_length if segment_length else 0.0
            positions[row, dimension] = first_column + min(max(segments, 0.0), SEGMENT_COUNT)
    return positions


@kernel
def _compute_actions(positions: np.ndarray, table: np.ndarray) -> np.ndarray:
    actions = np.empty(positions.shape)
    for dimension in range(positions.shape[1]):
        first_column, segment_length, low, high = table[:, dimension]
        for row in range(len(positions)):
            action = low + (positions[row, dimension] - first_column) * segment_length
            actions[row, dimension] = min(max(action, low), high)
    return actions
