"""Observation trees: one code path for a single space and for a Dict of spaces.

A tree is a Dict space, a dict of values, or a single leaf, whose key is None.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

Key: TypeAlias = str | None
Observation: TypeAlias = np.ndarray | dict[str, np.ndarray]

_BRANCH_TYPES = (dict, spaces.Dict)


def is_dict(tree: object) -> bool:
    """Check whether a tree has named leaves.

    :param tree: a space or a value
    :return: True for a dict or a Dict space
    """
    return type(tree) is not np.ndarray and isinstance(tree, _BRANCH_TYPES)


def get_leaves(tree: Any) -> dict[Key, Any]:
    """List a tree's leaves.

    :param tree: a space or a value
    :return: the leaves by key, in order
    """
    return dict(tree.items()) if is_dict(tree) else {None: tree}


def get_leaf(tree: Any, key: Key) -> Any:
    """Get one leaf of a tree.

    :param tree: a space or a value
    :param key: a key of `get_leaves(tree)`
    :return: the leaf
    """
    return tree if key is None else tree[key]


def build_tree(leaves: dict[Key, Any]) -> Any:
    """Invert `get_leaves` for values.

    :param leaves: the leaves by key
    :return: a dict, or the only leaf if its key is None
    """
    return leaves.get(None, leaves)


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply a function to corresponding leaves.

    :param function: takes one leaf of each tree
    :param tree: a space or a value, which determines the keys
    :param others: trees with at least those keys
    :return: a dict of the results, or the only result
    """
    if type(tree) is np.ndarray or not isinstance(tree, _BRANCH_TYPES):
        return function(tree, *others)
    return {key: function(leaf, *[other[key] for other in others]) for key, leaf in tree.items()}
