"""The statistics of `auto_scale` from network version 2 on, which tolerate outliers, offsets and unbounded costs."""

import math
from typing import Any

import numpy as np
import torch as th
from numba.extending import register_jitable
from torch import nn

from sb3_accelq.compilation import compiler
from sb3_accelq.dqn.array_ops import Array, log1p
from sb3_accelq.dqn.networks.normalization import (
    MAX_HORIZON,
    RESCALE_THRESHOLD,
    SCALE_FRACTION,
    WINDOW,
    PopArtNormalizer,
    ValueTransform,
    compute_value_scale,
)
from sb3_accelq.replay import Batch
from sb3_accelq.spaces.tree import Key, Observation, get_leaf

SOFT_CLIP = 16.0
KNEE = 6.0  # median deviations, beyond which an input grows logarithmically
QUARTILE_OUTPUT = 0.67  # as for a standard normal distribution
CENTERING_RATIO = 100.0  # an offset is learned if the values' common part exceeds their variation by this factor
OFFSET_RATE = 0.01  # fraction of the mean TD error that one gradient step removes
COST_RANGE = 12.0  # the link is used if large costs exceed small ones by this factor
LINK_SCALE = 2.0
LINK_UNIT = 0.04  # of the value of a small cost
# A continuous action can hold a cost near 0, which takes a finer resolution there.
REGULATION_COST_RANGE, REGULATION_LINK_UNIT = 3.0, 0.008
LINK_EXIT = 1000.0  # units above the offset, from which a return disproves the link's premise of a known best return
MIN_DEVIATION_FRACTION, RANGE_QUANTILE = 0.05, 0.02  # see `QuantileNormalizer.calibrate_range`
LOG_SCALE_FACTOR = 5.0  # successive rewards are correlated, so values differ by more than independent ones suggest
_NEGLIGIBLE = 1e-30  # a deviation up to this counts as none


@register_jitable
def compress(deviations: Array, inverse_knee: Array, lower_gain: Array, upper_gain: Array) -> Array:
    """Map deviations from the median to network inputs: linearly near 0, then logarithmically, and softly clipped.

    :param deviations: a number or an array
    :param inverse_knee: broadcasts against `deviations`
    :param lower_gain: the factor of negative deviations
    :param upper_gain: the factor of positive deviations
    :return: values between -SOFT_CLIP and SOFT_CLIP
    """
    values = log1p(abs(deviations) * inverse_knee) * ((deviations > 0) * upper_gain - (deviations < 0) * lower_gain)
    return values / (1 + abs(values) * (1 / SOFT_CLIP))


