"""Least-squares identification of a linear plant and a quadratic cost, with residual diagnostics."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import linalg, special

from sb3_accelq.lqr.plants import Plant

MAX_VARIABLES = 64  # the fit's run time grows with the sixth power of this count

_MIN_EXCITATION = 1e-6  # above float32's rounding error, which would otherwise count as excitation
_BLOCK_SIZE = 2**22  # elements of the design matrix in memory at a time
_NONLINEARITY_TEST_ROWS = 4000
_MAX_MODEL_ERROR = 0.05  # relative to a target's standard deviation

FeatureMap = Callable[[np.ndarray], np.ndarray]


def count_coefficients(n_variables: int) -> int:
    """Count the coefficients of a quadratic polynomial, and raise `ValueError` above `MAX_VARIABLES`.

    :param n_variables: number of state and action variables
    :return: the count, which is also the minimum number of transitions
    """
    if n_variables > MAX_VARIABLES:
        raise ValueError(
            f"got {n_variables} state and action variables in total, but the limit is {MAX_VARIABLES}. "
            "lqr.riccati accepts a known plant of any size"
        )
    return (n_variables + 1) * (n_variables + 2) // 2


class SystemIdentification:
    """Two regressions: of the state increments on (x, u, 1), and of the costs on the pairwise products of those.

    On noiseless data the result equals the projection in eq. 17 of the momentum paper. On noisy data it is more
    accurate, because that projection regresses products of the next state, whose noise grows with the state.

    :param states: (T, n) states
    :param actions: (T, m) actions
    :param costs: (T,) costs
    :param next_states: (T, n) next states
    :ivar plant: the fitted plant
    :ivar dynamics_error: the largest relative RMS residual of a state variable's increments
    :ivar cost_error: the relative RMS residual of the costs
    """

    def __init__(self, states: np.ndarray, actions: np.ndarray, costs: np.ndarray, next_states: np.ndarray) -> None:
        pairs, deltas = np.hstack([states, actions]), next_states - states
        (n_rows, size), min_rows = pairs.shape, count_coefficients(pairs.shape[1])
        if n_rows < min_rows:
            raise ValueError(f"too few transitions: {size} state and action variables need {min_rows}, got {n_rows}")
        # Centering on the smallest increments preserves the precision of a growing trajectory's early states.
        self._center = np.median(pairs[np.argsort(np.abs(deltas).max(axis=1))[:min_rows]], axis=0)
        pairs -= self._center
        norms = _compute_relative_norms(pairs, min_rows)
        # Only rows with very large norms are downweighted, because equal weights are most efficient on noisy data.
        linear_weights, quadratic_weights = (1 / np.maximum(norms / threshold, 1) for threshold in (1000, 30))
        points = np.column_stack([pairs, np.ones(n_rows)])
        self._whitening = _compute_whitening_matrix(points * quadratic_weights)
        self._scales = (pairs * quadratic_weights).std(axis=0)
        points, min_std = points @ self._whitening, 1e-9 * self._scales[: deltas.shape[1]]
        self._fits = (
            _Regression(lambda rows: rows, points * linear_weights, deltas * linear_weights, min_std),
            _Regression(_compute_products, points * quadratic_weights, costs[:, None] * quadratic_weights**2, 0),
        )
        self.plant = self._create_plant(*(fit.coefficients for fit in self._fits))
        self.dynamics_error, self.cost_error = (fit.error for fit in self._fits)
        self._regressors = pairs * linear_weights, pairs * quadratic_weights
        self._consecutive_rows = np.flatnonzero((next_states[:-1] == states[1:]).all(axis=1))

    def diagnose_residuals(self) -> Iterator[str]:
        """Test the residuals for outliers, nonlinearity and autocorrelation.

        :return: one message for each test that fails
        """
        labels = ("next_states", "linear"), ("costs", "quadratic")
        for (name, form), fit, regressors in zip(labels, self._fits, self._regressors, strict=True):
            if len(rows := fit.find_outliers()):
                yield f"{len(rows)} rows of {name} are outliers, first row {rows[0]} (remove rows that span a reset)"
            elif (error := fit.estimate_nonlinearity(regressors)) > _MAX_MODEL_ERROR:
                yield f"{name} is not {form} in states and actions: the model error is {error:.0%} of the target's std"
        if self._fits[0].is_autocorrelated(self._consecutive_rows):
            yield "the residuals of next_states are autocorrelated, which indicates sensor noise or a hidden state"

    def sample_plant(self, scale: float, rng: np.random.Generator) -> Plant:
        """Perturb the fitted plant by a sample of the coefficients' estimation error.

        :param scale: factor on the sampled error
        :param rng: random generator
        :return: the perturbed plant
        """
        return self._create_plant(*(fit.coefficients + scale * fit.sample_error(rng) for fit in self._fits))

    def _create_plant(self, delta_coefficients: np.ndarray, cost_coefficients: np.ndarray) -> Plant:
        deltas, upper = (self._whitening @ delta_coefficients).T, np.zeros_like(self._whitening)
        upper[np.triu_indices(len(upper))] = cost_coefficients.ravel()
        cost = self._whitening @ (upper + upper.T) / 2 @ self._whitening.T
        dynamics = deltas[:, :-1] + np.eye(len(deltas), len(self._center))
        plant = Plant(dynamics, cost[:-1, :-1], deltas[:, -1], cost[-1, :-1], self._center, np.ones(len(self._center)))
        return plant.rescale_variables(self._scales)


class _Regression:
    """Least squares of `targets` on `features(points)`, by QR updates on blocks of rows to bound the memory."""

    def __init__(self, features: FeatureMap, points: np.ndarray, targets: np.ndarray, min_std: np.ndarray | float):
        width = features(points[:1]).shape[1]
        block_rows = max(_BLOCK_SIZE // width, 4 * width)
        blocks = [slice(start, start + block_rows) for start in range(0, len(points), block_rows)]
        self._r_factor, rotated = np.zeros((0, width)), targets[:0].T
        for block in blocks:
            design = np.vstack([self._r_factor, features(points[block])])
            rotated, self._r_factor = linalg.qr_multiply(design, np.hstack([rotated, targets[block].T]))
        singular_values = linalg.svdvals(self._r_factor / _compute_column_norms(self._r_factor))
        if (rank := np.sum(singular_values > _MIN_EXCITATION / 10 * singular_values[0])) < width:
            raise ValueError(f"insufficient excitation in states and actions: the design has rank {rank}, not {width}")
        self.coefficients = linalg.solve_triangular(self._r_factor, rotated.T)
        residuals = targets - np.vstack([features(points[block]) @ self.coefficients for block in blocks])
        self._noise_factor = np.linalg.qr(residuals, mode="r") / np.sqrt(max(len(points) - width, 1))
        stds = targets.std(axis=0)
        self._residuals = residuals / np.where(stds > min_std, stds, np.inf)  # a constant target has error 0
        self.error = float(np.sqrt(np.square(self._residuals).mean(axis=0)).max())

    def sample_error(self, rng: np.random.Generator) -> np.ndarray:
        """Sample the estimation error of `coefficients`, assuming independent Gaussian noise."""
        noise = rng.standard_normal(self.coefficients.shape) @ self._noise_factor
        return linalg.solve_triangular(self._r_factor, noise)

    def find_outliers(self) -> np.ndarray:
        """Return the indices of the outlying rows, if `error` is large and they cause over 90% of its square."""
        squares = np.square(self._residuals).max(axis=1)
        rows = np.flatnonzero(squares > 100 * np.median(squares))
        return rows if self.error > _MAX_MODEL_ERROR and squares[rows].sum() > 0.9 * squares.sum() else rows[:0]

    def is_autocorrelated(self, rows: np.ndarray) -> bool:
        """Return whether the residuals at `rows` and `rows + 1` have a large and significant covariance."""
        if len(rows) < 2:
            return False
        first, second = self._residuals[rows], self._residuals[rows + 1]
        covariance, variance = np.abs((first * second).mean(axis=0)), (first**2 + second**2).mean(axis=0) / 2
        return bool((covariance > np.maximum(variance * max(0.2, 5 / len(rows) ** 0.5), _MAX_MODEL_ERROR**2)).any())

    def estimate_nonlinearity(self, inputs: np.ndarray) -> float:
        """Return the part of `error` that nonlinear functions of `inputs` explain, or 0 if an F-test rejects it."""
        subset = slice(None, None, len(inputs) // _NONLINEARITY_TEST_ROWS + 1)
        residuals, scaled = self._residuals[subset], (inputs[subset] - inputs.mean(axis=0)) / inputs.std(axis=0)
        ranks = 2 * scaled.argsort(axis=0).argsort(axis=0) / len(scaled) - 1  # bounded, so robust to outliers
        products = _compute_products(ranks) if ranks.shape[1] <= 16 else ranks**2
        basis = np.column_stack([np.ones(len(ranks)), scaled, ranks, ranks**3, ranks**4, products])
        coefficients, _, model_dof, _ = np.linalg.lstsq(basis, residuals)
        residual_dof, explained = len(basis) - model_dof, np.square(basis @ coefficients).sum(axis=0)
        if residual_dof < model_dof:
            return 0.0
        expected = np.maximum(np.square(residuals).sum(axis=0) - explained, 0) / residual_dof * model_dof
        # The factor of 2 allows for heteroscedastic noise.
        is_significant = explained > 2 * special.fdtri(model_dof, residual_dof, 1 - 1e-6) * expected
        return float(np.sqrt(np.where(is_significant, explained - expected, 0).max() / len(basis)))


def _compute_products(vectors: np.ndarray) -> np.ndarray:
    rows, columns = np.triu_indices(vectors.shape[1])
    return vectors[:, rows] * vectors[:, columns]


def _compute_relative_norms(pairs: np.ndarray, min_rows: int) -> np.ndarray:
    """Divide each row's norm by the median norm, or by that of the early rows for a growing trajectory."""
    norms = np.linalg.norm(pairs, axis=1, keepdims=True)
    positive = np.sort(norms[norms > 0]) if norms.any() else np.ones(1)
    return norms / min(np.median(positive), 10 * positive[:min_rows][-1])


def _compute_column_norms(matrix: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(matrix, axis=0)
    return np.where(norms > 0, norms, 1)


def _compute_whitening_matrix(points: np.ndarray) -> np.ndarray:
    """Decorrelate `points`, because taking their products squares their condition number."""
    norms = _compute_column_norms(points)
    _, singular_values, directions = np.linalg.svd(points / norms, full_matrices=False)
    if singular_values[-1] <= _MIN_EXCITATION * singular_values[0]:
        raise ValueError(
            "insufficient excitation in states and actions: a variable is constant or linearly dependent on the "
            "others. Add noise to the actions, and vary the initial state"
        )
    return (directions / norms).T / singular_values
