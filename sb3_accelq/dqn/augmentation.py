"""Random-shift augmentation of replayed image observations (Kostrikov et al., 2021)."""

from functools import partial

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_accelq.compilation import kernel
from sb3_accelq.dqn.array_ops import Array
from sb3_accelq.dqn.learners.base import Learner
from sb3_accelq.dqn.networks.extractors import is_large_image_space
from sb3_accelq.kernels.matmul import LANES
from sb3_accelq.replay import Batch
from sb3_accelq.spaces.tree import get_leaves, map_leaves

GROUP_SIZE = LANES  # images that share a shift, so that the CPU kernels still convolve their background only once


def validate_random_shift(space: spaces.Space, max_shift: int) -> None:
    """Check that random shifts can be applied to an observation space.

    :param space: observation space
    :param max_shift: the value of `random_shift`, in pixels; 0 always passes
    :raises ValueError: if the space has no image, or `max_shift` is at least half of an image's shorter side
    """
    sides = [min(leaf.shape[1:]) for leaf in get_leaves(space).values() if is_large_image_space(leaf)]
    if max_shift and not sides:
        raise ValueError(f"random_shift={max_shift} requires a uint8 image of at least 36 x 36 pixels, got {space}")
    if max_shift and 2 * max_shift >= min(sides):
        raise ValueError(f"random_shift must be less than half the image size of {min(sides)} pixels, got {max_shift}")


def sample_shifts(rng: np.random.Generator, batch_size: int, max_shift: int) -> np.ndarray:
    """Sample uniform shifts. Each group of GROUP_SIZE consecutive images gets the same one.

    :param rng: random generator
    :param batch_size: number of transitions
    :param max_shift: largest absolute shift, in pixels
    :return: (2, batch_size, 2) for observations and next observations, the source (row, column) of the top left pixel
    """
    group_shifts = rng.integers(-max_shift, max_shift + 1, (2, -(-batch_size // GROUP_SIZE), 2))
    return group_shifts.repeat(GROUP_SIZE, 1)[:, :batch_size]


def apply_shifts(learner: Learner, batch: Batch) -> Batch:
    """Shift the images of a batch by `batch.shifts`, with replicate padding.

    :param learner: determines the observation space and the array library
    :param batch: transitions with images of shape (batch_size, channels, height, width)
    :return: a batch with shifted copies of the images; its other fields are unchanged
    """
    space, shifts = learner.policy.observation_space, learner.asarray(batch.shifts)

    def shift_leaf(shifts: Array, space: spaces.Space, values: Array) -> Array:
        if not is_large_image_space(space):
            return values
        shifts = shifts[: len(values)]  # a batch of sequences has more next observations than observations
        if learner.xp is np:
            return _shift_arrays(np.ascontiguousarray(values), np.ascontiguousarray(shifts))
        return _shift_tensors(learner.asarray(values), shifts)

    return batch._replace(
        observations=map_leaves(partial(shift_leaf, shifts[0]), space, batch.observations),
        next_observations=map_leaves(partial(shift_leaf, shifts[1]), space, batch.next_observations),
    )


def _shift_tensors(images: th.Tensor, shifts: th.Tensor) -> th.Tensor:
    """Shift with torch operations. Clamping the indices replicates the edge pixels."""
    rows, columns = (
        (th.arange(length, device=images.device) + shift[:, None]).clamp(0, length - 1)
        for length, shift in zip(images.shape[2:], shifts.T, strict=True)
    )
    images = images.gather(2, rows[:, None, :, None].expand(images.shape))
    return images.gather(3, columns[:, None, None, :].expand(images.shape))


@kernel
def _shift_arrays(images: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    count, channels, height, width = images.shape
    result = np.empty_like(images)
    for sample in range(count):
        dy, dx = shifts[sample]
        start, stop = max(-dx, 0), min(width - dx, width)
        for channel in range(channels):
            for row in range(height):
                source, out = images[sample, channel, min(max(row + dy, 0), height - 1)], result[sample, channel, row]
                shifted, inner = source[start + dx :], out[start:stop]
                for column in range(len(inner)):
                    inner[column] = shifted[column]
                out[:start], out[stop:] = source[0], source[-1]
    return result
