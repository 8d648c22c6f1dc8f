"""Stability conditions on the whitening coefficient of Coupled Q-learning.

With whitening w, the slow weights follow `du/dt = E[phi TQ_u] - (w Sigma + (1 - w) I) u`, where Sigma is the features'
covariance matrix. M denotes the pseudo-inverse of `w Sigma + (1 - w) I`.
"""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from sb3_accelq import checks
from sb3_accelq.datasets import columns
from sb3_accelq.envs.arrays import parse_finite_array

_TOLERANCE = 1e-6
_EIGENVALUE_CUTOFF = 1e-12  # relative to Sigma's largest eigenvalue


def _parse_sample(features: ArrayLike, next_features: ArrayLike, weights: ArrayLike | None) -> tuple[np.ndarray, ...]:
    phi, next_phi = parse_finite_array("features", features), parse_finite_array("next_features", next_features)
    if next_phi.ndim != 3 or next_phi.shape[::2] != phi.shape or next_phi.size == 0:
        shapes = f"{phi.shape} and {next_phi.shape}"
        raise ValueError(f"features and next_features must have shapes (n, K) and (n, A, K), got {shapes}")
    return phi, next_phi, parse_probabilities("probabilities", weights, (len(phi),))


def _project_onto_span(phi: np.ndarray, next_phi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce the dimension to at most the number of vectors, preserving all inner products."""
    vectors = np.vstack([phi, next_phi.reshape(-1, phi.shape[1])])
    if vectors.shape[1] <= len(vectors):
        return phi, next_phi
    vectors = np.transpose(np.linalg.qr(vectors.T, mode="r"))
    return vectors[: len(phi)], vectors[len(phi) :].reshape(*next_phi.shape[:2], -1)


def parse_probabilities(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    """Validate and normalize a discrete distribution.

    :param name: the parameter's name, for the error message
    :param value: non-negative weights; None is uniform
    :param shape: the expected shape
    :return: probabilities of that shape that sum to 1
    """
    weights = np.ones(shape) if value is None else parse_finite_array(name, value, shape)
    if weights.min() < 0 or weights.sum() == 0:
        raise ValueError(f"{name} must be non-negative and not all zero, got {weights}")
    return weights / weights.sum()


def _create_modulus_function(phi: np.ndarray, next_phi: np.ndarray, weights: np.ndarray) -> Callable[[float], float]:
    """Return the function `w -> max_x E_y |phi(x)' M phi(y)|`."""
    eigenvalues, basis = np.linalg.eigh((phi.T * weights) @ phi)
    is_nonzero = eigenvalues > _EIGENVALUE_CUTOFF * eigenvalues[-1]
    eigenvalues, basis = eigenvalues[is_nonzero], basis[:, is_nonzero]
    queries, samples = next_phi.reshape(-1, phi.shape[1]) @ basis, phi @ basis
    return lambda w: float((np.abs(queries @ (samples / (w * eigenvalues + 1 - w)).T) @ weights).max())


def contraction_modulus(
    features: ArrayLike,
    next_features: ArrayLike,
    gamma: float,
    whitening: float,
    probabilities: ArrayLike | None = None,
) -> float:
    """Compute `gamma max_x E_y |phi(x)' M phi(y)|` on a sample of n transitions.

    :param features: (n, K) features phi(x, a)
    :param next_features: (n, A, K) features phi(x', a') of every next action; zero after termination
    :param gamma: discount factor
    :param whitening: whitening coefficient, in [0, 1]
    :param probabilities: (n,) weights of the transitions; None is uniform
    :return: the modulus. If it is below 1, the fixed point is unique and `fixed_point` converges to it
    """
    phi, next_phi, weights = _parse_sample(features, next_features, probabilities)
    modulus = _create_modulus_function(*_project_onto_span(phi, next_phi), weights)
    return checks.parse_float("gamma", gamma, 0, 1) * modulus(checks.parse_float("whitening", whitening, 0, 1))


def largest_whitening(
    features: ArrayLike,
    next_features: ArrayLike,
    gamma: float = 1.0,
    probabilities: ArrayLike | None = None,
    next_actions: ArrayLike | None = None,
) -> float:
    """Find the largest whitening at which `contraction_modulus` is at most 1 and the slow dynamics are stable.

    The first condition does not imply the second: at whitening 1 the dynamics are Q-learning's, which diverge on
    Baird's star although its modulus is gamma. Stability is tested for each constant policy and for `next_actions`.

    :param features: (n, K) features phi(x, a) of n transitions, with norms of at most 1
    :param next_features: (n, A, K) features phi(x', a') of every next action; zero after termination
    :param gamma: discount factor
    :param probabilities: (n,) weights of the transitions; None is uniform
    :param next_actions: (n,) next actions of one more policy to test, such as the greedy policy
    :return: the whitening coefficient, in [0, 1]
    """
    phi, next_phi, weights = _parse_sample(features, next_features, probabilities)
    gamma = checks.parse_float("gamma", gamma, 0, 1)
    is_coupled = np.count_nonzero(phi, axis=1).max() > 1
    phi, next_phi = _project_onto_span(phi, next_phi)
    modulus = _create_modulus_function(phi, next_phi, weights)
    low, high = 0.0, 1.0
    if is_coupled:  # otherwise each update changes one weight, and the dynamics are stable
        policies = [next_phi[:, action] for action in range(next_phi.shape[1])]
        if next_actions is not None:
            actions = columns.read_column("next_actions", next_actions, gym.spaces.Discrete(next_phi.shape[1]))
            policies.append(
                next_phi[np.arange(columns.count_rows({"features": phi, "next_actions": actions})), actions]
            )
        high = _find_stability_limit(phi, [gamma * successors for successors in policies], weights)
    if gamma * modulus(high) <= 1 + _TOLERANCE:
        return high
    while high - low > max(0.003 * (1 - low), 1e-4):
        middle = (low + high) / 2
        low, high = (middle, high) if gamma * modulus(middle) <= 1 + _TOLERANCE else (low, middle)
    return low


def _find_stability_limit(phi: np.ndarray, policies: list[np.ndarray], weights: np.ndarray) -> float:
    """Return the largest w with `d' E[phi phi_next'] d <= d' (w Sigma + (1 - w) I) d` for all d, so |u - u*| falls."""
    weighted, identity = phi.T * weights, (1 + _TOLERANCE) * np.eye(phi.shape[1])
    slope, limit = identity - weighted @ phi, 1.0
    for successors in reversed(policies):
        cross_covariance = weighted @ successors
        margin = identity - (cross_covariance + cross_covariance.T) / 2
        if _is_positive_definite(margin - limit * slope):  # much cheaper than the generalized eigenvalue
            continue
        if not _is_positive_definite(margin):
            raise ValueError("no whitening in [0, 1] is stable: scale features and next_features to norms of at most 1")
        ratio = linalg.eigvalsh(slope, margin, driver="gv")[-1]
        if ratio * limit > 1 + 1e-9:
            limit = float(1 / ratio)
    return limit


def _is_positive_definite(matrix: np.ndarray) -> bool:
    return linalg.lapack.dpotrf(matrix)[1] == 0
