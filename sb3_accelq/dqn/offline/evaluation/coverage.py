"""Whether a log contains steps that resemble the policy's."""

import numpy as np
from gymnasium import spaces

from sb3_accelq.dqn.offline.evaluation.features import Regression, compute_squared_distances
from sb3_accelq.dqn.offline.evaluation.sample import Sample

QUERY_COUNT, MAX_FIT_ROW_COUNT, CHUNK_SIZE = 500, 6000, 2048
RADIUS_QUANTILE, MIN_RADIUS = 0.95, 0.1
DISCRETE_ACTION_WEIGHT = 10.0  # keeps a step with another action outside the radius
MIN_ACTION_DEVIATION = 1e-3


class CoverageTest:
    """A point is covered if another block has a step that is as close as is usual for the controller's own steps.

    A Box action counts by its deviation from the controller's mean action in that state, in units of the controller's
    exploration noise. A controller without noise thus covers only its own actions.

    :param sample: the rows
    :param rng: generator of the tested rows
    """

    def __init__(self, sample: Sample, rng: np.random.Generator) -> None:
        self._sample, self._rng, self._mean_action = sample, rng, None
        self._action_scale: np.ndarray | float = 1 / DISCRETE_ACTION_WEIGHT
        if isinstance(sample.action_space, spaces.Box):
            states, actions = np.hsplit(rng.permutation(sample.logged_points)[:MAX_FIT_ROW_COUNT], [sample.state_width])
            self._mean_action = Regression(states, actions, rng)
            self._action_scale = np.sqrt(self._mean_action.test_errors).clip(MIN_ACTION_DEVIATION)
        self._logged = self._transform(sample.logged_points)
        rows = rng.permutation(len(self._logged))[:QUERY_COUNT]
        distances = self._compute_distances(sample.logged_points[rows], sample.blocks[rows])
        self._radius = 0 if sample.is_tabular else np.quantile(distances, RADIUS_QUANTILE, method="lower")

    def measure_coverage(self, points: np.ndarray, rows: np.ndarray, weights: np.ndarray | None = None) -> float:
        """Estimate the covered fraction of points.

        :param points: (point_count, width) embedded observations and actions
        :param rows: (point_count,) the rows of the sample that they derive from
        :param weights: (point_count,) nonnegative frequencies; equal by default
        :return: the fraction
        """
        indices = self._rng.choice(len(points), QUERY_COUNT, p=None if weights is None else weights / weights.sum())
        distances = self._compute_distances(points[indices], self._sample.blocks[rows[indices]])
        return float(np.mean(distances <= max(self._radius, MIN_RADIUS)))

    def _transform(self, points: np.ndarray) -> np.ndarray:
        parts = []
        for chunk in np.array_split(points, len(points) // CHUNK_SIZE + 1):
            states, actions = np.hsplit(chunk, [self._sample.state_width])
            deviations = actions if self._mean_action is None else actions - self._mean_action(states)
            parts.append(np.hstack([states, deviations / self._action_scale], dtype=np.float32))
        return np.vstack(parts)

    def _compute_distances(self, points: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        squares = compute_squared_distances(self._transform(points), self._logged)
        starts, stops = (np.searchsorted(self._sample.blocks, blocks, side) for side in ("left", "right"))
        for row, start, stop in zip(squares, starts, stops, strict=True):
            row[start:stop] = np.inf
        return np.sqrt(squares.min(1))