class QuantileNormalizer(nn.Module):
    """Normalizes one Box by each feature's running median, and its median deviation on either side.

    A feature that has never varied becomes 0. The median is the sum of two float32 numbers, so that it can be
    subtracted from a float64 or an integer before any rounding.

    :param shape: the Box's shape
    :param gain: factor on the outputs
    """

    median: th.Tensor  # (2, *shape)
    deviations: th.Tensor  # (2, *shape) below and above the median; 0 until a value has been there
    coefficients: th.Tensor  # (3, *shape) the arguments of `compress`
    min_deviation: th.Tensor  # (*shape) 0 until `calibrate_range`

    def __init__(self, shape: tuple[int, ...], gain: float = 1.0) -> None:
        super().__init__()
        self.gain = gain
        self.register_buffer("median", th.zeros(2, *shape or (1,)))
        self.register_buffer("deviations", th.zeros_like(self.median))
        self.register_buffer("coefficients", th.ones(3, *shape or (1,)))
        self.register_buffer("min_deviation", th.zeros(shape or (1,)))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        state_dict.setdefault(f"{prefix}min_deviation", th.zeros_like(self.min_deviation))  # the key is optional
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, values: th.Tensor) -> th.Tensor:
        """Normalize a batch.

        :param values: (batch_size, *shape)
        :return: (batch_size, *shape) float32
        """
        values = values.double() if values.dtype in (th.float64, th.int64, th.int32) else values.float()
        deviations = (values - self.median[0].to(values.dtype)).float() - self.median[1]
        return compress(deviations, self.coefficients[0], self.coefficients[1], self.coefficients[2])

    def calibrate_range(self, values: np.ndarray) -> None:
        """Bound each feature's deviation from below, by a fraction of its range in a log.

        A controller that settles puts most rows within rounding of the median. Their deviation would saturate the
        inputs for every transient. The range is between quantiles of the distinct values, which omits outliers and a
        sensor's error code.

        :param values: (row_count, *shape)
        """
        values = np.sort(np.asarray(values, float).reshape(len(values), -1), 0)
        ranks = np.cumsum(np.diff(values, axis=0, prepend=values[:1]) > 0, 0)
        margin, columns = np.ceil(RANGE_QUANTILE * ranks[-1]), np.arange(values.shape[1])
        low, high = (values[(ranks < rank).sum(0), columns] for rank in (margin, ranks[-1] - margin))
        minimum = MIN_DEVIATION_FRACTION * np.maximum(high - low, 0)
        self.min_deviation.copy_(th.from_numpy(minimum.reshape(self.min_deviation.shape)))

    def update_statistics(self, values: np.ndarray, weight: float) -> None:
        """Move the statistics toward those of a batch.

        :param values: (batch_size, *shape)
        :param weight: the batch's weight in the moving averages
        """
        tensors = self.median, self.deviations, self.coefficients
        tables = [tensor.cpu().numpy().astype(float).reshape(len(tensor), -1) for tensor in tensors]
        columns = np.array(np.reshape(values, (len(values), -1)).T, float, order="C")
        if len(columns) != tables[0].shape[1]:
            raise ValueError(f"Expected {tables[0].shape[1]} features per observation, got {len(columns)}")
        columns.sort()
        min_deviation = self.min_deviation.cpu().numpy().astype(float).ravel()
        _update_quantiles(columns, float(weight), float(self.gain), min_deviation, *tables)
        for tensor, table in zip(tensors, tables, strict=True):
            tensor.copy_(th.from_numpy(table.reshape(tensor.shape)))


