"""The division of a log into training rows and held-out rows."""

from itertools import pairwise

import numpy as np

from sb3_accelq.datasets.columns import Transitions
from sb3_accelq.dqn.networks.history import HISTORY_KEY
from sb3_accelq.dqn.offline.identity import RUN_LENGTH, append_unknown_rows, find_known_rows, hash_rows
from sb3_accelq.dqn.run_state import FitRecord
from sb3_accelq.spaces.tree import get_leaves

DEFAULT_HELD_OUT_FRACTION = 0.2
MIN_ROW_COUNT = 1000  # a shorter log needs all its rows, and a part of it could not support an evaluation
MAX_EPISODE_FRACTION = 0.1  # of the log; a longer episode is cut into blocks
BLOCK_FRACTION = 0.02  # of the log


def hash_steps(data: Transitions) -> np.ndarray:
    """Identify steps by their observation and action, so that a step stays known under another reward function.

    :param data: the transitions, converted to the model's spaces
    :return: (row_count,) uint32
    """
    observations = {key: leaf for key, leaf in get_leaves(data.observations).items() if key != HISTORY_KEY}
    return hash_rows(observations, data.actions.astype(np.float32)).astype(np.uint32)


def sample_held_out_rows(is_consecutive: np.ndarray, fraction: float) -> np.ndarray:
    """Select whole episodes, or contiguous blocks of long ones, spread evenly over the log. The seed is fixed.

    :param is_consecutive: (row_count,) True where the next row continues the episode
    :param fraction: of the episodes and blocks
    :return: (row_count,) bool
    """
    if (row_count := len(is_consecutive)) < MIN_ROW_COUNT or not fraction:
        return np.zeros(row_count, bool)
    block_length, boundaries = max(int(BLOCK_FRACTION * row_count), RUN_LENGTH), [0]
    for start, stop in pairwise([0, *(np.flatnonzero(~is_consecutive[:-1]) + 1).tolist(), row_count]):
        length = stop - start
        block_count = length // block_length if length > MAX_EPISODE_FRACTION * row_count else 1
        for block in range(1, block_count + 1):
            # Short episodes are grouped, because `find_known_rows` may need a full run to recognize them.
            if (boundary := start + length * block // block_count) - boundaries[-1] >= RUN_LENGTH:
                boundaries.append(boundary)
    boundaries[-1], group_count = row_count, len(boundaries) - 1
    count = min(max(round(fraction * group_count), 1), group_count - 1)
    # One at random from each stratum. A fixed stride could select the same weekday or machine every time.
    strata = np.arange(count + 1) * group_count // count
    is_held_out = np.zeros(group_count, bool)
    is_held_out[np.random.default_rng(0).integers(strata[:-1], strata[1:])] = True
    return np.repeat(is_held_out, np.diff(boundaries))


def split_rows(hashes: np.ndarray, is_consecutive: np.ndarray, fraction: float, record: FitRecord) -> np.ndarray:
    """Select the rows to hold out. A row that an earlier `fit` has seen stays on its side.

    :param hashes: (row_count,) the result of `hash_steps`
    :param is_consecutive: (row_count,) True where the next row continues the episode
    :param fraction: to hold out; 0 trains on every row
    :param record: of the earlier calls
    :return: (row_count,) bool, never True for all rows
    """
    is_held_out = sample_held_out_rows(is_consecutive, fraction)
    if fraction:
        is_held_out |= find_known_rows(hashes, record.held_out_hashes)
        is_held_out &= ~find_known_rows(hashes, record.trained_hashes)
    return is_held_out & ~is_held_out.all()


def record_split(record: FitRecord, hashes: np.ndarray, is_held_out: np.ndarray) -> None:
    """Add a log's rows to a model's record.

    :param record: modified in place
    :param hashes: (row_count,) the result of `hash_steps`
    :param is_held_out: (row_count,) bool
    """
    record.trained_hashes = append_unknown_rows(record.trained_hashes, hashes[~is_held_out])
    record.held_out_hashes = append_unknown_rows(record.held_out_hashes, hashes[is_held_out])
