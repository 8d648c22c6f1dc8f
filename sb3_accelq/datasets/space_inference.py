"""Inference of the observation space and the action space from parsed columns."""

from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_accelq.datasets.cells import ParsedColumn, validate_cells
from sb3_accelq.datasets.columns import get_bounds
from sb3_accelq.datasets.schema import Fields, group_fields, locate_fields
from sb3_accelq.spaces.tree import build_tree

MAX_INFERRED_LEVELS = 16  # an integer action with a wider range, such as a percentage, is continuous
_MAX_ROUNDING_ERROR = 1e-3  # of float32, as a fraction of a column's interquartile range

Columns = dict[Any, ParsedColumn]


def get_fields(columns: Columns) -> Fields:
    """List the categories of parsed columns.

    :param columns: the columns by name
    :return: each one's categories, or None if it is numeric
    """
    return {name: column.categories for name, column in columns.items()}


def infer_observation_space(columns: Columns) -> spaces.Space:
    """Create a Box for the numeric columns, a MultiDiscrete for the categorical ones, or a Dict of both.

    :param columns: the observation columns, each with some valid value
    :return: the space. The Box is unbounded, and float32 unless that would round away a column's variation.
    """
    leaves: dict[Any, spaces.Space] = {}
    for key, names in group_fields(get_fields(columns)).items():
        if columns[names[0]].categories is None:
            dtype: Any = np.float64 if any(_needs_float64(columns[name].values) for name in names) else np.float32
            leaves[key] = spaces.Box(-np.inf, np.inf, (len(names),), dtype)
        else:
            leaves[key] = spaces.MultiDiscrete([len(columns[name].categories or ()) for name in names])
    return spaces.Dict(leaves) if len(leaves) > 1 else build_tree(leaves)


def infer_action_space(columns: Columns) -> spaces.Space:
    """Create a discrete space for categories and small integers, and otherwise a Box over the logged range.

    :param columns: the action columns, each with some valid value
    :return: the space, in which a numeric action keeps its value
    """
    bounds = {name: _get_range(column) for name, column in columns.items()}
    low, high = np.array(list(bounds.values())).T
    discrete = [name for name, column in columns.items() if _is_discrete(column)]
    if len(discrete) == len(columns):
        starts, sizes = low.astype(np.int64), (high - low + 1).astype(np.int64)
        return (
            spaces.MultiDiscrete(sizes, start=starts) if len(sizes) > 1 else spaces.Discrete(sizes[0], start=starts[0])
        )
    if conflicts := [name for name in discrete if columns[name].categories or np.ptp(bounds[name])]:
        raise ValueError(
            f"The action columns {conflicts} are discrete, but {[name for name in columns if name not in discrete]} "
            "are continuous, and an action space is one or the other. Declare the action's bounds to treat all numbers "
            "as continuous, or round the continuous columns and declare them categorical."
        )
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))


def validate_action_space(space: Any, columns: Columns, frame: pd.DataFrame) -> None:
    """Check that the user's action space contains every logged action.

    :param space: the argument `action_space`
    :param columns: the parsed action columns
    :param frame: the table
    """
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise ValueError(f"action_space must be a Box, Discrete, MultiDiscrete or MultiBinary, got {space!r}")
    locate_fields(get_fields(columns), space)
    lows, highs = (np.resize(bound, len(columns)) for bound in get_bounds(space))
    is_float = np.dtype(space.dtype).kind == "f"
    for (name, (values, labels)), low, high in zip(columns.items(), lows, highs, strict=True):
        if labels is not None and (is_float or (low, high) != (0, len(labels) - 1)):
            raise ValueError(f"action_space must have one value from 0 for each of {labels} in {name!r}, got {space}")
        rounded = values.astype(space.dtype) if is_float else values
        is_valid = (low <= rounded) & (rounded <= high) & (is_float | (values == np.rint(values)))
        validate_cells(frame[name], is_valid | np.isnan(values), f"be in the action space, {space}")


def _get_range(column: ParsedColumn) -> tuple[float, float]:
    if column.categories is not None:
        return 0, len(column.categories) - 1
    return np.nanmin(column.values), np.nanmax(column.values)


def _is_discrete(column: ParsedColumn) -> bool:
    """The values decide and not the dtype, because one missing value makes a column of integers float."""
    is_integer = np.array_equal(column.values, np.rint(column.values), equal_nan=True)
    return column.categories is not None or (is_integer and np.ptp(_get_range(column)) < MAX_INFERRED_LEVELS)


def _needs_float64(values: np.ndarray) -> bool:
    values = values[~np.isnan(values)]
    variation = np.ptp(np.quantile(values, [0.25, 0.75])) or np.ptp(values)
    return bool(variation and np.abs(values - values.astype(np.float32)).mean() > _MAX_ROUNDING_ERROR * variation)
