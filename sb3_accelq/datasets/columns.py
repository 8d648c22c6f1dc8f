"""Conversion of dataset columns to validated arrays. Errors name the column and the row.

A column is an array, a list, a Series or a DataFrame, with one row per transition. Rows are matched and counted by
position, from 0. A validated array is C-contiguous and may share memory with the input.
"""

import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_accelq.spaces.tree import get_leaves, is_dict

Column = Any  # an array, or a dict or tuple of columns for a Dict or Tuple space
Default = tuple[Column, np.ndarray]

_BOOLEAN_STRINGS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}


class Transitions(NamedTuple):
    """Validated dataset columns, each with one row per transition."""

    observations: Column
    actions: Column
    rewards: np.ndarray
    next_observations: Column
    terminated: np.ndarray
    truncated: np.ndarray


def read_transitions(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    observations: Any,
    actions: Any,
    rewards: Any,
    next_observations: Any,
    terminated: Any,
    truncated: Any = None,
) -> Transitions:
    """Validate the columns of a dataset with at least one transition.

    :param observation_space: space of one observation
    :param action_space: space of one action
    :param observations: (n_rows, *observation_space.shape)
    :param actions: (n_rows, *action_space.shape)
    :param rewards: (n_rows,)
    :param next_observations: (n_rows, *observation_space.shape). A DataFrame's columns are matched to those of
        `observations` by name, if they share names. A terminated row may be missing, and then equals its observation.
    :param terminated: (n_rows,) booleans
    :param truncated: (n_rows,) booleans, or None if no row is truncated
    :return: the validated columns
    """
    rewards = read_numbers("rewards", rewards)
    next_observations = _align_columns(next_observations, observations)
    observations = read_column("observations", observations, observation_space)
    terminated = read_flags("terminated", terminated)
    count_rows({"observations": observations, "terminated": terminated})
    transitions = Transitions(
        observations,
        read_column("actions", actions, action_space, bounded=True),
        rewards,
        read_column("next_observations", next_observations, observation_space, default=(observations, terminated)),
        terminated,
        np.zeros(len(rewards), bool) if truncated is None else read_flags("truncated", truncated),
    )
    count_rows(transitions._asdict())
    return transitions


def read_column(
    name: str, values: Any, space: spaces.Space, bounded: bool = False, default: Default | None = None
) -> Column:
    """Convert a column to elements of a space.

    Integers are cast to the space's dtype, and floats keep any greater precision.

    :param name: column name for error messages
    :param values: the column, whose rows may be flattened, as in a DataFrame
    :param space: space of one row
    :param bounded: whether to enforce the bounds of a float Box, which many envs' observations exceed
    :param default: a validated column, and (n_rows,) flags of the rows in which it replaces a missing value
    :return: (n_rows, *space.shape), or a dict or tuple of columns for a Dict or Tuple space
    """
    if is_dict(space):
        columns = {
            key: _read_subspace(name, values, key, leaf, bounded, default) for key, leaf in get_leaves(space).items()
        }
        count_rows({f"{name}[{key!r}]": column for key, column in columns.items()})
        return columns
    if isinstance(space, spaces.Tuple):
        rows = _to_rows(name, values)
        is_valid = [isinstance(row, Sized) and len(row) == len(space) for row in rows]
        _validate_rows(name, rows, is_valid, f"have {len(space)} elements")
        return tuple(_read_subspace(name, rows, index, entry, bounded, default) for index, entry in enumerate(space))
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        rows = _to_rows(name, values)
        _validate_rows(name, rows, [row in space for row in rows], f"be in {space}")
        return np.fromiter(rows, object)

    array = _to_numeric_array(name, values if default is None else _fill_missing(values, *default), space.shape)
    dtype: Any = space.dtype
    low, high = get_bounds(space)
    if dtype.kind != "f":
        if array.dtype.kind == "f":
            _validate_rows(name, array, array == np.rint(array), f"be integers in {space}")
        _validate_bounds(name, array, low, high, f"be in {space}")
        return np.ascontiguousarray(array, dtype)
    max_value = np.finfo(dtype).max
    _validate_bounds(name, array, -max_value, max_value, f"be finite as {dtype}")
    if bounded:
        _validate_bounds(name, array.astype(dtype, copy=False), low, high, f"be in {space}")
    return np.ascontiguousarray(array, np.result_type(array, dtype))


