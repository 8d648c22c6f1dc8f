"""Doubly robust fitted Q evaluation, whose fixed point has a closed form (ridge LSTD-Q).

By the performance difference lemma, the policy's gain per step is the mean of Q(s, policy(s)) - Q(s, a) over the
logged rows, with Q the policy's action value. The controller needs no fit of its own: with a constant feature, the
fixed point of its fitted Q evaluation reproduces its mean logged reward.

The transposed linear system gives each row's importance weight: how much more often the policy would be in that state
and take that action. Weighting the held-out TD errors by it cancels the first-order error of Q.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lu_factor, lu_solve

from sb3_accelq.dqn.offline.evaluation.features import FeatureMap
from sb3_accelq.dqn.offline.evaluation.intervals import Estimate, estimate_mean
from sb3_accelq.dqn.offline.evaluation.sample import MAX_TABLE_SIZE, Sample

LANDMARK_COUNT, FOLD_COUNT, CHUNK_SIZE = 400, 3, 2048
RIDGES = np.array([6e-6, 6e-5, 6e-4])  # per row
TABULAR_RIDGES = np.array([0.02, 0.2])  # in total, because smoothing a table would shorten the horizon
MAX_GAMMA = 0.999
MIN_EFFECTIVE_ROW_COUNT = 20


class FittedQ(NamedTuple):
    """The result of a fitted Q evaluation.

    :param gain: the policy's gain in reward per step, with an infinite interval if it rests on too few rows
    :param weights: (row_count,) importance weights
    :param q_deviation: standard deviation of the logged steps' Q-values
    """

    gain: Estimate
    weights: np.ndarray
    q_deviation: float


def evaluate_fitted_q(sample: Sample, gamma: float, rng: np.random.Generator) -> FittedQ:
    """Estimate the policy's gain in reward per step. Each held-out row is scored by a fit that excludes its block.

    :param sample: the rows
    :param gamma: the discount factor
    :param rng: generator of the features
    :return: the result
    """
    held_out, discounts = sample.held_out, min(gamma, MAX_GAMMA) * ~sample.data.terminated
    # This subtracts one constant from every Q-value, so the ridge doesn't depend on an offset in the rewards.
    rewards = sample.data.rewards - sample.data.rewards.mean() * (1 - discounts) / (1 - discounts.mean())
    feature_map = FeatureMap(sample.logged_points, MAX_TABLE_SIZE if sample.is_tabular else LANDMARK_COUNT, rng)
    ridges, size = TABULAR_RIDGES / len(rewards) if sample.is_tabular else RIDGES, len(feature_map.penalty)

    # The last group has the training rows, and the others are the folds of the held-out rows.
    groups = np.full(len(rewards), FOLD_COUNT)
    groups[held_out] = sample.held_out_blocks % FOLD_COUNT
    matrices, vectors = np.zeros((FOLD_COUNT + 1, size, size)), np.zeros((FOLD_COUNT + 1, size))
    features, td_features, advantage_features = np.zeros((3, len(rewards), size), np.float32)
    for group in range(FOLD_COUNT + 1):
        indices = np.flatnonzero(groups == group)
        for rows in np.array_split(indices, len(indices) // CHUNK_SIZE + 1):
            features[rows] = logged = feature_map(sample.logged_points[rows])
            differences = logged - discounts[rows, None] * feature_map(sample.next_points[rows])
            matrices[group] += logged.T @ differences
            vectors[group] += logged.T @ rewards[rows]
            if group < FOLD_COUNT:
                td_features[rows] = differences
                advantage_features[rows] = feature_map(sample.policy_points[rows]) - logged

    gains, excess_weights = np.zeros((2, len(ridges), len(rewards)))
    mean_advantage = advantage_features[held_out].mean(0, float)
    for fold in range(FOLD_COUNT):
        rows, fit_count = groups == fold, (groups != fold).sum()
        matrix, vector = ((sums.sum(0) - sums[fold]) / fit_count for sums in (matrices, vectors))
        factors = [lu_factor(matrix + ridge * feature_map.penalty) for ridge in ridges]
        q_coefficients = np.array([lu_solve(each, vector) for each in factors])
        weight_coefficients = np.array([lu_solve(each, mean_advantage, trans=1) for each in factors])
        excess_weights[:, rows] = weight_coefficients @ features[rows].T
        td_errors = rewards[rows] - q_coefficients @ td_features[rows].T
        gains[:, rows] = q_coefficients @ advantage_features[rows].T + excess_weights[:, rows] * td_errors
    excess_weights[:, ~held_out] = weight_coefficients.astype(np.float32) @ features[~held_out].T

    # The training rows count here, because the rows with the largest weights may all be among them.
    weights = 1 + excess_weights[np.square(excess_weights).sum(1).argmin()]
    estimate = estimate_mean(gains[:, held_out], sample.held_out_blocks)
    is_reliable = held_out.sum() / np.square(weights).mean() >= MIN_EFFECTIVE_ROW_COUNT
    q_deviation = float((features @ q_coefficients[-1].astype(np.float32)).std())
    return FittedQ(estimate if is_reliable else estimate._replace(radius=np.inf), weights, q_deviation)
