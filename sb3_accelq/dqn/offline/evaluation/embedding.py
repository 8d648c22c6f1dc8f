"""Embedding of observations and actions as vectors whose Euclidean distances don't depend on their units."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_accelq.spaces.tree import build_tree, get_leaf, get_leaves

MAX_WIDTH = 1024
MAX_ONE_HOT_WIDTH = 64  # more categories get random codes of this width, which are nearly equidistant
CATEGORY_DISTANCE = 2.0  # between two categories, in standard deviations of a numeric variable
LINEAR_RANGE = 8.0  # in standard deviations. Beyond it the scale is logarithmic, which bounds the effect of outliers.
NORMAL_QUANTILE_RANGE = 4.65  # from the 1st to the 99th percentile of a standard normal distribution
MIN_VARIANCE = 1e-3  # added in every direction before whitening


def validate_embedding_size(space: spaces.Space) -> None:
    """Check that distances between observations are informative and affordable.

    :param space: the observation space
    :raises ValueError: for an image, or for too many variables
    """
    leaves = get_leaves(space).values()
    if images := [leaf for leaf in leaves if len(leaf.shape) > 2]:
        raise ValueError(f"Offline evaluation doesn't support image observations, got {images[0]}: log feature vectors")
    width = sum(min(spaces.flatdim(leaf), MAX_ONE_HOT_WIDTH * math.prod(leaf.shape)) for leaf in leaves)
    if width > MAX_WIDTH:
        raise ValueError(f"Offline evaluation supports at most {MAX_WIDTH:,} observation variables, got {width:,}")


class Embedding:
    """Whitens the Box variables of a space, and appends a code for each categorical variable.

    Whitening magnifies small differences of correlated variables, such as a process value's distance to its setpoint.

    :param space: space of one row
    :param column: (row_count, *space.shape), or a dict of such arrays, which determines the scales and categories
    :param rng: generator of the category codes
    """

    def __init__(self, space: spaces.Space, column: Any, rng: np.random.Generator) -> None:
        self._leaves = get_leaves(space)
        self._boxes = {key: leaf for key, leaf in self._leaves.items() if isinstance(leaf, spaces.Box)}
        self._categories = [np.unique(values) for values in self._iterate_categorical(column)]
        self._codes = [_create_codes(len(categories), rng) for categories in self._categories]

        values = self._stack_numeric(column)
        self.numeric_width = values.shape[1]
        low, self._center, high = np.quantile(values, [0.01, 0.5, 0.99], axis=0)
        # A mostly constant variable is scaled like a category, and a constant one by its magnitude.
        scales = [(high - low) / NORMAL_QUANTILE_RANGE, np.ptp(values, axis=0) / CATEGORY_DISTANCE, abs(self._center)]
        self._scale = np.select([scale > 0 for scale in scales], scales, 1.0)
        inliers = self.standardize(column)
        inliers[(abs(inliers) > LINEAR_RANGE).any(1)] = 0
        inliers -= inliers.mean(0)
        variances, directions = np.linalg.eigh(inliers.T @ inliers / len(inliers) + np.diag(high == low))
        self.whitening = directions / np.sqrt(variances + MIN_VARIANCE)

    def __call__(self, column: Any) -> np.ndarray:
        """Embed a column. An unknown category gets a code of zeros.

        :param column: (row_count, *space.shape), or a dict of such arrays
        :return: (row_count, width) whose first `numeric_width` columns are the whitened Box variables
        """
        parts = [self.standardize(column) @ self.whitening]
        for values, categories, codes in zip(
            self._iterate_categorical(column), self._categories, self._codes, strict=True
        ):
            indices = np.searchsorted(categories[:-1], values)
            parts.append(codes[indices] * (categories[indices] == values)[:, None])
        return np.hstack(parts)

    def standardize(self, column: Any) -> np.ndarray:
        """Center and scale each Box variable.

        :param column: (row_count, *space.shape), or a dict of such arrays
        :return: (row_count, numeric_width)
        """
        values = (self._stack_numeric(column) - self._center) / self._scale
        linear = values.clip(-LINEAR_RANGE, LINEAR_RANGE)
        return linear + np.sign(linear) * np.log1p(abs(values - linear))

    def restore_units(self, standardized: np.ndarray, template: Any) -> Any:
        """Invert `standardize`.

        :param standardized: (row_count, numeric_width)
        :param template: a column of as many rows, which provides the categorical variables
        :return: the column
        """
        linear = standardized.clip(-LINEAR_RANGE, LINEAR_RANGE)
        values = self._center + self._scale * (linear + np.sign(linear) * np.expm1(abs(standardized - linear)))
        leaves = get_leaves(template)
        for key in self._boxes:
            part, values = np.hsplit(values, [(leaf := leaves[key])[0].size])
            leaves[key] = (part if leaf.dtype.kind == "f" else part.round()).astype(leaf.dtype).reshape(leaf.shape)
        return build_tree(leaves)

    def _stack_numeric(self, column: Any) -> np.ndarray:
        row_count = len(get_leaf(column, next(iter(self._leaves))))
        leaves = [get_leaf(column, key).reshape(row_count, -1) for key in self._boxes]
        return np.hstack([np.empty((row_count, 0)), *leaves])

    def _iterate_categorical(self, column: Any) -> Iterator[np.ndarray]:
        for key in self._leaves:
            if key not in self._boxes:
                yield from (leaf := get_leaf(column, key)).reshape(len(leaf), -1).T


def _create_codes(count: int, rng: np.random.Generator) -> np.ndarray:
    codes = np.eye(count) if count <= MAX_ONE_HOT_WIDTH else rng.standard_normal((count, MAX_ONE_HOT_WIDTH))
    return codes * CATEGORY_DISTANCE / np.sqrt(2) / np.linalg.norm(codes, axis=1, keepdims=True)
