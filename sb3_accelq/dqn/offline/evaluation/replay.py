"""Counterfactual replay: the policy controls a fitted model of the plant, under the log's own disturbances.

A step's disturbance is the model's residual at the same step of the logged block. A policy that repeats the logged
actions therefore reproduces the log, and the comparison is paired. On a smooth plant this is far more precise than
fitted Q evaluation, because the dynamics are simpler than the value function.
"""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from sb3_accelq.dqn.offline.evaluation.features import Regression, estimate_test_error
from sb3_accelq.dqn.offline.evaluation.intervals import Estimate, estimate_mean
from sb3_accelq.dqn.offline.evaluation.sample import Sample
from sb3_accelq.dqn.offline.reading import select_rows
from sb3_accelq.spaces.tree import map_leaves

MEMBER_COUNT = 4  # in pairs that are fitted to complementary halves of the held-out blocks
MAX_FIT_ROW_COUNT, EXOGENOUS_BIN_COUNT = 6000, 100


class Replay(NamedTuple):
    """The result of a replay.

    :param gain: the policy's gain in reward per step
    :param points: (held_out_count, width) the policy's embedded observation and action in place of each held-out row
    """

    gain: Estimate
    points: np.ndarray


def is_replayable(sample: Sample, horizon: int) -> bool:
    """Check that a log is of a plant with numeric states, in blocks that are long enough to show delayed effects.

    :param sample: the rows
    :param horizon: number of steps that an action's effect may last
    :return: False for a log with terminations, masks or changing categories, which the model doesn't predict
    """
    categorical = slice(sample.state_embedding.numeric_width, sample.state_width)
    return not (
        sample.is_tabular
        or sample.has_masks
        or sample.data.terminated.any()
        or (sample.logged_points[:, categorical] != sample.next_points[:, categorical]).any()
        or np.bincount(sample.held_out_blocks)[sample.held_out_blocks].mean() < horizon / 2
    )


def replay_policy(sample: Sample, rng: np.random.Generator) -> Replay:
    """Replay each held-out block with the policy, on an ensemble of models that are fitted to held-out rows only.

    :param sample: rows for which `is_replayable` holds
    :param rng: generator of the ensemble
    :return: the result
    """
    data, embedding, blocks = select_rows(sample.data, sample.held_out), sample.state_embedding, sample.held_out_blocks
    logged_points = sample.logged_points[sample.held_out]
    logged_states, next_states = embedding.standardize(data.observations), embedding.standardize(data.next_observations)
    # The outputs are each variable's increment, and the reward.
    outputs = np.column_stack([next_states - logged_states, rewards := data.rewards - data.rewards.mean()])
    models, is_endogenous = _fit_models(logged_points, logged_states, outputs, blocks, rng)
    logged_predictions = np.array([model(logged_points) for model in models])

    # Clipping keeps a diverging replay finite. Its coverage then shows that it left the log.
    bounds = embedding.standardize(sample.data.next_observations)
    low, high = bounds.min(0), bounds.max(0)
    reward_bounds = np.array([sample.data.rewards.min(), sample.data.rewards.max()]) - data.rewards.mean()
    gains, points = np.zeros((MEMBER_COUNT, len(blocks))), np.zeros((MEMBER_COUNT, *logged_points.shape))
    rows = np.flatnonzero(np.diff(blocks, prepend=-1))
    states, is_last = np.tile(logged_states[rows], (MEMBER_COUNT, 1, 1)), np.diff(blocks, append=-1) != 0
    while len(rows):
        template = map_leaves(itemgetter(np.tile(rows, MEMBER_COUNT)), data.observations)
        observations = embedding.restore_units(states.reshape(-1, states.shape[2]), template)
        points[:, rows] = np.split(sample.embed(observations, sample.select_actions(observations)), MEMBER_COUNT)
        predictions = np.array([model(each[rows]) for model, each in zip(models, points, strict=True)])
        results = outputs[rows] + is_endogenous * (predictions - logged_predictions[:, rows])
        gains[:, rows] = results[..., -1].clip(*reward_bounds) - rewards[rows]
        states, rows = (states + results[..., :-1]).clip(low, high)[:, ~is_last[rows]], rows[~is_last[rows]] + 1
    members = rng.integers(MEMBER_COUNT, size=len(blocks))
    return Replay(estimate_mean(gains, blocks), points[members, np.arange(len(blocks))])


def _fit_models(
    points: np.ndarray, states: np.ndarray, outputs: np.ndarray, blocks: np.ndarray, rng: np.random.Generator
) -> tuple[list[Regression], np.ndarray]:
    """Return the ensemble, and for each output whether the policy can affect it.

    A variable that its own value predicts best, such as the hour or a setpoint, is exogenous and is replayed as logged.
    """
    models, exogenous_errors = [], []
    for _ in range(MEMBER_COUNT // 2):
        is_in_half = (rng.permutation(blocks[-1] + 1) % 2 == 0)[blocks]
        for half in (is_in_half, ~is_in_half):
            rows = rng.permutation(np.flatnonzero(half))[:MAX_FIT_ROW_COUNT]
            models.append(Regression(points[rows], outputs[rows], rng))
            exogenous_errors.append([*map(_estimate_univariate_error, states[rows].T, outputs[rows].T), np.inf])
    return models, np.mean([model.test_errors for model in models], 0) < np.mean(exogenous_errors, 0)


def _estimate_univariate_error(values: np.ndarray, increments: np.ndarray) -> float:
    """Return the test error of the better of a constant and a step function of `values`."""
    edges = np.quantile(values, np.linspace(0, 1, EXOGENOUS_BIN_COUNT), method="nearest")
    _, bins, counts = np.unique(np.searchsorted(edges, values), return_inverse=True, return_counts=True)
    residuals = increments - (np.bincount(bins, increments) / counts)[bins]
    return float(
        min(estimate_test_error(residuals, len(counts)), estimate_test_error(increments - increments.mean(), 1))
    )
