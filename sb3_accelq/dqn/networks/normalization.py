"""The statistics of `auto_scale`: the scales of a Q-network's inputs and values, estimated from replayed batches.

They are torch buffers, so they are saved with the weights. Their names are part of the saved format.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from numba.extending import register_jitable
from torch import nn

from sb3_accelq.dqn.array_ops import Array
from sb3_accelq.replay import Batch
from sb3_accelq.spaces.tree import Key, get_leaf

SOFT_CLIP = 8.0  # standard deviations; an input approaches it smoothly, so that rare values stay distinct
WINDOW = 200  # batches in the moving averages, which follow the buffer as it drifts
RESCALE_THRESHOLD = 1.25  # the value scale changes only once it is too small by this factor
MAX_HORIZON = 1000
SCALE_FRACTION = 0.1  # of a typical return


class ValueTransform(NamedTuple):
    """The map `Q = offset + scale * link(value)` from a head's result to the rewards' units.

    :param scale: the unit of the values
    :param offset: the part of the Q-values that all states share
    :param link_scale: the link is `link_scale * sinh(value / link_scale)`, or the identity if this is 0
    :param offset_rate: a gradient step subtracts this multiple of its mean TD error from the offset
    """

    scale: float = 1.0
    offset: float = 0.0
    link_scale: float = 0.0
    offset_rate: float = 0.0

    def decode_values(self, values: np.ndarray) -> np.ndarray:
        """Apply the map.

        :param values: any shape
        :return: the Q-values, as float64 if there is an offset
        """
        if self.link_scale:
            values = self.link_scale * np.sinh((values / self.link_scale).clip(-30, 30))
        return values.astype(float) * self.scale + self.offset if self.offset else values * self.scale


@register_jitable
def standardize(values: Array, mean: Array, gain: Array) -> Array:
    """Center, scale and softly clip values.

    :param values: a number or an array
    :param mean: broadcasts against `values`
    :param gain: the inverse standard deviation
    :return: values between -SOFT_CLIP and SOFT_CLIP
    """
    deviations = (values - mean) * gain
    return deviations / (1 + abs(deviations) * (1 / SOFT_CLIP))


class ObservationNormalizer(nn.Module):
    """Standardizes one Box with running statistics. A feature that has never varied becomes 0.

    :param shape: the Box's shape
    :param pooled_axes: axes that share their statistics, as a convolution needs
    """

    mean: th.Tensor
    gain: th.Tensor

    def __init__(self, shape: tuple[int, ...], pooled_axes: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.pooled_axes = pooled_axes
        self.register_buffer("mean", th.zeros(shape or (1,)))
        self.register_buffer("gain", th.ones(shape or (1,)))

    def forward(self, values: th.Tensor) -> th.Tensor:
        """Standardize a batch.

        :param values: (batch_size, *shape)
        :return: (batch_size, *shape) float32
        """
        return standardize(values.float(), self.mean, self.gain)

    def update_statistics(self, values: np.ndarray, weight: float) -> None:
        """Move the statistics toward those of a batch.

        :param values: (batch_size, *shape)
        :param weight: the batch's weight in the moving averages
        """
        mean, gain = (tensor.cpu().numpy().astype(np.float64) for tensor in (self.mean, self.gain))
        values = np.asarray(values, np.float32).reshape(-1, *mean.shape).astype(np.float64)
        axes = (0, *(axis + 1 for axis in self.pooled_axes))
        batch_mean = values.mean(axes, keepdims=True)
        batch_variance, shift = np.square(values - batch_mean).mean(axes, keepdims=True)[0], batch_mean[0] - mean
        variance = (1 - weight) * (_invert(gain) ** 2 + weight * shift**2) + weight * batch_variance
        self.mean.copy_(th.from_numpy(mean + weight * shift))
        self.gain.copy_(th.from_numpy(_invert(np.sqrt(variance))))


def _invert(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 1e-30)


class PopArtNormalizer(nn.Module):
    """Holds the observation normalizers and the value scale `unit`: Q is `unit` times the head's result.

    :param inputs: a normalizer for some leaves of the observation
    """

    unit: th.Tensor
    statistics: th.Tensor

    def __init__(self, inputs: dict[Key, nn.Module]) -> None:
        super().__init__()
        self.keys, self.inputs = tuple(inputs), nn.ModuleList(inputs.values())
        self.register_buffer("unit", th.ones(()))
        # The batch count, then the mean and the root mean square of the rewards, and of the discounts.
        self.register_buffer("statistics", th.zeros(5))

    def get_input_normalizers(self) -> dict[Key, Any]:
        """Get the observation normalizers.

        :return: them by the key of their leaf
        """
        return dict(zip(self.keys, self.inputs, strict=True))

    def get_value_transform(self) -> ValueTransform:
        """Read the map from the head's result to Q-values.

        :return: its current parameters
        """
        return ValueTransform(self.unit.item())

    def decode_values(self, values: th.Tensor) -> th.Tensor:
        """Apply that map to a tensor.

        :param values: the head's result
        :return: Q-values of the same shape
        """
        return values * self.unit

    def encode_values(self, q_values: th.Tensor) -> th.Tensor:
        """Invert `decode_values`.

        :param q_values: any shape
        :return: the same shape
        """
        return q_values / self.unit

    def is_warmed_up(self) -> bool:
        """Check whether the statistics need only occasional updates.

        :return: whether they cover several batches and a non-zero reward
        """
        batch_count, _, reward_rms, *_ = self.statistics.tolist()
        return batch_count >= 8 and reward_rms > 0

    def update_statistics(self, batch: Batch) -> tuple[float, bool]:
        """Update all statistics except the value scale.

        :param batch: transitions in the user's units
        :return: the value scale to use from now on, and whether a change to it must preserve the Q-values
        """
        batch_count, *old = self.statistics.tolist()
        weight, new = 1 / min(batch_count + 1, WINDOW), []
        for key, normalizer in self.get_input_normalizers().items():
            normalizer.update_statistics(get_leaf(batch.observations, key), weight)
        for values, mean, rms in ((batch.rewards.astype(float), *old[:2]), (batch.discounts.astype(float), *old[2:])):
            new.append(mean + weight * (values.sum() / len(values) - mean))
            new.append(math.sqrt(rms**2 + weight * (values @ values / len(values) - rms**2)))
        self.statistics.copy_(th.tensor([min(batch_count + 1, WINDOW), *new]))
        scale, estimate, had_rewards = self.unit.item(), compute_value_scale(*new), old[1] > 0
        # It never shrinks, because values learned from a rare reward remain after that reward's last sample.
        is_kept = not estimate or (had_rewards and estimate < RESCALE_THRESHOLD * scale)
        return scale if is_kept else estimate, had_rewards


def compute_value_scale(reward_mean: float, reward_rms: float, discount_mean: float, discount_rms: float) -> float:
    """Estimate the scale of the Q-values, assuming independent rewards.

    :param reward_mean: mean of the rewards
    :param reward_rms: their root mean square
    :param discount_mean: mean of the discounts, which are 0 at a terminal state
    :param discount_rms: their root mean square
    :return: SCALE_FRACTION of the root mean square of a return
    """
    mean = reward_mean / max(1 - discount_mean, 1 / MAX_HORIZON)
    variance = max(reward_rms**2 - reward_mean**2, 0) / max(1 - discount_rms**2, 2 / MAX_HORIZON)
    return SCALE_FRACTION * math.sqrt(mean**2 + variance)
