"""Evaluation of a policy on logged transitions."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from sb3_accelq.checks import parse_float
from sb3_accelq.datasets.columns import Transitions, count_rows, read_flags
from sb3_accelq.dqn.offline.evaluation.coverage import CoverageTest
from sb3_accelq.dqn.offline.evaluation.embedding import validate_embedding_size
from sb3_accelq.dqn.offline.evaluation.fitted_q import evaluate_fitted_q
from sb3_accelq.dqn.offline.evaluation.intervals import Estimate, combine_estimates, count_effective_blocks
from sb3_accelq.dqn.offline.evaluation.replay import is_replayable, replay_policy
from sb3_accelq.dqn.offline.evaluation.report import MIN_COVERAGE, OfflineReport
from sb3_accelq.dqn.offline.evaluation.sample import MAX_HORIZON, BatchPolicy, Sample, select_blocks
from sb3_accelq.dqn.offline.reading import Masks, find_consecutive_rows

FITTED_Q, REPLAY = "fitted Q evaluation", "replay on a fitted model"
MIN_HELD_OUT_COUNT, MIN_BLOCK_COUNT = 100, 5
TOLERANCE = 1e-4  # of the rewards' standard deviation; a smaller gain can be a rounding error


def evaluate_policy_offline(
    transitions: Transitions,
    held_out: np.ndarray,
    select_actions: BatchPolicy,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    gamma: float,
    seed: int | None,
    masks: Masks | None = None,
) -> OfflineReport:
    """Compare a deterministic policy to the controller that produced a log.

    :param transitions: the log, in raw units, with each episode's steps in order
    :param held_out: (row_count,) True for the rows that the policy was not trained on
    :param select_actions: maps a batch of observations, and its rows of `masks` or None, to actions of shape
        (batch_size, *action_space.shape)
    :param observation_space: space of one observation
    :param action_space: space of one action
    :param gamma: the discount factor
    :param seed: seed of the features and of the sample of a long log
    :param masks: a pair of (row_count, width) action masks, of the observations and of the next observations
    :return: the report
    :raises ValueError: for image observations
    """
    validate_embedding_size(observation_space)
    gamma, held_out = parse_float("gamma", gamma, 0, 1), read_flags("held_out", held_out)
    count_rows({"rewards": transitions.rewards, "held_out": held_out})
    rng, horizon = np.random.default_rng(seed), round(1 / max(1 - gamma, 1 / MAX_HORIZON))
    # Where episodes terminate, the reward per step ignores how long they last.
    is_episodic = bool(transitions.terminated.any())
    step_count = 1 / np.mean(~find_consecutive_rows(transitions)) if is_episodic else 1.0
    rows, is_start = select_blocks(transitions, held_out, masks, horizon, rng)
    blocks = is_start[held_out[rows]].cumsum() - 1
    report = OfflineReport(
        unit="return per episode" if is_episodic else "reward per step",
        controller_value=float(step_count * transitions.rewards.mean()),
        row_count=len(held_out),
        held_out_count=len(blocks),
        block_count=int(blocks.max(initial=-1)) + 1,
    )
    if len(blocks) < MIN_HELD_OUT_COUNT or count_effective_blocks(blocks) < MIN_BLOCK_COUNT:
        limitation: str | None = (
            f"Too few rows are held out from training: an interval needs at least {MIN_HELD_OUT_COUNT} rows, in "
            f"{MIN_BLOCK_COUNT} episodes or blocks of {horizon} steps. Log more steps."
        )
        return replace(report, limitation=limitation)

    spaces_pair = observation_space, action_space
    sample = Sample(transitions, masks, rows, is_start, held_out[rows], select_actions, *spaces_pair, rng)
    gains, coverage = _estimate_gains(sample, gamma, horizon, rng)
    tolerance = TOLERANCE * sample.data.rewards.std() + 1e-12 * abs(sample.data.rewards.mean())
    estimates = {
        name: Estimate(float(step_count * gain.value), float(step_count * (gain.radius + tolerance)))
        for name, gain in gains.items()
    }
    difference, limitation = combine_estimates(list(estimates.values())), None
    if coverage < MIN_COVERAGE:
        limitation = (
            f"The log covers {coverage:.0%} of the policy's behavior, and an estimate needs {MIN_COVERAGE:.0%}. "
            "Log with more exploration, or fit with a higher caution."
        )
    elif not np.isfinite(difference.radius) or (
        isinstance(observation_space, spaces.Discrete) and not sample.is_tabular
    ):
        limitation = "Too few held-out rows show the policy's behavior. Log more steps, or with more exploration."
    return replace(
        report,
        difference=difference._replace(radius=np.inf) if limitation else difference,
        estimates=estimates,
        limitation=limitation,
        coverage=coverage,
        action_space=action_space,
        logged_actions=sample.data.actions[sample.held_out],
        policy_actions=sample.policy_actions[sample.held_out],
    )


def _estimate_gains(
    sample: Sample, gamma: float, horizon: int, rng: np.random.Generator
) -> tuple[dict[str, Estimate], float]:
    """Return the gain per step by each applicable estimator, and the coverage of the states that the policy visits."""
    gain, weights, q_deviation = evaluate_fitted_q(sample, gamma, rng)
    test, rows = CoverageTest(sample, rng), np.flatnonzero(sample.held_out)
    if is_replayable(sample, horizon):
        replay = replay_policy(sample, rng)
        return {FITTED_Q: gain, REPLAY: replay.gain}, test.measure_coverage(replay.points, rows)
    # The policy visits the first state of each block, and the successors of the rows by their importance weights.
    starts = rows[np.diff(sample.held_out_blocks, prepend=-1) > 0]
    points = np.vstack([sample.policy_points[starts], sample.next_points[rows]])
    frequencies = np.append(np.ones(len(starts)), weights[rows].clip(0) * ~sample.data.terminated[rows])
    coverage = test.measure_coverage(points, np.append(starts, rows), frequencies)
    if sample.is_tabular:  # a missing entry's Q-value could be like any other's
        gain = gain._replace(radius=gain.radius + (1 - coverage) * 2 * q_deviation)
    return {FITTED_Q: gain}, coverage
