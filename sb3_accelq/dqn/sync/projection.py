"""Covariance estimate and projection of Coupled Q-learning. Only a covariance's lower triangle is stored.

These are Numba kernels because BLAS and torch would wake a busy-waiting thread pool at every target update.
"""

import numpy as np

from sb3_accelq.compilation import compiler

_kernel = compiler(math="reordered")


@_kernel
def _compute_dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_kernel
def _add_scaled(out: np.ndarray, factor: float, values: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] += factor * values[i]


@_kernel
def update_covariances(covariances: np.ndarray, features: np.ndarray, actions: np.ndarray, decay: float) -> None:
    """Update each action's moving average of `phi phi'`, where phi is zero for the samples of other actions.

    :param covariances: (n_actions, n_features, n_features), updated in place
    :param features: (batch_size, n_features)
    :param actions: (batch_size, index_count) the Q-values that each sample's action depends on
    :param decay: weight of the previous estimate; 0 uses this batch alone
    """
    weight = (1 - decay) / len(features)
    for action, covariance in enumerate(covariances):
        action_features = features[(actions == action).sum(1) > 0]
        for i in range(len(covariance)):
            row = covariance[i, : i + 1]
            for j in range(len(row)):
                row[j] = decay * row[j] if abs(row[j]) > 1e-200 else 0.0  # subnormal numbers are slow
            for phi in action_features:
                if phi[i]:
                    _add_scaled(row, weight * phi[i], phi)


@_kernel
def project_weights(covariance: np.ndarray, v: np.ndarray, whitening: float) -> np.ndarray:
    """Compute `(w S + (1 - w) I)^-1 S v` by Cholesky decomposition, on the features with a nonzero diagonal entry.

    :param covariance: (n_features, n_features) lower triangle of S
    :param v: (n_features,) online weights of one action
    :param whitening: w, in [0, 1]
    :return: (n_features,)
    """
    diagonal = np.diag(covariance)
    # The floor keeps whitening=1 solvable when features are collinear.
    ridge = max(1 - whitening, 1e-10 * diagonal.max(), 1e-30)
    x = np.zeros(len(v))
    for i in range(len(v)):
        x[i] = _compute_dot(covariance[i, : i + 1], v)
        _add_scaled(x[:i], v[i], covariance[i])
    active = np.flatnonzero(diagonal)
    lower, y = np.empty((len(active), len(active))), x[active]
    for j, column in enumerate(active):
        row = lower[j, :j]
        lower[j, j] = pivot = np.sqrt(whitening * diagonal[column] + ridge - _compute_dot(row, row))
        y[j] = (y[j] - _compute_dot(row, y)) / pivot
        for i in range(j + 1, len(active)):
            lower[i, j] = (whitening * covariance[active[i], column] - _compute_dot(row, lower[i])) / pivot
    for j in range(len(active) - 1, -1, -1):
        y[j] /= lower[j, j]
        _add_scaled(y[:j], -y[j], lower[j])
    x[active] = y
    return x
