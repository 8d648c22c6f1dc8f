"""Validation of logged transitions and their action masks, and their conversion to a model's spaces."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.preprocessing import is_image_space

from sb3_accelq.datasets import columns
from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.dqn.collection.masks import read_observation_masks
from sb3_accelq.dqn.offline.identity import hash_rows
from sb3_accelq.spaces.actions import ActionEncoder
from sb3_accelq.spaces.tree import Key, build_tree, get_leaf, get_leaves, is_dict, map_leaves

Masks = tuple[np.ndarray, np.ndarray]  # (row_count, n_values) before and after each step


def read_transitions(
    observation_space: spaces.Space, action_space: spaces.Space, raw_shapes: dict[Key, Any], *fields: Any
) -> Transitions:
    """Validate logged columns, and convert them to the model's spaces. Images may have their channels last.

    :param observation_space: the model's observation space
    :param action_space: its action space
    :param raw_shapes: each leaf's shape before the model transposes images, which flattened images have
    :param fields: the columns, in the order of `Transitions`
    :return: the transitions
    """
    logged_space = _infer_logged_space(observation_space, build_tree(raw_shapes), fields[0])
    data = columns.read_transitions(logged_space, action_space, *fields)
    columns.read_column("rewards", data.rewards, spaces.Box(-np.inf, np.inf, ()))  # they are stored as float32

    def convert_leaf(space: spaces.Space, column: np.ndarray) -> np.ndarray:
        column = column if column.shape[1:] == space.shape else np.moveaxis(column, -1, 1)
        return column.astype(space.dtype, copy=False)

    sides = ("observations", "next_observations")
    return data._replace(**{side: map_leaves(convert_leaf, observation_space, getattr(data, side)) for side in sides})


def _infer_logged_space(space: Any, raw_shape: Any, column: Any) -> spaces.Space:
    """A row's own shape decides the channel order. A flattened row has the env's order."""
    is_table = hasattr(column, "columns")
    first_row: Any = next(iter(column), None) if isinstance(column, Iterable) and not is_table else None
    if is_dict(space):
        by_key = map_leaves(lambda leaf: [leaf], first_row if is_dict(first_row) else {})
        by_key = column if is_dict(column) or is_table else by_key
        leaves = [(key, _infer_logged_space(leaf, raw_shape[key], by_key.get(key))) for key, leaf in space.items()]
        return spaces.Dict(leaves)
    if is_image_space(space):
        channels_last, row_shape = (*space.shape[1:], space.shape[0]), np.shape(np.asarray(first_row, object))
        logged_shape = row_shape if row_shape in (space.shape, channels_last) else raw_shape
        if space.shape != logged_shape == channels_last:
            return spaces.Box(0, 255, channels_last, np.uint8)
    return space


def select_rows(data: Transitions, rows: np.ndarray) -> Transitions:
    """Copy a subset of transitions.

    :param data: the transitions
    :param rows: (row_count,) bool, or indices
    :return: those rows, or `data` itself if all flags are True
    """
    if rows.dtype == bool and rows.all():
        return data
    return Transitions(*(map_leaves(lambda leaf: leaf[rows], column) for column in data))


def find_consecutive_rows(data: Transitions) -> np.ndarray:
    """Find the rows whose next row is the following step of the same episode.

    :param data: the transitions
    :return: (row_count,) bool
    """
    is_consecutive = ~(data.terminated | data.truncated)
    is_consecutive[-1] = False
    for key, leaf in get_leaves(data.observations).items():
        is_consecutive[:-1] &= (get_leaf(data.next_observations, key)[:-1] == leaf[1:]).all(tuple(range(1, leaf.ndim)))
    return is_consecutive


def read_masks(
    data: Transitions,
    encoder: ActionEncoder,
    mask_key: str | None,
    given: ArrayLike | None,
    given_next: ArrayLike | None,
) -> Masks | None:
    """Validate logged action masks.

    :param data: the transitions
    :param encoder: the model's action encoder
    :param mask_key: the observations' entry that holds the masks, unless they are given
    :param given: (row_count, mask_width) masks of the observations
    :param given_next: those of the next observations. By default they come from the rows that have those observations,
        and a step without such a row is not trained on.
    :return: the masks, or None if there are none
    """
    if given is None and given_next is not None:
        raise ValueError("next_action_masks needs action_masks too")
    if given is None and mask_key is not None:
        sides = data.observations, data.next_observations
        given, given_next = (read_observation_masks(side, mask_key, encoder.mask_width) for side in sides)
    if given is None:
        return None

    def read_column(name: str, values: ArrayLike) -> np.ndarray:
        flags = columns.read_flags(name, values, (encoder.mask_width,))
        columns.count_rows({"rewards": data.rewards, name: flags})
        return encoder.combine_masks(flags)

    masks = read_column("action_masks", given)
    if not (is_legal := np.take_along_axis(masks, encoder.encode_actions(data.actions), 1).all(1)).all():
        row = is_legal.argmin()
        raise ValueError(f"actions must be legal under action_masks, but row {row} has {data.actions[row]}")
    if given_next is None:
        return masks, _infer_next_masks(data, masks)
    next_masks = read_column("next_action_masks", given_next)
    if not (
        is_valid := np.logical_or.reduceat(next_masks, encoder.branch_offsets[:-1], 1).all(1) | data.terminated
    ).all():
        raise ValueError(f"next_action_masks has no legal action in row {is_valid.argmin()}, which is not terminated")
    return masks, next_masks


def _infer_next_masks(data: Transitions, masks: np.ndarray) -> np.ndarray:
    """Return the next observations' masks, which are all False where they are unknown."""
    if (masks == masks[0]).all():
        return masks
    keys, first_rows, groups = np.unique(hash_rows(data.observations), return_index=True, return_inverse=True)
    is_ambiguous = np.zeros(len(keys), bool)  # the mask also depends on something that the observation lacks
    is_ambiguous[groups[(masks != masks[first_rows[groups]]).any(1)]] = True
    next_groups = np.searchsorted(keys, next_keys := hash_rows(data.next_observations)) % len(keys)
    is_found, is_consecutive = (
        (keys[next_groups] == next_keys) & ~is_ambiguous[next_groups],
        find_consecutive_rows(data),
    )
    is_unknown = ~(is_consecutive | is_found | data.terminated)
    if is_unknown.all() or (is_unknown & ~data.truncated)[:-1].sum() > len(masks) / 2:
        raise ValueError(
            f"The masks of {is_unknown.sum():,} of {len(masks):,} next observations cannot be taken from other rows: "
            "pass next_action_masks, or sort the rows by episode and time"
        )
    next_rows = np.where(is_consecutive, np.arange(1, len(masks) + 1), first_rows[next_groups])
    return masks[next_rows] & (is_consecutive | is_found)[:, None]
