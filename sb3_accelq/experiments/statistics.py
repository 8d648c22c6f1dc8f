"""Aggregate metrics with bootstrap confidence intervals, as Agarwal et al. (2021) recommend for few runs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import trim_mean

from sb3_accelq.experiments.tables import format_number

N_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A point estimate with its 95% confidence interval.

    :param value: the point estimate
    :param low: lower bound of the interval
    :param high: upper bound of the interval
    """

    value: float
    low: float
    high: float

    def to_string(self, format_spec: str | None = None) -> str:
        """Format the estimate as `value [low, high]`, with "never" for positive infinity.

        :param format_spec: a format specification such as ".2f", or None for four significant digits
        :return: the formatted estimate
        """
        formatter = f"{{:{format_spec}}}".format if format_spec else format_number
        value, low, high = ("never" if number == np.inf else formatter(number) for number in self)
        return f"{value} [{low}, {high}]"


def compute_iqm(values: np.ndarray) -> np.ndarray:
    """Compute the interquartile mean over the last axis.

    :param values: (..., n_runs)
    :return: (...)
    """
    return trim_mean(values, 0.25, axis=-1)


def compute_median(values: np.ndarray) -> np.ndarray:
    """Compute the median over the last axis.

    :param values: (..., n_runs)
    :return: (...)
    """
    return np.median(values, axis=-1)


def bootstrap_statistic(statistic: Callable[[np.ndarray], np.ndarray], values: ArrayLike) -> Estimate:
    """Compute a statistic with its 95% percentile bootstrap interval.

    :param statistic: a function that reduces the last axis
    :param values: (n_runs,), which may include infinite values
    :return: the estimate
    """
    sample = np.asarray(values, float)
    resampled = statistic(np.random.default_rng(0).choice(sample, (N_RESAMPLES, len(sample))))
    return compute_interval(np.append(statistic(sample), resampled))


def compute_interval(values: np.ndarray) -> Estimate:
    """Compute a 95% percentile interval from bootstrap resamples.

    :param values: (1 + n_resamples,) the point estimate, followed by its resamples
    :return: the estimate
    """
    low, high = np.quantile(values[1:], [0.025, 0.975], method="nearest")
    return Estimate(float(values[0]), float(low), float(high))


def bootstrap_task_means(tasks: list[np.ndarray]) -> np.ndarray:
    """Average over runs and then over tasks, with a hierarchical bootstrap that resamples both.

    The sampled indices depend only on the array sizes, so differences between inputs of equal sizes are paired.

    :param tasks: one (n_runs, ...) array per task. n_runs may differ between tasks
    :return: (1 + N_RESAMPLES, ...) the point estimate, followed by its resamples
    """
    task_indices = np.random.default_rng(0).integers(len(tasks), size=(N_RESAMPLES, len(tasks)))
    resampled = np.empty((*task_indices.shape, *tasks[0].shape[1:]))
    for index, runs in enumerate(tasks):
        selected = task_indices == index
        run_indices = np.random.default_rng(index + 1).integers(len(runs), size=(selected.sum(), len(runs)))
        resampled[selected] = runs[run_indices].mean(1)
    return np.concatenate([np.mean([runs.mean(0) for runs in tasks], 0)[None], resampled.mean(1)])
