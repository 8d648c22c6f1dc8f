"""The size of the conservative term, during `fit` and after it."""

import math

import numpy as np

from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.networks.robust_normalization import estimate_log_scale
from sb3_accelq.dqn.run_state import FitRecord

Term = tuple[float, float]  # the weight and the margin, in the rewards' units

CONSERVATIVE_WEIGHT, CONSERVATIVE_MARGIN = 0.15, 1.0  # in units of the log's value scale
DISTANCE_THRESHOLD, MAX_DOUBLINGS = 0.05, 5  # see `strengthen_term`
HALF_LIFE = 500  # online gradient steps in which the weight halves
MAX_HALVINGS = 10  # after which the term is dropped


def compute_conservative_term(
    learner: Learner, rewards: np.ndarray, discounts: np.ndarray, caution: float
) -> Term | None:
    """Scale the conservative term to a log.

    :param learner: runs the networks, whose normalizer is calibrated
    :param rewards: (row_count,) as the model receives them
    :param discounts: (row_count,) 0 at a terminal state
    :param caution: the argument of `fit`
    :return: the term, or None if `caution` is 0
    """
    transform = learner.get_value_transform()
    # The term acts before the link, where the differences between values have the network's own scale.
    scale = transform.scale if transform.link_scale else estimate_log_scale(rewards, discounts)
    return (caution * CONSERVATIVE_WEIGHT * scale, CONSERVATIVE_MARGIN * scale) if caution else None


def strengthen_term(term: Term, distance: float) -> Term:
    """Raise the weight for a log that hardly explores. It supports no better action, so it must be imitated precisely.

    The factor is `(DISTANCE_THRESHOLD / distance) ** 2`, bounded and rounded to a power of 2.

    :param term: the result of `compute_conservative_term`
    :param distance: between the greedy and the logged actions; see `measure_action_distance`
    :return: the term for the next gradient steps
    """
    doubling_count = round(2 * math.log2(DISTANCE_THRESHOLD / max(distance, 1e-9)))
    return term[0] * 2 ** min(max(doubling_count, 0), MAX_DOUBLINGS), term[1]


def compute_online_term(record: FitRecord, update_count: int) -> Term | None:
    """Decay the last `fit`'s term, so that untried actions gain value only as online data supports them.

    The weight falls in steps, because each change makes a GPU learner capture its graph again.

    :param record: of the last `fit`
    :param update_count: the model's gradient steps so far
    :return: the term, or None
    """
    halving_count = max(update_count - record.last_update, 0) // HALF_LIFE
    if record.conservative_term is None or halving_count > MAX_HALVINGS:
        return None
    weight, margin = record.conservative_term
    return weight / 2**halving_count, margin
