"""The fixed point of Coupled Q-learning, and the bound on its distance from Q*."""

from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_accelq import checks
from sb3_accelq.envs.arrays import parse_finite_array
from sb3_accelq.errors import DivergenceError
from sb3_accelq.fixed_point import AndersonStep, Envelope, compute_sup_norm, generate_iterates
from sb3_accelq.linear.whitening import parse_probabilities
from sb3_accelq.tabular import MDP

_MAX_ITERATIONS = 100_000


class FixedPoint(NamedTuple):
    """The limit of Coupled Q-learning.

    :param u: (K,) slow weights
    :param v: (K,) fast weights
    :param q: (S, A) Q-values of `v`, which are the algorithm's output
    """

    u: np.ndarray
    v: np.ndarray
    q: np.ndarray


def fixed_point(
    mdp: MDP, features: ArrayLike, gamma: float = 0.99, whitening: float = 0.0, distribution: ArrayLike | None = None
) -> FixedPoint:
    """Solve the fixed-point equation of Coupled Q-learning (eq. 5), or raise `DivergenceError`.

    :param mdp: an MDP with S states and A actions, all of them legal
    :param features: (S, A, K) features
    :param gamma: discount factor, in [0, 1)
    :param whitening: whitening coefficient, in [0, 1]; 0 is the paper's update
    :param distribution: (S, A) sampling probabilities of the state-action pairs; None is uniform
    :return: the weights and Q-values at the fixed point
    """
    gamma = checks.parse_float("gamma", gamma, 0, 1, open_high=True)
    whitening = checks.parse_float("whitening", whitening, 0, 1)
    if not mdp.legal.all():
        raise ValueError(f"mdp must have no illegal actions, got {np.sum(~mdp.legal)} illegal state-action pairs")
    phi, shape = np.atleast_1d(parse_finite_array("features", features)), mdp.rewards.shape
    phi = parse_finite_array("features", phi, (*shape, phi.shape[-1])).reshape(mdp.rewards.size, -1)
    weighted = phi.T * parse_probabilities("distribution", distribution, shape).ravel()
    covariance = weighted @ phi
    projection = np.linalg.pinv(whitening * covariance + (1 - whitening) * np.eye(phi.shape[1]), rtol=1e-12) @ weighted

    def compute_targets(u: np.ndarray) -> np.ndarray:
        return mdp.apply_bellman_operator((phi @ u).reshape(shape), gamma).ravel()

    step_rule = AndersonStep(5, Envelope(gamma))
    points = generate_iterates(lambda u: projection @ compute_targets(u), np.zeros(phi.shape[1]), step_rule)
    for point in islice(points, _MAX_ITERATIONS):
        if point.residual <= 1e-12 * compute_sup_norm(point.proposal):
            v = np.linalg.pinv(covariance, rtol=1e-12) @ weighted @ compute_targets(point.proposal)
            return FixedPoint(point.proposal, v, (phi @ v).reshape(shape))
    raise DivergenceError(
        f"no convergence at whitening={whitening}: lower it, or scale features to a norm of at most 1"
    )


def error_bound(projection_error: float, gamma: float, sigma: float, max_reward: float) -> float:
    """Compute the bound of the coupled paper's Theorem 2.

    :param projection_error: max|Q* - Proj Q*|
    :param gamma: discount factor, in [0, 1)
    :param sigma: the features' covariance matrix is `sigma` times the identity
    :param max_reward: the largest absolute reward
    :return: an upper bound on max|Q* - Q_v|
    """
    gamma = checks.parse_float("gamma", gamma, 0, 1, open_high=True)
    sigma = checks.parse_float("sigma", sigma, 0, 1, open_low=True)
    bias = (1 - sigma) / sigma * gamma * checks.parse_float("max_reward", max_reward, 0) / (1 - gamma) ** 2
    return checks.parse_float("projection_error", projection_error, 0) / (1 - gamma) + bias
