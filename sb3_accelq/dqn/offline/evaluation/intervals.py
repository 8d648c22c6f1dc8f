"""Confidence intervals whose independent units are blocks of consecutive rows."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """A point estimate with its 95% confidence interval.

    :param value: the point estimate
    :param radius: half of the interval's width
    """

    value: float
    radius: float

    @property
    def low(self) -> float:
        """The interval's lower bound."""
        return self.value - self.radius

    @property
    def high(self) -> float:
        """The interval's upper bound."""
        return self.value + self.radius


def label_blocks(is_start: np.ndarray, max_length: float) -> np.ndarray:
    """Cut each run of consecutive rows into the fewest equal blocks.

    :param is_start: (row_count,) True for the first row of each run
    :param max_length: of a block, at least 1
    :return: (row_count,) the index of each row's block, ascending from 0
    """
    starts, runs = np.flatnonzero(is_start), is_start.cumsum() - 1
    lengths = np.diff(starts, append=len(is_start))
    counts = np.ceil(lengths / int(max_length)).astype(int)
    return (counts.cumsum() - counts)[runs] + (np.arange(len(runs)) - starts[runs]) * counts[runs] // lengths[runs]


def sample_blocks(blocks: np.ndarray, is_eligible: np.ndarray, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Select random whole blocks.

    :param blocks: (total_count,) the result of `label_blocks`
    :param is_eligible: (total_count,) bool, constant within each block
    :param row_count: largest number of rows to select
    :param rng: generator of the sample
    :return: (total_count,) bool
    """
    lengths = np.bincount(blocks, is_eligible)
    order, is_selected = rng.permutation(len(lengths)), np.empty(len(lengths), bool)
    is_selected[order] = lengths[order].cumsum() <= row_count
    return is_selected[blocks] & is_eligible


def count_effective_blocks(blocks: np.ndarray) -> float:
    """Count the blocks of equal length that would give a mean the same variance.

    :param blocks: (row_count,) the result of `label_blocks`
    :return: the number
    """
    return len(blocks) ** 2 / max(float(np.square(np.bincount(blocks)).sum()), 1.0)


def estimate_mean(values: np.ndarray, blocks: np.ndarray) -> Estimate:
    """Pool an ensemble's estimates of a mean over rows. A member's weight is inverse to its standard error.

    The interval has two parts: a cluster-robust Student's t interval for the sampling error, and twice the members'
    standard deviation for the error of the function approximation.

    :param values: (member_count, row_count)
    :param blocks: (row_count,) the result of `label_blocks`, with at least two blocks
    :return: the estimate
    """

    def compute_standard_error(member: np.ndarray) -> float:
        sums = np.bincount(blocks, member - member.mean())
        return math.sqrt(len(sums) * sums.var(ddof=1)) / len(member)

    errors = np.array([compute_standard_error(member) for member in values])
    weights = errors.min() / errors if errors.all() else np.ones(len(errors))
    pooled = np.average(values, 0, weights)
    deviation = math.sqrt(np.average(np.square(values.mean(1) - pooled.mean()), 0, weights))
    quantile = stdtrit(count_effective_blocks(blocks) - 1, (1 + CONFIDENCE) / 2)
    return Estimate(float(pooled.mean()), math.hypot(quantile * compute_standard_error(pooled), 2 * deviation))


def combine_estimates(estimates: list[Estimate]) -> Estimate:
    """Select the narrowest of several estimates of one quantity, or span them all if their intervals contradict.

    :param estimates: at least one
    :return: the estimate
    """
    if max(each.low for each in estimates) <= min(each.high for each in estimates):
        return min(estimates, key=lambda each: each.radius)
    low, high = min(each.low for each in estimates), max(each.high for each in estimates)
    return Estimate((low + high) / 2, (high - low) / 2)