def read_numbers(name: str, values: Any, shape: tuple[int, ...] | None = ()) -> np.ndarray:
    """Convert a column to finite floats.

    :param name: column name for error messages
    :param values: the column
    :param shape: shape of one row, or None for a vector of any length
    :return: (n_rows, *shape) float64
    """
    array = np.ascontiguousarray(_to_numeric_array(name, values, shape), np.float64)
    _validate_rows(name, array, np.isfinite(array), "be finite")
    return array


def read_flags(name: str, values: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Convert a column to booleans.

    :param name: column name for error messages
    :param values: booleans, 0 and 1, or either as strings
    :param shape: shape of one row
    :return: (n_rows, *shape) bool
    """
    array = flags = _reshape_rows(name, _to_array(name, values), shape)
    if array.dtype.kind not in "biuf":
        cells = list(map(str, array.ravel().tolist()))
        parsed = {cell: _BOOLEAN_STRINGS.get(cell.strip().lower(), -1) for cell in set(cells)}
        flags = np.fromiter(map(parsed.get, cells), np.int8).reshape(array.shape)
    _validate_rows(name, array, (flags == 0) | (flags == 1), "be True, False, 0 or 1")
    return np.ascontiguousarray(flags, bool)


def count_rows(columns: Mapping[str, Column]) -> int:
    """Check that validated columns have the same nonzero length.

    :param columns: the columns by name
    :return: the number of rows
    """
    (first, count), *others = ((name, _get_length(column)) for name, column in columns.items())
    for name, length in others:
        if length != count:
            raise ValueError(f"{first} and {name} must have as many rows, not {count} and {length}")
    if count == 0:
        raise ValueError(f"{first} has no rows")
    return count


def iterate_rows(column: Column) -> Iterator[Any]:
    """Iterate over the rows of a validated column.

    :param column: (n_rows, ...), or a dict or tuple of columns
    :return: the rows, structured as an env would return them
    """
    if is_dict(column):
        return (dict(zip(column, row, strict=True)) for row in iterate_rows(tuple(column.values())))
    return zip(*map(iterate_rows, column), strict=True) if isinstance(column, tuple) else iter(column)


def _get_length(column: Column) -> int:
    if is_dict(column):
        return _get_length(tuple(column.values()))
    return _get_length(column[0]) if isinstance(column, tuple) else len(column)


def _read_subspace(
    name: str, values: Any, key: str | int | None, space: spaces.Space, bounded: bool, default: Default | None
) -> Column:
    """Read one key of a mapping of columns, of a DataFrame, or of each row."""
    if isinstance(values, Mapping) or (isinstance(key, str) and hasattr(values, "columns")):
        if key not in values:
            raise ValueError(f"{name} has no column {key!r}")
        entry = values[key]
    else:
        entry = []
        for index, row in enumerate(_to_rows(name, values)):
            try:
                entry.append(row[key])
            except (LookupError, TypeError):
                if default is None or not _is_missing(row):
                    raise ValueError(f"{name} has no {key!r} in row {index}") from None
                entry.append(None)
    return read_column(f"{name}[{key!r}]", entry, space, bounded, default and (default[0][key], default[1]))


def _align_columns(next_observations: Any, observations: Any) -> Any:
    """Reorder a DataFrame's columns as those of another, ignoring a "next_" prefix or a "_next" suffix."""
    if not (hasattr(next_observations, "columns") and hasattr(observations, "columns")):
        return next_observations
    expected, actual = list(observations.columns), list(next_observations.columns)
    names = [
        name.removeprefix("next_").removesuffix("_next") if isinstance(name, str) and name not in expected else name
        for name in actual
    ]
    if len(names) != len(expected) or all(a == b or a not in expected for a, b in zip(names, expected, strict=True)):
        return next_observations
    if set(names) != set(expected) or len(set(names)) < len(names):
        raise ValueError(f"next_observations has the columns {actual}, which don't match observations' {expected}")
    return next_observations[[actual[names.index(name)] for name in expected]]


def _fill_missing(values: Any, default: np.ndarray, is_optional: np.ndarray) -> Any:
    """Replace the optional rows that have a missing value. `values` is not modified."""
    if not is_optional.any() or not isinstance(values, Sized) or len(values) != len(default):
        return values
    rows: Any = values if isinstance(values, list | tuple) else np.asarray(values)
    if isinstance(rows, np.ndarray) and rows.dtype != object:
        if rows.dtype.kind != "f" or rows.size != default.size:
            return values
        is_missing = is_optional & np.isnan(rows.reshape(len(rows), -1)).any(1)
        if not is_missing.any():
            return values
        rows = rows.astype(np.result_type(rows, default))
        rows[is_missing] = default[is_missing].reshape(-1, *rows.shape[1:])
        return rows
    rows = list(rows[:, 0] if getattr(rows, "shape", ())[1:] == (1,) else rows)
    missing = [index for index in np.flatnonzero(is_optional) if _is_missing(rows[index])]
    example = next((row for row in rows if not _is_missing(row)), default[0])
    for index in missing if np.size(example) == default[0].size else ():
        rows[index] = default[index].reshape(np.shape(example))
    return rows


def _is_missing(row: Any) -> bool:
    """Check for None, NaN or pandas' NA in a row."""
    if isinstance(row, np.ndarray) and row.dtype != object:
        return row.dtype.kind == "f" and bool(np.isnan(row).any())
    if isinstance(row, list | tuple | np.ndarray):
        return any(map(_is_missing, row))
    return row is None or type(row).__name__ == "NAType" or (isinstance(row, float | np.floating) and math.isnan(row))


def _to_rows(name: str, values: Any) -> list[Any]:
    if isinstance(values, list | tuple):
        return list(values)
    array = _to_array(name, values)
    return list(array[:, 0] if array.dtype == object and array.shape[1:] == (1,) else array)


def _to_array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        shapes = [np.shape(np.asarray(row, object)) for row in values]
        is_valid = [shape == shapes[0] for shape in shapes]
        _validate_rows(name, shapes, is_valid, f"have one shape, as row 0 has {shapes[0]}")
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if array.ndim == 0:
        raise ValueError(f"{name} must have one row per transition, not be a {type(values).__name__}")
    if array.dtype == object and array.size and np.asarray(array.flat[0], object).ndim:
        return _to_array(name, array.tolist())  # a table's cells hold arrays
    return array


def _reshape_rows(name: str, array: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    row_shape = tuple(length for length in array.shape[1:] if length != 1)
    if shape is None:
        if len(row_shape) > 1 or 0 in row_shape:
            raise ValueError(f"{name} must have shape (rows, variables), not {array.shape}")
        shape = (math.prod(row_shape),)
    elif len(array) and row_shape not in (tuple(length for length in shape if length != 1), (math.prod(shape),)):
        raise ValueError(f"{name} must have shape {(len(array), *shape)}, not {array.shape}")
    return array.reshape(len(array), *shape)


def _to_numeric_array(name: str, values: Any, shape: tuple[int, ...] | None) -> np.ndarray:
    """Keep the dtype of numeric arrays, so that images are never widened."""
    array = _reshape_rows(name, _to_array(name, values), shape)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind not in "OUST":
        raise ValueError(f"{name} must be real numbers, not {array.dtype}")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        _validate_rows(name, array, np.vectorize(_is_number)(array), "be numbers")
        raise


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def get_bounds(space: spaces.Space) -> tuple[ArrayLike, ArrayLike]:
    """Get the range of a space's elements.

    :param space: a Box, Discrete, MultiDiscrete or MultiBinary
    :return: the inclusive lower and upper bounds, which broadcast to `space.shape`
    """
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + (space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    return (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)


def _validate_bounds(name: str, array: np.ndarray, low: ArrayLike, high: ArrayLike, requirement: str) -> None:
    # Checking the extremes first avoids a temporary array as large as the column.
    if array.size and not (array.min() >= np.max(low) and array.max() <= np.min(high)):
        _validate_rows(name, array, (array >= low) & (array <= high), requirement)


def _validate_rows(name: str, rows: Any, is_valid: ArrayLike, requirement: str) -> None:
    """Raise for the first False in `is_valid`, which has an entry per row or per value."""
    if not np.all(is_valid):
        index = np.unravel_index(np.argmin(is_valid), np.shape(is_valid))
        value = rows[index] if len(index) > 1 else rows[index[0]]
        raise ValueError(f"{name} must {requirement}, but row {index[0]} has {value!s}")
