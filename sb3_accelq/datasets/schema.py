"""The names and categories of a table's columns, and their positions in an observation or an action."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_accelq.datasets.columns import Column, read_numbers
from sb3_accelq.spaces.tree import Key, build_tree, get_leaf, get_leaves, is_dict

Fields = dict[Any, list[Any] | None]  # by column name: the categories in the order of their codes, or None for numbers
NUMERIC, CATEGORICAL = "numeric", "categorical"  # the keys of an observation that has both kinds of columns


@dataclass(frozen=True)
class Schema:
    """The columns that a dataset was read from, or that a model was fitted to.

    :param observations: each observation column's categories, or None if it is numeric
    :param actions: the same for the action columns
    :param period: seconds from one row to the next, or None if the table had no timestamps
    """

    observations: Fields
    actions: Fields
    period: float | None = None

    def decode_actions(self, actions: Any) -> dict[Any, Any]:
        """Convert the result of `predict` to the table's columns.

        :param actions: one action or a batch
        :return: by column name, a number or a category's label; for a batch, an array (batch_size,) of them
        """
        array, width = np.asarray(actions), len(self.actions)
        is_single = array.ndim <= 1 and array.size == width
        table = _decode_leaf(self.actions, list(self.actions), array.reshape(-1, width))
        return {name: values.item() for name, values in table.items()} if is_single else table

    def describe(self, observation_space: spaces.Space) -> dict[str, Any]:
        """Convert the schema to plain data, which is part of the model format and of the ONNX metadata.

        :param observation_space: the model's observation space
        :return: the columns in order, with the key of each observation column's leaf, and the period
        """
        keys = {
            name: key for key, names in locate_fields(self.observations, observation_space).items() for name in names
        }
        return {
            "observations": [
                {"name": name, "categories": labels, "input": keys[name]} for name, labels in self.observations.items()
            ],
            "actions": [{"name": name, "categories": labels} for name, labels in self.actions.items()],
            "period": self.period,
        }

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        """Invert `describe`.

        :param description: its result
        :return: the schema
        """
        observations, actions = (
            {column["name"]: column["categories"] for column in description[key]} for key in ("observations", "actions")
        )
        return cls(observations, actions, description["period"])


def group_fields(fields: Fields) -> dict[Key, list[Any]]:
    """Separate the numeric columns from the categorical ones.

    :param fields: the columns
    :return: the column names by leaf key, which is None if all columns are of one kind
    """
    numeric = [name for name, labels in fields.items() if labels is None]
    categorical = [name for name, labels in fields.items() if labels is not None]
    return {NUMERIC: numeric, CATEGORICAL: categorical} if numeric and categorical else {None: list(fields)}


def locate_fields(fields: Fields, space: spaces.Space) -> dict[Key, list[Any]]:
    """Assign columns to the leaves of a space. A Dict may also have one key for each column.

    :param fields: the columns
    :param space: an observation space or an action space
    :return: the column names of each leaf, in the order of its elements
    """
    leaves = get_leaves(space)
    groups: dict[Key, list[Any]] = group_fields(fields) if is_dict(space) else {None: list(fields)}
    if groups.keys() != leaves.keys():
        groups = {name: [name] for name in fields}
    if {key: len(names) for key, names in groups.items()} != {key: _count_elements(leaves[key]) for key in leaves}:
        raise ValueError(
            f"The columns {list(fields)} don't match the space {space}: "
            "it needs one element for each column, or one Dict key with each column's name"
        )
    return groups


def stack_columns(fields: Fields, table: Mapping[Any, np.ndarray], space: spaces.Space) -> Column:
    """Combine named columns into a batch of a space's elements.

    :param fields: the columns
    :param table: by name, (row_count,) numbers or category codes
    :param space: the space of one row
    :return: (row_count, *space.shape) in the dtype of the columns, or a dict of such arrays
    """
    return build_tree(
        {
            key: np.stack([table[name] for name in names], 1).reshape(-1, *get_leaf(space, key).shape)
            for key, names in locate_fields(fields, space).items()
        }
    )


def encode_table(fields: Fields, table: Any, space: spaces.Space) -> Column:
    """Convert named values to elements of a space. Other columns are ignored.

    :param fields: the columns
    :param table: a DataFrame, a Series or a mapping, with a scalar or (row_count,) values for each name
    :param space: the space of one row
    :return: (row_count, *space.shape), without the first axis for scalars, or a dict of such arrays
    """
    if missing := [name for name in fields if name not in table]:
        raise ValueError(f"The columns {missing} are missing: the model needs {list(fields)}, got {list(table.keys())}")
    arrays = {name: np.asarray(table[name], None if labels is None else object) for name, labels in fields.items()}
    shapes = {name: array.shape for name, array in arrays.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) > 1 for shape in shapes.values()):
        raise ValueError(f"The columns must be all scalars or all vectors of one length, got the shapes {shapes}")
    codes = {name: _encode_column(name, np.atleast_1d(arrays[name]), labels) for name, labels in fields.items()}
    batch = get_leaves(stack_columns(fields, codes, space))
    return build_tree({key: leaf[0] if () in shapes.values() else leaf for key, leaf in batch.items()})


def decode_table(fields: Fields, batch: Column, space: spaces.Space) -> dict[Any, np.ndarray]:
    """Invert `encode_table` for a batch.

    :param fields: the columns
    :param batch: (row_count, *space.shape), or a dict of such arrays
    :param space: the space of one row
    :return: by name, (row_count,) numbers or labels
    """
    table: dict[Any, np.ndarray] = {}
    for key, names in locate_fields(fields, space).items():
        table |= _decode_leaf(fields, names, get_leaf(batch, key).reshape(-1, len(names)))
    return table


def is_named_table(value: Any, space: spaces.Space) -> bool:
    """Check whether a value has named columns, as opposed to being an element or a batch of a space.

    :param value: an argument of `predict`
    :param space: the observation space
    :return: True for a DataFrame, a Series, or a mapping that lacks some key of the space
    """
    if isinstance(value, Mapping):
        return not (is_dict(space) and value.keys() >= get_leaves(space).keys())
    return hasattr(value, "keys")


def _count_elements(space: spaces.Space) -> int:
    return math.prod(space.shape or ())


def _encode_column(name: Any, values: np.ndarray, labels: list[Any] | None) -> np.ndarray:
    if labels is None:
        return read_numbers(f"Column {name!r}", values)
    codes, cells = {label: code for code, label in enumerate(labels)}, values.tolist()
    for cell in set(cells) - codes.keys():
        if not isinstance(cell, str) or cell.strip() not in codes:
            raise ValueError(f"Column {name!r} has the category {cell!r}, but the model knows only {labels}")
        codes[cell] = codes[cell.strip()]
    return np.fromiter(map(codes.get, cells), np.int64, len(cells))


def _decode_leaf(fields: Fields, names: list[Any], matrix: np.ndarray) -> dict[Any, np.ndarray]:
    return {
        name: values if fields[name] is None else np.array(fields[name], object)[values]
        for name, values in zip(names, matrix.T, strict=True)
    }
