"""Fixed nonlinear features of embedded observations and actions, for regressions with a closed form."""

import numpy as np
from scipy.linalg import block_diag, eigh

MAX_PRODUCT_COUNT = 120
CANDIDATES_PER_LANDMARK = 5
REGRESSION_LANDMARK_COUNT, REGRESSION_RIDGES = 200, 10.0 ** np.arange(-5, 4)
INTERCEPT_PRECISION = 1e-4  # of the prior, relative to the other coefficients


class FeatureMap:
    """A quadratic polynomial, which is exact for a linear plant with a quadratic cost, and a Matérn 3/2 kernel.

    With a landmark on every distinct point, the features can represent any table.

    :param points: (row_count, width) the embedded observations, followed by the embedded actions
    :param landmark_count: largest number of kernel centers
    :param rng: generator of the landmarks
    """

    def __init__(self, points: np.ndarray, landmark_count: int, rng: np.random.Generator) -> None:
        self._center, self._bandwidth = points.mean(0), max(float(np.sqrt(points.var(0).sum())), 1.0)
        self._landmarks = _sample_landmarks(_compress_tails(self._normalize(points)), landmark_count, rng)
        # Products with the last variables come first, because an action's effect matters most.
        self._factors = [points.shape[1] - 1 - each[:MAX_PRODUCT_COUNT] for each in np.triu_indices(points.shape[1])]
        kernel = _compute_kernel(self._landmarks, self._landmarks) + 1e-6 * np.eye(len(self._landmarks))
        # The ridge penalty of coefficients c is c @ penalty @ c.
        self.penalty = block_diag(kernel, np.eye(points.shape[1] + len(self._factors[0])), INTERCEPT_PRECISION)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Compute the features.

        :param points: (row_count, width)
        :return: (row_count, feature_count)
        """
        points = self._normalize(points)
        kernel = _compute_kernel(_compress_tails(points).astype(np.float32), self._landmarks.astype(np.float32))
        products = points[:, self._factors[0]] * points[:, self._factors[1]]
        return np.hstack([kernel, points, products, np.ones((len(points), 1))])

    def _normalize(self, points: np.ndarray) -> np.ndarray:
        return (points - self._center) / self._bandwidth


class Regression:
    """Ridge regression on a `FeatureMap`. Generalized cross-validation selects each output's ridge.

    :param points: (row_count, width)
    :param targets: (row_count, output_count)
    :param rng: generator of the landmarks
    """

    def __init__(self, points: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> None:
        self._feature_map = FeatureMap(points, REGRESSION_LANDMARK_COUNT, rng)
        features = self._feature_map(points)
        variances, basis = eigh(features.T @ features, self._feature_map.penalty)
        variances, moments = variances.clip(0), basis.T @ (features.T @ targets)
        candidates = np.array([basis @ (moments / (variances + ridge)[:, None]) for ridge in REGRESSION_RIDGES])
        degrees = [(variances / (variances + ridge)).sum() for ridge in REGRESSION_RIDGES]
        errors = [estimate_test_error(targets - features @ c, d) for c, d in zip(candidates, degrees, strict=True)]
        self._coefficients = np.take_along_axis(candidates, np.argmin(errors, 0)[None, None], 0)[0]
        self.test_errors = np.min(errors, 0)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Predict the targets.

        :param points: (row_count, width)
        :return: (row_count, output_count)
        """
        return self._feature_map(points) @ self._coefficients


def estimate_test_error(residuals: np.ndarray, degrees_of_freedom: float) -> np.ndarray:
    """Compute the generalized cross-validation score, with a factor of 1.4 against undersmoothing.

    :param residuals: (row_count, ...) of a fit
    :param degrees_of_freedom: effective number of its parameters
    :return: (...) the expected squared error on new rows
    """
    return np.square(residuals).mean(0) / max(1 - 1.4 * degrees_of_freedom / len(residuals), 1e-6) ** 2


def find_distinct_rows(points: np.ndarray) -> np.ndarray:
    """Find one occurrence of each distinct point.

    :param points: (row_count, width)
    :return: (distinct_count,) row indices
    """
    projections = points @ np.random.default_rng(0).standard_normal(points.shape[1])
    return np.unique(projections.round(8), return_index=True)[1]


def compute_squared_distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compute all pairwise squared distances with one matrix product.

    :param points: (row_count, width)
    :param others: (other_count, width)
    :return: (row_count, other_count)
    """
    norms, other_norms = (np.square(each).sum(1) for each in (points, others))
    left = np.column_stack([points, norms, np.ones_like(norms)])
    squares = left @ np.column_stack([-2 * others, np.ones_like(other_norms), other_norms]).T
    return np.abs(squares, out=squares)


def _compress_tails(points: np.ndarray) -> np.ndarray:
    return 1.5 * np.arcsinh(points / 1.5)


def _compute_kernel(points: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    distances = np.sqrt(squares := compute_squared_distances(points, landmarks), out=squares)
    decay = np.exp(-distances)
    distances += 1
    return np.multiply(distances, decay, out=distances)


def _sample_landmarks(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample distinct points in proportion to their distance from the earlier ones, so that sparse regions get some."""
    points = points[rng.permutation(find_distinct_rows(points))]
    if len(points) <= count:
        return points
    candidates = points[: CANDIDATES_PER_LANDMARK * count].astype(np.float32)
    squares, nearest = compute_squared_distances(candidates, candidates), np.full(len(candidates), 1e9)
    np.fill_diagonal(squares, 0)
    indices = []
    for quantile in rng.random(count):
        cumulative = np.sqrt(nearest).cumsum()
        indices.append(np.searchsorted(cumulative, quantile * cumulative[-1]))
        nearest = np.minimum(nearest, squares[indices[-1]])
    return points[np.unique(indices)]
