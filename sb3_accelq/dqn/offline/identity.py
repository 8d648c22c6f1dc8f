"""Recognition of logged rows by their content, across calls and saved files."""

from typing import Any

import numpy as np

from sb3_accelq.spaces.tree import get_leaves

RUN_LENGTH = 32  # consecutive equal rows that identify a part of a log whose single rows recur
MIN_DISTINCT_FRACTION = 0.9  # in a log with fewer distinct rows, one equal row may be a coincidence
_CHUNK_BYTES = 1 << 20


def hash_rows(*columns: Any) -> np.ndarray:
    """Hash each row's bytes. Models save the result, so this function is part of the format.

    :param columns: arrays (row_count, ...), or dicts of them. Appending a column of zeros leaves the hashes unchanged.
    :return: (row_count,) uint64
    """
    leaves = [leaves[key] for leaves in map(get_leaves, columns) for key in sorted(leaves, key=str)]
    hashes, position = np.zeros(len(leaves[0]), np.uint64), 1
    for leaf in leaves:
        width = leaf[:1].nbytes
        factors, step = _mix_bits(np.arange(position, position + width, dtype=np.uint64)), _CHUNK_BYTES // width + 1
        for start in range(0, len(leaf), step):
            chunk = np.ascontiguousarray(leaf[start : start + step])
            hashes[start : start + step] += chunk.reshape(len(chunk), -1).view(np.uint8) @ factors
        position += width
    return _mix_bits(hashes)


def find_known_rows(hashes: np.ndarray, known_hashes: np.ndarray) -> np.ndarray:
    """Find the rows of a log that an earlier log also has.

    With discrete states or coarse sensors, different steps can have equal rows. Such a row is known only if it lies in
    a run of `RUN_LENGTH` rows that both logs have.

    :param hashes: (row_count,) of the log's rows, in order
    :param known_hashes: (known_count,) of the earlier rows, in order
    :return: (row_count,) bool
    """
    if not len(known_hashes):
        return np.zeros(len(hashes), bool)
    length = min(RUN_LENGTH, len(hashes), len(known_hashes))
    is_run_start = _find_members(_hash_runs(hashes, length), _hash_runs(known_hashes, length))
    is_known = np.convolve(is_run_start, np.ones(length, bool))
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    if len(counts) >= MIN_DISTINCT_FRACTION * len(hashes):
        is_known |= (counts[inverse] == 1) & _find_members(hashes, known_hashes)
    return is_known


def append_unknown_rows(known_hashes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Extend the known rows, so that `find_known_rows` finds all rows of a log.

    :param known_hashes: (known_count,)
    :param hashes: (row_count,) of the log's rows, in order
    :return: `known_hashes`, then those of the unknown rows with enough neighbors to complete their runs
    """
    if not len(hashes):
        return known_hashes
    is_near_unknown = np.convolve(~find_known_rows(hashes, known_hashes), np.ones(2 * RUN_LENGTH - 1, bool))
    return np.concatenate([known_hashes, hashes[is_near_unknown[RUN_LENGTH - 1 :][: len(hashes)]]])


def _hash_runs(hashes: np.ndarray, length: int) -> np.ndarray:
    count, result = len(hashes) - length + 1, np.zeros(len(hashes) - length + 1, np.uint64)
    for offset, factor in enumerate(_mix_bits(np.arange(1, length + 1, dtype=np.uint64))):
        result += hashes[offset : offset + count] * factor
    return result


def _find_members(values: np.ndarray, members: np.ndarray) -> np.ndarray:
    members = np.sort(members)  # np.isin is several times slower
    return members[np.searchsorted(members, values) % len(members)] == values


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