@compiler(allocates=False)
def _update_quantiles(
    columns: np.ndarray,
    weight: float,
    gain: float,
    min_deviation: np.ndarray,
    median: np.ndarray,
    deviations: np.ndarray,
    coefficients: np.ndarray,
) -> None:
    """Update `QuantileNormalizer`'s buffers in place, from each feature's sorted values (feature_count, batch_size)."""
    count = columns.shape[1]
    for feature in range(len(columns)):
        values, batch_median, below_count, above_count = columns[feature], columns[feature, count // 2], 0, 0
        for index in range(count):
            below_count += values[index] < batch_median
            above_count += values[index] > batch_median
        center = median[0, feature] + median[1, feature]
        center += weight * (batch_median - center)
        median[0, feature] = np.float32(center)
        median[1, feature] = center - median[0, feature]
        for side in range(2):
            # Values equal to the median are left out, so that a mostly constant feature has a deviation too.
            measured = abs(values[count - 1 - above_count // 2 if side else below_count // 2] - batch_median)
            if measured > _NEGLIGIBLE:
                # A geometric mean, which is quicker to forget a deviation that a single outlier has set.
                previous = deviations[side, feature] if deviations[side, feature] else measured
                step = 0.25 if measured > 1e3 * previous or previous > 1e3 * measured else weight
                deviations[side, feature] = previous ** (1 - step) * measured**step
        lower, upper = deviations[0, feature], deviations[1, feature]
        lower, upper = lower if lower > _NEGLIGIBLE else upper, upper if upper > _NEGLIGIBLE else lower
        lower, upper, output = max(lower, min_deviation[feature]), max(upper, min_deviation[feature]), gain
        if lower <= _NEGLIGIBLE:  # the feature has never varied
            lower, upper, output = 1.0, 1.0, 0.0
        coefficients[0, feature] = inverse_knee = 1 / (KNEE * max(min(lower, upper), 1e-6 * max(lower, upper)))
        for side in range(2):
            quartile = max((upper if side else lower) * inverse_knee, 1 / KNEE)
            coefficients[1 + side, feature] = output * QUARTILE_OUTPUT / math.log1p(quartile)


class RobustNormalizer(PopArtNormalizer):
    """`PopArtNormalizer` with a learned value offset or a sinh link, each used only where the rewards call for it.

    :param inputs: a normalizer for some leaves of the observation
    """

    transform: th.Tensor

    def __init__(self, inputs: dict[Key, nn.Module]) -> None:
        super().__init__(inputs)
        # The last three fields of `ValueTransform`, and the mean square of the TD errors of a constant value.
        self.register_buffer("transform", th.zeros(4))

    def get_value_transform(self) -> ValueTransform:
        """See `PopArtNormalizer.get_value_transform`."""
        return ValueTransform(self.unit.item(), *self.transform.tolist()[:3])

    def decode_values(self, values: th.Tensor) -> th.Tensor:
        """See `PopArtNormalizer.decode_values`."""
        linked = LINK_SCALE * th.sinh((values / LINK_SCALE).clamp(-30, 30))
        return self.transform[0] + self.unit * th.where(self.transform[1] > 0, linked, values)

    def encode_values(self, q_values: th.Tensor) -> th.Tensor:
        """See `PopArtNormalizer.encode_values`."""
        values = (q_values - self.transform[0]) / self.unit
        return th.where(self.transform[1] > 0, LINK_SCALE * th.asinh(values / LINK_SCALE), values)

    def calibrate_for_log(self, observations: Observation, rewards: np.ndarray, discounts: np.ndarray) -> None:
        """Prepare an untrained network for a log: bound its inputs' gains, and center and scale its values.

        The rewards' units then have no effect. Unlike online, the offset is always used, because no exploration depends
        on optimistic values.

        :param observations: a sample of the log's observations
        :param rewards: (row_count,)
        :param discounts: (row_count,) 0 at a terminal state
        """
        if self.statistics[0]:
            return
        for key, normalizer in self.get_input_normalizers().items():
            if isinstance(normalizer, QuantileNormalizer):
                normalizer.calibrate_range(get_leaf(observations, key))
        leak = _bound_leak(discounts.mean())
        self.unit.fill_(estimate_log_scale(rewards, discounts))
        self.transform.copy_(th.tensor([rewards.mean() / leak, 0.0, OFFSET_RATE / leak, 0.0]))

    def update_statistics(self, batch: Batch) -> tuple[float, bool]:
        """See `PopArtNormalizer.update_statistics`."""
        is_first, (offset, link_scale, offset_rate, error_square) = not self.statistics[0], self.transform.tolist()
        scale, preserves_values = super().update_statistics(batch)
        batch_count, reward_mean, reward_rms, discount_mean, discount_rms = self.statistics.tolist()
        rewards, leaks = batch.rewards.astype(float), 1 - batch.discounts.astype(float)
        leak = _bound_leak(discount_mean)
        batch_square = _compute_error_square(rewards, leaks, reward_mean / leak)
        error_square += (batch_square - error_square) / min(batch_count, WINDOW)
        # Until there is an offset, the batch alone counts too: a first terminal state is not yet in the average.
        centered_scale = _compute_centered_scale(max(error_square, 0 if offset_rate else batch_square), discount_rms)
        returns = _compute_repeated_returns(rewards, leaks)
        if link_scale and returns.max() - offset > LINK_EXIT * self.unit.item():
            offset, link_scale, preserves_values = 0.0, 0.0, False
            scale = compute_value_scale(reward_mean, reward_rms, discount_mean, discount_rms)
        elif link_scale:  # the offset follows the best return, slowly enough for the network to keep up
            scale = self.unit.item()
            offset += np.clip(returns.max() - offset, 0, scale)
        elif is_first and not offset_rate and (link := _fit_link(returns, leaks, batch.actions)):
            (offset, scale), link_scale, preserves_values = link, LINK_SCALE, False
        elif offset_rate:
            scale = self.unit.item() if centered_scale < RESCALE_THRESHOLD * self.unit.item() else centered_scale
            offset_rate = OFFSET_RATE / leak
        # While all rewards are equal, values of 0 may be optimistic, which drives exploration.
        elif _has_varied_rewards(rewards, leaks, np.median(returns)):
            total_scale = compute_value_scale(reward_mean, reward_rms, discount_mean, discount_rms)
            if total_scale > CENTERING_RATIO * centered_scale:
                offset, offset_rate = reward_mean / leak, OFFSET_RATE / leak
                scale, preserves_values = centered_scale, False
        self.transform.copy_(th.tensor([offset, link_scale, offset_rate, error_square]))
        return scale, preserves_values


def estimate_log_scale(rewards: np.ndarray, discounts: np.ndarray) -> float:
    """Estimate the scale of the differences between a log's values, which no constant in the values affects.

    :param rewards: (row_count,)
    :param discounts: (row_count,) 0 at a terminal state
    :return: a positive number. If all values are equal, it is the scale of that value, or else 1.
    """
    value = rewards.mean() / _bound_leak(discounts.mean())
    error_square = _compute_error_square(rewards, 1 - discounts, value)
    if error_square <= (1e-7 * rewards.mean()) ** 2:  # the rounding of float32
        return SCALE_FRACTION * abs(value) or 1.0
    return LOG_SCALE_FACTOR * _compute_centered_scale(error_square, math.sqrt(np.square(discounts).mean()))


def _bound_leak(discount_mean: float) -> float:
    return max(1 - discount_mean, 1 / MAX_HORIZON)


def _compute_error_square(rewards: np.ndarray, leaks: np.ndarray, value: float) -> float:
    """Return the mean square of the TD errors of a constant value."""
    errors = rewards - value * leaks
    return errors @ errors / len(errors)


def _compute_centered_scale(error_square: float, discount_rms: float) -> float:
    horizon = 1 / max(1 - discount_rms**2, 2 / MAX_HORIZON)
    return SCALE_FRACTION * math.sqrt(horizon * error_square)


def _compute_repeated_returns(rewards: np.ndarray, leaks: np.ndarray) -> np.ndarray:
    """Return each transition's return if it were repeated forever."""
    return rewards / np.maximum(leaks, 1 / MAX_HORIZON)


def _has_varied_rewards(rewards: np.ndarray, leaks: np.ndarray, typical_return: float) -> bool:
    """Rewards with equal discounts compare directly. Others compare only up to the rounding of their discounts."""
    comparable = rewards[leaks == np.sort(leaks)[len(leaks) // 2]]
    return bool(
        np.ptp(comparable) > 1e-6 * abs(comparable[0])
        or np.ptp(rewards - typical_return * leaks) > 1e-6 * abs(typical_return)
    )


def _fit_link(returns: np.ndarray, leaks: np.ndarray, actions: np.ndarray) -> tuple[float, float] | None:
    """Return the offset and the scale for a sinh link, if the bulk of the costs spans decades."""
    is_full = leaks < 1  # a terminal transition has a return of another kind
    if is_full.mean() < 0.9:
        return None
    returns = returns[is_full]
    tiny, small, large = np.quantile(returns.max() - returns, [0.05, 0.2, 0.95])
    is_regulation = np.asarray(actions).dtype.kind == "f" and abs(returns.max()) < 0.1 * small
    cost_range, unit = (REGULATION_COST_RANGE, REGULATION_LINK_UNIT) if is_regulation else (COST_RANGE, LINK_UNIT)
    if not large > cost_range * small > 1e-5 * cost_range * abs(returns).max():
        return None
    return returns.max(), unit * max(tiny, small / 16)
